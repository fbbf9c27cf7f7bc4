"""Assembles the Lua script, and translates operations into its arguments and replies into results.

`lua/driver.lua` describes the arguments and the reply. The names of keys are a stored format.
"""

import hashlib
import struct
from binascii import crc_hqx
from collections.abc import Iterable
from functools import lru_cache
from importlib.resources import files
from itertools import chain, starmap
from typing import Any, NamedTuple

import msgspec

from tidegate._core.accounts import Account
from tidegate._core.algorithms import ALGORITHM_NAMES
from tidegate._core.algorithms.interface import Reading
from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.operations import (
    RECORD_TAG,
    RESET_TAG,
    Adjustment,
    LimitSet,
    Operation,
    PriorCheck,
    Result,
)
from tidegate._core.quotas import QuotaUse
from tidegate._core.reservations import Charge, charges_of
from tidegate._core.subjects import escape

CLUSTER_SLOTS = 16_384

_KINDS_WITH_READINGS = frozenset({"check", "peek", "reserve", "amend"})

_encode = msgspec.msgpack.Encoder().encode
_unpack_pairs = struct.Struct("<qq").iter_unpack
_unpack_adjustments = struct.Struct("<qqqq").iter_unpack
_unpack_changes = struct.Struct("<HBq").iter_unpack
_unpack_uses = struct.Struct("<HB6q").iter_unpack
_unpack_accounts = struct.Struct("<Hx15d").iter_unpack


class Script(NamedTuple):
    """The starts of the commands that run one form of the script."""

    by_digest: tuple[bytes, bytes]
    by_source: tuple[bytes, bytes]


def _assemble(*, is_full: bool) -> Script:
    def source(name: str) -> str:
        """Returns the file without its comment lines, which only readers need."""
        lines = files(__package__).joinpath(f"lua/{name}.lua").read_text().splitlines()
        return "\n".join(line for line in lines if not line.lstrip().startswith("--"))

    # The first line makes Redis refuse up front when it is read-only or, if usual, full.
    parts = ["#!lua flags=allow-oom" if is_full else "#!lua"]
    parts.append(f"local IS_FULL = {str(is_full).lower()}")
    # Inside a function, a file costs nothing in a call that does not use it.
    names = (*ALGORITHM_NAMES, "quota", "accounts", "periods")
    cases = [f"if name == '{name}' then\n{source(name)}\nend" for name in names]
    parts += ["local function definitions(name, now, shared)", *cases, "end"]
    parts.append(f"local function reservations(now, batch)\n{source('reservations')}\nend")
    text = "\n".join([*parts, source("driver")]).encode()
    digest = hashlib.sha1(text, usedforsecurity=False).hexdigest().encode()
    return Script((b"EVALSHA", digest), (b"EVAL", text))


USUAL = _assemble(is_full=False)
WHEN_FULL = _assemble(is_full=True)


def script_arguments(operations: Iterable[Operation], now: int | bytes) -> tuple[Any, ...]:
    """Returns what follows the start of a command that runs the script."""
    names: list[str] = []
    fields: list[object] = []
    set_numbers: dict[LimitSet, int] = {}
    limits = None
    for operation in operations:
        if operation.limits is not limits:  # Neighbours in a batch mostly share their limits.
            limits = operation.limits
            number = set_numbers.setdefault(limits, len(set_numbers) + 1)
        if operation.tenant is None:
            of_tenant = of_key = _tag_of_key(operation.namespace, operation.key)
        else:
            of_tenant = of_key = _tag_of_tenant(operation.namespace, operation.tenant)
            if operation.key is not None:
                of_key = f"{of_tenant}k:{escape(operation.key)}:"
        for limit in limits.counted:
            names.append((of_key if limit.per_key else of_tenant) + limit.counter)
        fields += (kind := operation.kind, number, operation.cost)
        if limits.units:
            for unit in limits.units:
                fields.append(operation.amounts.get(unit, 0))
        if limits.quotas:
            billing = operation.billing
            fields += (billing.anchor_ms, billing.anchored_at_ms, billing.generation)
            for unit_of_credits in limits.units_of_credits:
                fields.append(billing.granted.get(unit_of_credits, 0))
        if kind != "check" and kind != "peek":
            if kind == "sync":
                repair = operation.repair
                fields.append(repair is not None and msgspec.structs.astuple(repair))
                continue
            for per_key, mark in _reset_marks(limits):
                names.append((of_key if per_key else of_tenant) + mark)
            if (hold := operation.hold) is not None:
                names.append(f"{of_key}{hold.id}:{RECORD_TAG}")
                lease_ms = False if hold.lease_ms is None else hold.lease_ms
                fields += (hold.id, lease_ms, hold.prior is not None and _flat_charges(hold.prior))
    return len(names), *names, now, _encode(fields), *map(_encoded_limits, set_numbers)


def script_results(operations: Iterable[Operation], reply: Any) -> list[Result | None]:
    """Returns each operation's result, or None where the script could not count it."""
    if type(reply) is not bytes:
        return _with_details(script_results(operations, reply[0]), reply)
    pairs = _unpack_pairs(reply)
    _, now = next(pairs)  # The first pair holds only the time.
    readings, start = [*starmap(Reading, pairs)], 0
    results: list[Result | None] = []
    for operation in operations:
        if operation.kind in _KINDS_WITH_READINGS:
            own = readings[start : (start := start + len(operation.limits.counted))]
            results.append(Result(operation, True, True, now, own))
        else:
            results.append(Result(operation, True, True, now))
    return results


def _with_details(results: list[Any], reply: list[Any]) -> list[Result | None]:
    """Adds what the script reports of the operations that were more than plain passes."""
    _, unmetered, refusals, adjustments, changes, uses, accounts, _ = reply
    for number, index, start, end, generation, used, credits, overage in _unpack_uses(uses):
        use = QuotaUse(start, end, generation, used, credits, overage)
        results[number].quota_uses += ((index, use),)
    for fields in _unpack_accounts(accounts):
        results[fields[0]].account = Account(*map(int, fields[1:]))
    rises: dict[int, tuple[tuple[int, int], ...]] = {}
    for number, index, rise in _unpack_changes(changes):
        rises[number] = (*rises.get(number, ()), (index, rise))
    for number, before, after, is_above in _unpack_adjustments(adjustments):
        results[number].adjustment = Adjustment(before, after, is_above > 0, rises.get(number, ()))
    for number, allowed, *waits in refusals:
        result = results[number]
        result.allowed, result.waits = bool(allowed), waits
        if not waits:  # Its reservation has ended.
            result.readings = ()
    for number in unmetered:
        results[number] = None
    return results


def _flat_charges(check: PriorCheck) -> dict[str, tuple[int, ...]]:
    return {limit_id: _flat_charge(charge) for limit_id, charge in charges_of(check).items()}


def _flat_charge(charge: Charge) -> tuple[int, ...]:
    uses = (
        (use.period_start, use.used, use.period_end, use.credits, use.generation, use.overage)
        for use in charge.quota_uses
    )
    return charge.estimate, charge.last_reset, *chain(*charge.parts, *uses)


def denied_command(reply: bytes | list[Any]) -> str | None:
    """Returns a command that the script needed and that the user's ACL forbids, or None."""
    return None if isinstance(reply, bytes) else reply[-1].decode() or None


@lru_cache(maxsize=4096)
def _encoded_limits(limits: LimitSet) -> bytes:
    packed = b""
    for limit in limits.counted:
        unit = 0 if limit.unit is None else limits.units.index(limit.unit) + 1
        quota = limit.quota
        sizes = limit.size, limit.window_ms, MAX_TOTAL if quota else limit.capacity
        packed += f"{'quota' if quota else limit.source.algorithm}\0{limit.source.id}\0".encode()
        packed += struct.pack("<dddHBBB", *sizes, limit.cost or 0, unit, limit.shadow, limit.wide)
        if limit.period is not None:
            flags = (quota.overage == "allow", quota.takes_credits) if quota else (False, False)
            packed += f"{limit.period}\0".encode() + struct.pack("<dBB", limit.anchor_ms, *flags)
    return packed


@lru_cache(maxsize=4096)
def _reset_marks(limits: LimitSet) -> list[tuple[bool, str]]:
    counted = [limit for limit in limits.counted if not limit.has_slots]
    return [(limit.per_key, f"{limit.counter}:{RESET_TAG}") for limit in counted]


# An operation's names all start with one of these Cluster hash tags, so that it touches one slot.
# A key's is not cached: among many keys, the misses would cost more than the hits save.
@lru_cache(maxsize=16_384)
def _tag_of_tenant(namespace: str, tenant: str) -> str:
    return f"tg:{{{namespace}:t:{escape(tenant)}}}:"


def _tag_of_key(namespace: str, key: str | None) -> str:
    return f"tg:{{{namespace}:k:{escape(key or '')}}}:"


def cluster_slot(namespace: str, tenant: str | None, key: str | None) -> int:
    return _slot(namespace, tenant, key if tenant is None else None)


@lru_cache(maxsize=4096)  # An operation's slot is asked for twice: to route it, and to batch it.
def _slot(namespace: str, tenant: str | None, key: str | None) -> int:
    tag = _tag_of_key(namespace, key) if tenant is None else _tag_of_tenant(namespace, tenant)
    return crc_hqx(tag[len("tg:{") : -len("}:")].encode(), 0) % CLUSTER_SLOTS

"""Reads the bodies of the check, batch and reset routes into operations.

The usual body takes a quick decoder that accepts a subset of `shapes.py`. Whatever it doesn't
accept is judged by the models there, which also name every bad field.
"""

from contextlib import suppress
from functools import cache, lru_cache
from typing import Annotated, Any

import msgspec
from pydantic import TypeAdapter

from tidegate._core.api_keys import Env
from tidegate._core.bounds import AMOUNT, CHECK_COST, CHECKS_PER_BATCH
from tidegate._core.errors import TidegateError
from tidegate._core.json_input import array_start, items_in, parse_json
from tidegate._core.limits import decode_limit
from tidegate._core.operations import LimitSet, Operation, compile_limits
from tidegate._core.quotas import decode_limit_or_quota
from tidegate._core.subjects import project_namespace
from tidegate._core.units import NO_AMOUNTS, read_amounts
from tidegate._server.hot.shapes import BatchRequest, CheckRequest
from tidegate._server.web.fields import validate

_MAX_CACHED_LIMITS_BYTES = 8192
NOT_USUAL = (ValueError, msgspec.DecodeError, TidegateError, RecursionError)

# Mapping each hex digit to 0 tests a UUID several times faster than a regular expression.
_HEX_TO_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_ZERO_UUID = b"00000000-0000-0000-0000-000000000000"


UsualAmounts = dict[str, Annotated[int, msgspec.Meta(ge=AMOUNT.least, le=AMOUNT.most)]]
BATCH_SIZE = msgspec.Meta(min_length=1, max_length=CHECKS_PER_BATCH.most)


class UsualCheck(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    project_id: str
    env: Env
    limits: msgspec.Raw
    key_id: str | None = None
    tenant_id: str | None = None
    cost: Annotated[int, msgspec.Meta(ge=CHECK_COST.least, le=CHECK_COST.most)] = 1
    amounts: UsualAmounts | None = None


class _UsualBatch(msgspec.Struct, forbid_unknown_fields=True):
    checks: Annotated[list[UsualCheck], BATCH_SIZE]


# Nothing nests deeply in a usual limit, so the bounds on nesting need no look here.
_decode_limits = msgspec.json.Decoder(list[dict[str, int | str | bool | list[int] | None]]).decode
_decode_check = msgspec.json.Decoder(UsualCheck).decode
_decode_batch = msgspec.json.Decoder(_UsualBatch).decode
_CHECK, _BATCH = TypeAdapter(CheckRequest), TypeAdapter(BatchRequest)


def parse_check(workspace_id: str, body: bytes) -> Operation:
    try:
        check = from_usual(workspace_id, _decode_check(body)) if body.isascii() else None
    except NOT_USUAL:
        check = None
    check = check or from_model(workspace_id, validate(_CHECK, parse_json(body)))
    if check.limits.has_slots and check.cost:
        check.limits.refuse_slots()
    return check


def parse_batch(workspace_id: str, body: bytes) -> list[Operation]:
    checks = None
    with suppress(*NOT_USUAL):
        if body.isascii():
            checks = [from_usual(workspace_id, check) for check in _decode_batch(body).checks]
    if checks is None:
        checks = [from_model(workspace_id, e) for e in validate(_BATCH, parse_json(body)).checks]
    for index, check in enumerate(checks):
        if check.limits.has_slots and check.cost:
            check.limits.refuse_slots(f"checks.{index}.")
    return checks


def batch_items(body: bytes, field: str) -> list[msgspec.Raw] | None:
    """Returns a batch's items unread, or None if the body is anything but `{field: [items]}`."""
    with suppress(*NOT_USUAL):
        items = items_in(msgspec.json.decode(body, type=_envelope(field)).items)
        if CHECKS_PER_BATCH.holds(len(items)):
            return items
    return None


@cache
def _envelope(field: str) -> Any:
    items = ("items", array_start(CHECKS_PER_BATCH.most + 1))
    return msgspec.defstruct("Batch", [items], rename={"items": field}, forbid_unknown_fields=True)


def parse_reset(workspace_id: str, body: bytes) -> Operation:
    check = from_model(workspace_id, validate(_CHECK, parse_json(body)))
    limits = check.limits.for_kind("reset", ())
    return Operation("reset", limits, check.namespace, check.tenant, check.key, 0)


def from_usual(workspace_id: str, check: UsualCheck, with_quotas: bool = False) -> Operation:
    tenant, key, cost, amounts = check.tenant_id, check.key_id, check.cost, check.amounts
    units = tuple(amounts) if amounts else ()
    return Operation(
        "check" if cost else "peek",
        usual_limits(bytes(check.limits), key is not None, tenant is not None, units, with_quotas),
        usual_namespace(workspace_id, check.project_id, check.env),
        None if tenant is None else usual_uuid(tenant),
        None if key is None else usual_uuid(key),
        cost,
        None,
        amounts or NO_AMOUNTS,
    )


def usual_uuid(text: str) -> str:
    text = text.lower()
    if text.encode().translate(_HEX_TO_ZERO) != _ZERO_UUID:
        raise ValueError
    return text


@lru_cache(maxsize=4096)
def usual_namespace(workspace_id: str, project_id: str, env: str) -> str:
    return project_namespace(workspace_id, usual_uuid(project_id), env)


@lru_cache(maxsize=4096)
def usual_limits(
    encoded: bytes, has_key: bool, has_tenant: bool, units: tuple[str, ...], with_quotas: bool
) -> LimitSet:
    if len(encoded) > _MAX_CACHED_LIMITS_BYTES or not (given := _decode_limits(encoded)):
        raise ValueError
    read_amounts(dict.fromkeys(units, 0))  # This validates their names.
    decode = decode_limit_or_quota if with_quotas else decode_limit
    return compile_limits(tuple(map(decode, given)), has_key, has_tenant, units)


def from_model(workspace_id: str, check: CheckRequest) -> Operation:
    tenant, key, cost, amounts = check.tenant_id, check.key_id, check.cost, check.amounts or {}
    return Operation(
        "check" if cost else "peek",
        compile_limits(tuple(check.limits), key is not None, tenant is not None, tuple(amounts)),
        project_namespace(workspace_id, check.project_id, check.env),
        tenant,
        key,
        cost,
        amounts=amounts,
    )

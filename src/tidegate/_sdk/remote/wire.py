"""Translates operations into a server's requests, and its verdicts back into results.

A server counts by UUID. How a gate's subjects map to UUIDs is a stored format.
"""

import hashlib
from functools import lru_cache
from uuid import UUID

import msgspec

from tidegate._core.algorithms.interface import Reading
from tidegate._core.limits import encode_limits
from tidegate._core.operations import NEVER, Adjustment, LimitSet, Operation, Result
from tidegate._core.quotas import DEFAULT_BILLING, QuotaUse
from tidegate._core.subjects import address_namespace, is_uuid
from tidegate._sdk.remote.link import Project

BATCH_PATH = "/v1/ratelimit/batch"
OPERATIONS_PATH = "/v1/ratelimit/operations"
"""Release 0.1 answers this path with 404. On the other, it would ignore what it doesn't know."""

_ADDRESSES = address_namespace("")
# Addresses alone start like this. A key or tenant that does too is mapped like any other text.
_ADDRESS_PREFIX = "add4e550-0000-8"


class _State(msgspec.Struct, gc=False):
    id: str
    allowed: bool
    remaining: int
    reset_after_ms: int


class ServerVerdict(msgspec.Struct, gc=False):
    allowed: bool
    metered: bool
    now_ms: int
    denied_by: str | None
    retry_after_ms: int | None
    limits: list[_State]
    applied: bool = False
    quota_uses: list[tuple[int, QuotaUse]] = []


class _Reply(msgspec.Struct):
    verdicts: list[ServerVerdict]


_decode = msgspec.json.Decoder(_Reply).decode


def needs_0_2(operation: Operation) -> bool:
    return operation.limits.needs_0_2 or operation.kind not in ("check", "peek")


def encode_batch(project: Project, operations: list[Operation]) -> tuple[str, bytes]:
    """Returns the path and the body of the call."""
    start = f'{{"project_id":"{project.id}","env":"{project.env}"'
    checks = []
    for operation in operations:
        namespace, tenant, key = operation.namespace, operation.tenant, operation.key
        as_uuid = address_uuid if namespace.endswith(_ADDRESSES) else subject_uuid
        of_tenant = "" if tenant is None else f',"tenant_id":"{as_uuid(namespace, tenant)}"'
        of_key = "" if key is None else f',"key_id":"{as_uuid(namespace, key)}"'
        limits, charge = (
            _encoded_limits(operation.limits, operation.hold is None),
            _charge(operation),
        )
        checks.append(f'{start}{of_tenant}{of_key},{charge},"limits":{limits}}}')
    if any(map(needs_0_2, operations)):
        return OPERATIONS_PATH, f'{{"operations":[{",".join(checks)}]}}'.encode()
    return BATCH_PATH, f'{{"checks":[{",".join(checks)}]}}'.encode()


def _charge(operation: Operation) -> str:
    """Returns the fields that say what an operation does to its limits."""
    text, amounts = f'"cost":{operation.cost}', operation.amounts
    if named := [f'"{unit}":{amounts[unit]}' for unit in operation.limits.units if unit in amounts]:
        text += f',"amounts":{{{",".join(named)}}}'
    if operation.kind not in ("check", "peek"):
        text += f',"kind":"{operation.kind}"'
    if operation.billing is not DEFAULT_BILLING and operation.limits.quotas:
        text += f',"billing":{msgspec.json.encode(operation.billing).decode()}'
    if (hold := operation.hold) is not None:
        text += f',"reservation_id":"{hold.id}","lease_ms":{hold.lease_ms}'
        if hold.prior is not None:
            text += f',"prior":{msgspec.json.encode(hold.prior).decode()}'
    return text


def decode_batch(count: int, data: bytes) -> list[ServerVerdict]:
    verdicts = _decode(data).verdicts
    if len(verdicts) != count:
        raise ValueError("one verdict for each check")
    return verdicts


def as_result(operation: Operation, verdict: ServerVerdict) -> Result:
    """Returns a metered verdict as a local store would have given it."""
    now, states, uses = verdict.now_ms, verdict.limits, verdict.quota_uses
    adjustment = Adjustment() if verdict.applied else None
    readings = [
        Reading(limit.capacity - state.remaining, now + state.reset_after_ms)
        for limit, state in zip(operation.limits.counted, states, strict=False)
    ]
    if all(state.allowed for state in states):
        return Result(operation, verdict.allowed, True, now, readings, (), adjustment, uses)
    longest = NEVER if verdict.retry_after_ms is None else verdict.retry_after_ms
    # A verdict shows only the longest wait. For any other, the shortest possible one stands in.
    waits = [longest if each.id == verdict.denied_by else int(not each.allowed) for each in states]
    return Result(operation, verdict.allowed, True, now, readings, waits, adjustment, uses)


@lru_cache(maxsize=4_096)
def _encoded_limits(limits: LimitSet, only_counted: bool) -> str:
    # A reservation's ending may count no limit, and the server takes no empty list.
    sent = (each.source for each in limits.counted) if only_counted else limits.given
    return msgspec.json.encode(encode_limits(sent)).decode()


@lru_cache(maxsize=16_384)
def subject_uuid(namespace: str, subject: str) -> str:
    """Maps a key or tenant to a UUID. A UUID stays itself, since the project may know it."""
    if is_uuid(subject) and not subject.startswith(_ADDRESS_PREFIX):
        return subject
    return str(UUID(bytes=_digest(namespace, subject)[:16], version=5))


@lru_cache(maxsize=16_384)
def address_uuid(namespace: str, address: str) -> str:
    digits = _digest(namespace, address).hex()
    return f"{_ADDRESS_PREFIX}{digits[:3]}-8{digits[3:6]}-{digits[6:18]}"


def _digest(namespace: str, subject: str) -> bytes:
    return hashlib.sha256(f"{namespace}/{subject}".encode(errors="surrogatepass")).digest()

"""Reads the bodies of the routes under /v1/ratelimit into operations.

The usual body takes a quick decoder that accepts a subset of `shapes.py`. Whatever it doesn't
accept is judged by the models there, which also name every bad field.
"""

from contextlib import suppress
from functools import cache, lru_cache
from typing import Annotated, Any, Literal

import msgspec
from pydantic import TypeAdapter

from tidegate._core.api_keys import Env
from tidegate._core.bounds import AMOUNT, CHECK_COST, CHECKS_PER_BATCH
from tidegate._core.errors import TidegateError
from tidegate._core.json_input import parse_json
from tidegate._core.limits import decode_limit
from tidegate._core.operations import LimitSet, Operation, compile_limits
from tidegate._core.subjects import project_namespace
from tidegate._core.units import NO_AMOUNTS, read_amounts
from tidegate._server.hot.shapes import BatchRequest, CheckRequest, OperationsRequest
from tidegate._server.web.fields import validate

_MAX_CACHED_LIMITS_BYTES = 8192
_NOT_USUAL = (ValueError, msgspec.DecodeError, TidegateError, RecursionError)

# Mapping each hex digit to 0 tests a UUID several times faster than a regular expression.
_HEX_TO_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_ZERO_UUID = b"00000000-0000-0000-0000-000000000000"


UsualAmounts = dict[str, Annotated[int, msgspec.Meta(ge=AMOUNT.least, le=AMOUNT.most)]]
_BATCH_SIZE = msgspec.Meta(min_length=1, max_length=CHECKS_PER_BATCH.most)


class _UsualCheck(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    project_id: str
    env: Env
    limits: msgspec.Raw
    key_id: str | None = None
    tenant_id: str | None = None
    cost: Annotated[int, msgspec.Meta(ge=CHECK_COST.least, le=CHECK_COST.most)] = 1
    amounts: UsualAmounts | None = None


class _UsualOperation(_UsualCheck):
    kind: Literal["check", "reset"] = "check"


class _UsualBatch(msgspec.Struct, forbid_unknown_fields=True):
    checks: Annotated[list[_UsualCheck], _BATCH_SIZE]


class _UsualOperations(msgspec.Struct, forbid_unknown_fields=True):
    operations: Annotated[list[_UsualOperation], _BATCH_SIZE]


# Nothing nests in a usual limit, so the bounds on nesting need no look here.
_decode_limits = msgspec.json.Decoder(list[dict[str, int | str | bool | None]]).decode
_decode_check = msgspec.json.Decoder(_UsualCheck).decode
_decode_batch = msgspec.json.Decoder(_UsualBatch).decode
_decode_operations = msgspec.json.Decoder(_UsualOperations).decode
_CHECK, _BATCH = TypeAdapter(CheckRequest), TypeAdapter(BatchRequest)
_OPERATIONS = TypeAdapter(OperationsRequest)


def parse_check(workspace_id: str, body: bytes) -> Operation:
    try:
        if body.isascii():
            return _from_usual(workspace_id, _decode_check(body))
    except _NOT_USUAL:
        pass
    return _from_model(workspace_id, validate(_CHECK, parse_json(body)))


def parse_batch(workspace_id: str, body: bytes) -> list[Operation]:
    try:
        if body.isascii():
            return [_from_usual(workspace_id, check) for check in _decode_batch(body).checks]
    except _NOT_USUAL:
        pass
    return [_from_model(workspace_id, each) for each in validate(_BATCH, parse_json(body)).checks]


def batch_items(body: bytes, field: str) -> list[msgspec.Raw] | None:
    """Returns a batch's items unread, or None if the body is anything but `{field: [items]}`."""
    with suppress(*_NOT_USUAL):
        items: list[msgspec.Raw] = msgspec.json.decode(body, type=_envelope(field)).items
        return items
    return None


@cache
def _envelope(field: str) -> Any:
    items = ("items", Annotated[list[msgspec.Raw], _BATCH_SIZE])
    return msgspec.defstruct("Batch", [items], rename={"items": field}, forbid_unknown_fields=True)


def parse_reset(workspace_id: str, body: bytes) -> Operation:
    return _as_reset(parse_check(workspace_id, body))


def parse_operations(workspace_id: str, body: bytes) -> list[Operation]:
    read = None
    with suppress(*_NOT_USUAL):
        if body.isascii():
            usual = _decode_operations(body).operations
            read = [(each.kind, _from_usual(workspace_id, each)) for each in usual]
    if read is None:
        models = validate(_OPERATIONS, parse_json(body)).operations
        read = [(each.kind, _from_model(workspace_id, each)) for each in models]
    return [check if kind == "check" else _as_reset(check) for kind, check in read]


def _as_reset(check: Operation) -> Operation:
    tenant, key = check.tenant, check.key
    limits = compile_limits(check.limits.given, key is not None, tenant is not None, None)
    return Operation("reset", limits, check.namespace, tenant, key, 0)


def _from_usual(workspace_id: str, check: _UsualCheck) -> Operation:
    tenant, key, cost, amounts = check.tenant_id, check.key_id, check.cost, check.amounts
    units = tuple(amounts) if amounts else ()
    return Operation(
        "check" if cost else "peek",
        _usual_limits(bytes(check.limits), key is not None, tenant is not None, units),
        _usual_namespace(workspace_id, check.project_id, check.env),
        None if tenant is None else _usual_uuid(tenant),
        None if key is None else _usual_uuid(key),
        cost,
        None,
        amounts or NO_AMOUNTS,
    )


def _usual_uuid(text: str) -> str:
    text = text.lower()
    if text.encode().translate(_HEX_TO_ZERO) != _ZERO_UUID:
        raise ValueError
    return text


@lru_cache(maxsize=4096)
def _usual_namespace(workspace_id: str, project_id: str, env: str) -> str:
    return project_namespace(workspace_id, _usual_uuid(project_id), env)


@lru_cache(maxsize=4096)
def _usual_limits(
    encoded: bytes, has_key: bool, has_tenant: bool, units: tuple[str, ...]
) -> LimitSet:
    if len(encoded) > _MAX_CACHED_LIMITS_BYTES or not (given := _decode_limits(encoded)):
        raise ValueError
    read_amounts(dict.fromkeys(units, 0))  # This validates their names.
    return compile_limits(tuple(map(decode_limit, given)), has_key, has_tenant, units)


def _from_model(workspace_id: str, check: CheckRequest) -> Operation:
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

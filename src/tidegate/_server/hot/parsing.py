"""Reads the bodies of the check and batch routes into operations.

The usual body takes a quick decoder that accepts a subset of `shapes.py`. Whatever it doesn't
accept is judged by the models there, which also name every bad field.
"""

from functools import lru_cache
from typing import Annotated

import msgspec
from pydantic import TypeAdapter

from tidegate._core.api_keys import Env
from tidegate._core.bounds import CHECK_COST, CHECKS_PER_BATCH
from tidegate._core.errors import TidegateError
from tidegate._core.json_input import parse_json
from tidegate._core.limits import decode_limit
from tidegate._core.operations import LimitSet, Operation, compile_limits
from tidegate._core.subjects import project_namespace
from tidegate._server.hot.shapes import BatchRequest, CheckRequest
from tidegate._server.web.fields import validate

_MAX_CACHED_LIMITS_BYTES = 4096
_NOT_USUAL = (ValueError, msgspec.DecodeError, TidegateError, RecursionError)

# Mapping each hex digit to 0 tests a UUID several times faster than a regular expression.
_HEX_TO_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_ZERO_UUID = b"00000000-0000-0000-0000-000000000000"


class _UsualCheck(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    project_id: str
    env: Env
    limits: msgspec.Raw
    key_id: str | None = None
    tenant_id: str | None = None
    cost: Annotated[int, msgspec.Meta(ge=CHECK_COST.least, le=CHECK_COST.most)] = 1


class _UsualBatch(msgspec.Struct, forbid_unknown_fields=True):
    checks: Annotated[
        list[_UsualCheck], msgspec.Meta(min_length=1, max_length=CHECKS_PER_BATCH.most)
    ]


# Nothing nests in a usual limit, so the bounds on nesting need no look here.
_decode_limits = msgspec.json.Decoder(list[dict[str, int | str | bool | None]]).decode
_decode_check = msgspec.json.Decoder(_UsualCheck).decode
_decode_batch = msgspec.json.Decoder(_UsualBatch).decode
_CHECK, _BATCH = TypeAdapter(CheckRequest), TypeAdapter(BatchRequest)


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


def _from_usual(workspace_id: str, check: _UsualCheck) -> Operation:
    tenant, key, cost = check.tenant_id, check.key_id, check.cost
    return Operation(
        "check" if cost else "peek",
        _usual_limits(bytes(check.limits), key is not None, tenant is not None),
        _usual_namespace(workspace_id, check.project_id, check.env),
        None if tenant is None else _usual_uuid(tenant),
        None if key is None else _usual_uuid(key),
        cost,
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
def _usual_limits(encoded: bytes, has_key: bool, has_tenant: bool) -> LimitSet:
    if len(encoded) > _MAX_CACHED_LIMITS_BYTES:
        raise ValueError
    return compile_limits(tuple(map(decode_limit, _decode_limits(encoded))), has_key, has_tenant)


def _from_model(workspace_id: str, check: CheckRequest) -> Operation:
    tenant, key, cost = check.tenant_id, check.key_id, check.cost
    limits = compile_limits(tuple(check.limits), key is not None, tenant is not None)
    namespace = project_namespace(workspace_id, check.project_id, check.env)
    return Operation("check" if cost else "peek", limits, namespace, tenant, key, cost)

"""Reads the bodies that make or adjust reservations, and writes a reservation's string.

The string holds a random number, the subjects and the limits, so any node can end the reservation.
The store knows the reservation by the string's hash, inside the workspace's namespace. A string
that was forged, altered or taken to another workspace therefore names one that does not exist.
"""

import base64
import hashlib
import os
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from pydantic import TypeAdapter

from tidegate._core.api_keys import API_KEY_PREFIXES
from tidegate._core.bounds import LEASE_MS, LIMITS_PER_CHECK, Range
from tidegate._core.errors import invalid
from tidegate._core.json_input import parse_json
from tidegate._core.limits import encode_limits
from tidegate._core.operations import (
    RESERVED_COST_RULE,
    Hold,
    Kind,
    LimitSet,
    Operation,
    PriorCheck,
)
from tidegate._core.quotas import DEFAULT_BILLING, Billing
from tidegate._core.units import NO_AMOUNTS, Amounts, read_amounts
from tidegate._server.hot import shapes
from tidegate._server.hot.parsing import (
    BATCH_SIZE,
    NOT_USUAL,
    UsualAmounts,
    UsualCheck,
    from_model,
    from_usual,
    usual_limits,
    usual_namespace,
    usual_uuid,
)
from tidegate._server.web.fields import validate

RESERVATION_RULE = "must be the string that a reserve or authorize gave, whole"

_VERSION = "r1"
_LONGEST_TOKEN = 24_000


def _within(bounds: Range) -> msgspec.Meta:
    return msgspec.Meta(ge=bounds.least, le=bounds.most)


class _UsualReserve(UsualCheck):
    lease_ms: Annotated[int, _within(LEASE_MS)] | None = None


class _UsualSettle(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    reservation: str
    amounts: UsualAmounts | None = None


class _UsualPrior(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    at_ms: Annotated[int, _within(shapes.TIME_MS)]
    charged: Annotated[
        dict[
            shapes.PriorLimitId,
            Annotated[int, _within(shapes.PRIOR_CHARGE)],
        ],
        msgspec.Meta(max_length=LIMITS_PER_CHECK.most),
    ]
    quota_uses: shapes.QuotaUses = {}


class _UsualOperation(UsualCheck):
    kind: shapes.OperationKind = "check"
    reservation_id: (
        Annotated[str, msgspec.Meta(pattern=rf"\A{shapes.RESERVATION_ID_PATTERN}\Z")] | None
    ) = None
    lease_ms: Annotated[int, _within(shapes.ANY_LEASE_MS)] | None = None
    prior: _UsualPrior | None = None
    billing: Billing | None = None


class _UsualOperations(msgspec.Struct, forbid_unknown_fields=True):
    operations: Annotated[list[_UsualOperation], BATCH_SIZE]


_decode_reserve = msgspec.json.Decoder(_UsualReserve).decode
_decode_settle = msgspec.json.Decoder(_UsualSettle).decode
_decode_billing = msgspec.json.Decoder(Billing).decode
_decode_operations = msgspec.json.Decoder(_UsualOperations).decode
_RESERVE, _OPERATIONS = TypeAdapter(shapes.ReserveRequest), TypeAdapter(shapes.OperationsRequest)
_ADJUSTMENTS: dict[Kind, TypeAdapter[Any]] = {
    "amend": TypeAdapter(shapes.AmendRequest),
    "settle": TypeAdapter(shapes.SettleRequest),
    "cancel": TypeAdapter(shapes.CancelRequest),
    "renew": TypeAdapter(shapes.RenewRequest),
}


def parse_reserve(workspace_id: str, body: bytes) -> Operation:
    request: _UsualReserve | shapes.ReserveRequest
    try:
        request = _decode_reserve(body)
        check = from_usual(workspace_id, request) if request.cost and body.isascii() else None
    except NOT_USUAL:
        check = None
    if check is None:
        request = validate(_RESERVE, parse_json(body))
        check = from_model(workspace_id, request)
    limits, tenant, key = check.limits, check.tenant, check.key
    hold = _new_hold(check, request.lease_ms)
    return Operation(
        "reserve", limits, check.namespace, tenant, key, check.cost, None, check.amounts, hold
    )


def _new_hold(check: Operation, lease_ms: int | None) -> Hold:
    """Returns the hold of a new reservation for this check, with the string that names it."""
    _, project_id, env = check.namespace.split(":")
    place = f"{project_id}.{env}.{check.tenant or ''}.{check.key or ''}"
    token = f"{_VERSION}.{os.urandom(16).hex()}.{place}.{limits_text(check.limits)}"
    if check.limits.has_quotas and check.billing is not DEFAULT_BILLING:
        token += f".{_packed(check.billing)}"
    return Hold(_id_of(token), lease_ms or shapes.DEFAULT_LEASE_MS, None, token)


def read_adjustment(kind: Kind, body: bytes) -> tuple[str, Amounts, int | None]:
    """Returns the reservation, the amounts and the lease of an amend, settle, cancel or renew."""
    request: Any = None
    if kind == "settle" and body.isascii():
        try:
            request = _decode_settle(body)
            request.amounts = request.amounts and read_amounts(request.amounts)
        except NOT_USUAL:
            request = None
    request = request or validate(_ADJUSTMENTS[kind], parse_json(body))
    amounts = getattr(request, "amounts", None) or NO_AMOUNTS
    return request.reservation, amounts, getattr(request, "lease_ms", None)


def parse_adjustment(kind: Kind, workspace_id: str, body: bytes) -> Operation:
    token, amounts, lease_ms = read_adjustment(kind, body)
    try:
        version, _, project_id, env, tenant, key, text, *rest = token[:_LONGEST_TOKEN].split(".")
        billing = _decode_billing(_unpacked(".".join(rest))) if rest else DEFAULT_BILLING
        if version != _VERSION or env not in API_KEY_PREFIXES or not token.isascii():
            raise ValueError
        namespace = usual_namespace(workspace_id, project_id, env)
        tenant, key = tenant and usual_uuid(tenant), key and usual_uuid(key)
        limits = limits_in(text, bool(key), bool(tenant)).for_kind(kind, tuple(amounts))
    except NOT_USUAL:
        raise invalid("reservation", RESERVATION_RULE) from None
    hold = Hold(_id_of(token), lease_ms)
    return Operation(
        kind, limits, namespace, tenant or None, key or None, 0, None, amounts, hold, billing
    )


def parse_operations(workspace_id: str, body: bytes) -> list[Operation]:
    read: list[tuple[Any, Operation]] = []
    with suppress(*NOT_USUAL):
        if body.isascii():
            usual = _decode_operations(body).operations
            read = [(each, from_usual(workspace_id, each, with_quotas=True)) for each in usual]
    if not read:
        models = validate(_OPERATIONS, parse_json(body)).operations
        read = [(each, from_model(workspace_id, each)) for each in models]
    return [_as_its_kind(*each, f"operations.{index}.") for index, each in enumerate(read)]


def _as_its_kind(request: _UsualOperation, check: Operation, place: str) -> Operation:
    kind, prior, lease_ms = request.kind, request.prior, request.lease_ms
    if request.billing is not None:
        check = msgspec.structs.replace(check, billing=request.billing)
    if kind == "check":
        if check.limits.has_slots and check.cost:
            check.limits.refuse_slots(place)
        return check
    hold = None
    if kind != "reset":
        if request.reservation_id is None:
            raise invalid(f"{place}reservation_id", "is required")
        if kind == "reserve" and not check.cost:
            raise invalid(f"{place}cost", RESERVED_COST_RULE)
        if kind == "reserve":
            lease_ms, prior = lease_ms or shapes.DEFAULT_LEASE_MS, None
        stand_in = (
            None if prior is None else PriorCheck(prior.at_ms, prior.charged, prior.quota_uses)
        )
        hold = Hold(request.reservation_id, lease_ms, stand_in)
    amounts = NO_AMOUNTS if kind == "renew" else check.amounts
    limits = check.limits.for_kind(kind, tuple(amounts))
    return msgspec.structs.replace(check, kind=kind, limits=limits, amounts=amounts, hold=hold)


def _id_of(token: str) -> str:
    return hashlib.blake2b(token.encode(), digest_size=12).hexdigest()


@lru_cache(maxsize=4096)
def limits_text(limits: LimitSet) -> str:
    return _packed(encode_limits(limits.given))


def _packed(value: object) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(value)).decode().rstrip("=")


def _unpacked(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


@lru_cache(maxsize=1024)
def limits_in(text: str, has_key: bool, has_tenant: bool) -> LimitSet:
    return usual_limits(_unpacked(text), has_key, has_tenant, (), True)

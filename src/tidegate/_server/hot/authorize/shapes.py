"""Reads the bodies of the authorize routes, and describes them for the OpenAPI document."""

from typing import Annotated, Any, Literal

import msgspec
from pydantic import BaseModel, Field, TypeAdapter

from tidegate._core.addresses import client_address
from tidegate._core.api_keys import Env
from tidegate._core.bounds import LEASE_MS
from tidegate._core.errors import invalid
from tidegate._core.json_input import array_start, items_in, parse_json
from tidegate._core.operations import OnFailure
from tidegate._core.units import read_amounts
from tidegate._server.hot import shapes
from tidegate._server.hot.parsing import NOT_USUAL, UsualAmounts, usual_uuid
from tidegate._server.web.errors import Error
from tidegate._server.web.fields import Amounts, Uuid, says, validate

MAX_PATH_LENGTH = 65_536
MAX_CALLS_PER_BATCH = 128
MAX_ADDRESS_LENGTH = 80

_METHOD_PATTERN = "[A-Za-z][A-Za-z_-]{0,31}"
_ADDRESS_RULE = "must be an IP address, or null if the client has none"

_Lease = Annotated[int, msgspec.Meta(ge=LEASE_MS.least, le=LEASE_MS.most)]


class AuthorizeRequest(shapes.TrafficBody):
    project_id: Uuid
    env: Env | None = Field(None, description="`live` if left out.")
    method: Annotated[
        str, Field(pattern=f"^{_METHOD_PATTERN}$"), says("must be an HTTP method, such as GET")
    ]
    path: str = Field(
        max_length=MAX_PATH_LENGTH, description="As the client wrote it. A query is ignored."
    )
    client_ip: str | None = Field(
        max_length=MAX_ADDRESS_LENGTH,
        description="Null if the client has no address.",
        examples=["203.0.113.7"],
    )
    key: str | None = Field(None, repr=False, description="The client's API key.")
    client_id: str | None = Field(None, description="Whom a partner key acts for.")
    amounts: Amounts | None = Field(None, description="They replace or add to the route's own.")
    lease_ms: shapes.Lease | None = Field(None, description="60,000 if left out.")


class AuthorizedCaller(BaseModel):
    tenant_id: str
    key_id: str
    external_id: str | None
    plan: str | None
    permissions: list[str] | None = Field(description="Null for an unrestricted key.")
    metadata: dict[str, Any]


class Authorization(BaseModel):
    allowed: bool
    metered: bool = Field(description="False when the counter store did not count the request.")
    status: int | None = Field(description="The status of the refusal to send.")
    headers: dict[str, str] = Field(description="To send with the response or the refusal.")
    body: Error | None = Field(description="The refusal to send, as JSON.")
    caller: AuthorizedCaller | None
    reservation: str | None = Field(description="Settle or cancel it when the response ends.")
    refund_on: list[int | str] = Field(description="Cancel for these statuses, or classes of them.")
    outage_ms: int = Field(description="How long this pass may be repeated in an outage.")


class AuthorizeBatch(shapes.TrafficBody):
    project_id: Uuid
    env: Env = "live"
    on_failure: OnFailure
    lease_ms: shapes.Lease = shapes.DEFAULT_LEASE_MS
    wait: bool = Field(False, description="Without it, a call that needs the database is not run.")
    calls: list[Any] = Field(min_length=1, max_length=MAX_CALLS_PER_BATCH)


class AuthorizeReplies(BaseModel):
    replies: list[dict[str, Any]]


class Question(msgspec.Struct, kw_only=True, gc=False, tag_field="kind", tag="authorize"):
    """Describes one request."""

    method: Annotated[str, msgspec.Meta(pattern=rf"\A{_METHOD_PATTERN}\Z")]
    path: Annotated[str, msgspec.Meta(max_length=MAX_PATH_LENGTH)]
    client_ip: str | None
    key: str | None = None
    client_id: str | None = None
    amounts: UsualAmounts | None = None


class Change(msgspec.Struct, gc=False, tag_field="kind", tag="change"):
    """Amends, renews or ends the reservation of a request that was authorized."""

    step: Literal["amend", "settle", "cancel", "renew"]
    reservation: str
    amounts: UsualAmounts | None = None
    lease_ms: Annotated[int, msgspec.Meta(ge=0, le=LEASE_MS.most)] | None = None
    denied_by: str | None = None
    """On a cancel, the limit that refused an amend. The request then counts as denied."""
    estimates: UsualAmounts | None = None
    """On a settle, what amends gave. Usage needs those of the units that no limit counts."""


class Asker(msgspec.Struct, gc=False):
    """What the questions of one call have in common."""

    workspace_id: str
    project_id: str
    env: Env
    lease_ms: int
    on_failure: OnFailure | None = None
    """Set by an SDK, which also always ends a reservation, and so may be given more of them."""


class _UsualRequest(Question, kw_only=True, forbid_unknown_fields=True):
    project_id: str
    env: Env = "live"
    lease_ms: _Lease = shapes.DEFAULT_LEASE_MS


_decode_request = msgspec.json.Decoder(_UsualRequest).decode
_decode_call = msgspec.json.Decoder(Question | Change).decode
_decode_batch = msgspec.json.Decoder(
    msgspec.defstruct(
        "Batch",
        [
            ("project_id", str),
            ("env", Env),
            ("on_failure", OnFailure),
            ("lease_ms", _Lease),
            ("calls", array_start(MAX_CALLS_PER_BATCH + 1)),
            ("wait", bool, False),
        ],
    )
).decode
_REQUEST, _BATCH = TypeAdapter(AuthorizeRequest), TypeAdapter(AuthorizeBatch)


def parse_request(workspace_id: str, body: bytes) -> tuple[Asker, Question]:
    try:
        request = _decode_request(body)
        request.project_id = usual_uuid(request.project_id)
        request.amounts = request.amounts and read_amounts(request.amounts)
    except NOT_USUAL:
        fields = validate(_REQUEST, parse_json(body)).model_dump(exclude_none=True)
        request = _UsualRequest(client_ip=fields.pop("client_ip", None), **fields)
    address = request.client_ip
    if address and (
        len(address) > MAX_ADDRESS_LENGTH or not client_address(address.strip(), "", ())
    ):
        raise invalid("client_ip", _ADDRESS_RULE)
    return Asker(workspace_id, request.project_id, request.env, request.lease_ms), request


def parse_batch(workspace_id: str, body: bytes) -> tuple[Asker, list[msgspec.Raw], bool]:
    """Returns who asks, the calls unread, and whether they may wait for the database."""
    batch: Any
    try:
        batch = _decode_batch(body)
        project_id, calls = usual_uuid(batch.project_id), items_in(batch.calls)
        if not 0 < len(calls) <= MAX_CALLS_PER_BATCH:
            raise ValueError
    except NOT_USUAL:
        batch = validate(_BATCH, parse_json(body))
        project_id = batch.project_id
        calls = [msgspec.Raw(msgspec.json.encode(call)) for call in batch.calls]
    return (
        Asker(workspace_id, project_id, batch.env, batch.lease_ms, batch.on_failure),
        calls,
        batch.wait,
    )


def parse_call(raw: msgspec.Raw) -> Question | Change:
    try:
        call: Question | Change = _decode_call(raw)
    except NOT_USUAL as problem:
        raise invalid("call", str(problem)[:200]) from None
    call.amounts = call.amounts and read_amounts(call.amounts)
    if isinstance(call, Change):
        call.estimates = call.estimates and read_amounts(call.estimates, "estimates")
    return call

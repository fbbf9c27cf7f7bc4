"""The bodies of the routes under /v1/ratelimit, for validation and for the OpenAPI document."""

from typing import Annotated, Any, Literal, NotRequired

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    WithJsonSchema,
)
from typing_extensions import TypeAliasType, TypedDict

from tidegate._core import bounds
from tidegate._core.api_keys import Env
from tidegate._core.errors import invalid
from tidegate._core.limits import ID_PATTERN, Limit, Scope, decode_limit, limit_schema, set_problem
from tidegate._core.operations import REFUSED
from tidegate._core.quotas import Billing, QuotaUse, decode_limit_or_quota
from tidegate._server.web.fields import Amounts, Uuid, read_with, within

DEFAULT_LEASE_MS = 60_000
RESERVATION_ID_PATTERN = "[0-9a-f]{24}"
# These are only for SDKs, whose renewal for 0 frees the slots.
ANY_LEASE_MS = bounds.Range(0, bounds.LEASE_MS.most)
PRIOR_CHARGE = bounds.Range(REFUSED, bounds.AMOUNT.most)
TIME_MS = bounds.Range(0, 2**47)

Cost = Annotated[int, *within(bounds.CHECK_COST)]
Lease = Annotated[int, *within(bounds.LEASE_MS)]
PriorLimitId = Annotated[str, msgspec.Meta(pattern=rf"\A{ID_PATTERN}\Z")]
QuotaUses = Annotated[
    dict[PriorLimitId, QuotaUse], msgspec.Meta(max_length=bounds.LIMITS_PER_CHECK.most)
]
OperationKind = Literal["check", "reset", "reserve", "amend", "settle", "cancel", "renew"]


class TrafficBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")


# As an alias, it keeps its name among the schemas of the OpenAPI document.
CheckedLimit = TypeAliasType(
    "CheckedLimit", Annotated[Any, read_with(decode_limit), WithJsonSchema(limit_schema())]
)
CheckedLimitOrQuota = Annotated[
    Any, read_with(decode_limit_or_quota), WithJsonSchema(limit_schema())
]


def _only_for_sdks(shape: Any) -> tuple[Any, ...]:
    """Returns annotations for an object that an SDK copies from the feed or an earlier answer."""

    def read(given: dict[str, Any]) -> Any:
        try:
            return msgspec.convert(given, shape)
        except msgspec.ValidationError as error:
            raise invalid("", str(error)) from None

    return read_with(read), WithJsonSchema({"type": "object"})


def _checkable(limits: list[Limit]) -> list[Limit]:
    if problem := set_problem(limits):
        raise ValueError(problem)
    return limits


EXAMPLE_LIMIT = {
    "id": "per-minute",
    "limit": 5,
    "window_ms": 60_000,
    "algorithm": "sliding",
    "scope": "key",
}


class CheckRequest(TrafficBody):
    project_id: Uuid = Field(description="Not looked up.")
    env: Env
    key_id: Uuid | None = Field(None, description="Without it, key limits are skipped.")
    tenant_id: Uuid | None = Field(None, description="Without it, tenant limits are skipped.")
    cost: Cost = Field(1, description="0 is a peek, which spends nothing.")
    amounts: Amounts | None = Field(None, description="Limits on any other unit are skipped.")
    limits: Annotated[
        list[CheckedLimit],
        Field(min_length=1, max_length=bounds.LIMITS_PER_CHECK.most, examples=[[EXAMPLE_LIMIT]]),
        AfterValidator(_checkable),
    ]


class BatchRequest(TrafficBody):
    checks: list[CheckRequest] = Field(
        min_length=1,
        max_length=bounds.CHECKS_PER_BATCH.most,
        fail_fast=True,  # Naming every fault of a thousand checks would stall other traffic.
    )


class ReserveRequest(CheckRequest):
    cost: Annotated[int, *within(bounds.LIMIT_COST)] = 1
    lease_ms: Lease | None = Field(None, description=f"{DEFAULT_LEASE_MS:,} if left out.")


class CancelRequest(TrafficBody):
    reservation: str = Field(description="The string that the reserve gave.")


class AmendRequest(CancelRequest):
    amounts: Amounts


class SettleRequest(CancelRequest):
    amounts: Amounts | None = Field(None, description="Other units stay at their estimates.")


class RenewRequest(CancelRequest):
    lease_ms: Lease | None = Field(None, description="If left out, as long as the last lease.")


class PriorCheck(TrafficBody):
    at_ms: Annotated[int, *within(TIME_MS)]
    charged: dict[
        Annotated[str, Field(pattern=f"^{ID_PATTERN}$")], Annotated[int, *within(PRIOR_CHARGE)]
    ] = Field(max_length=bounds.LIMITS_PER_CHECK.most)
    quota_uses: Annotated[Any, *_only_for_sdks(QuotaUses)] = Field(default_factory=dict)


class OperationRequest(CheckRequest):
    limits: Annotated[
        list[CheckedLimitOrQuota],
        Field(min_length=1, max_length=bounds.LIMITS_PER_CHECK.most, examples=[[EXAMPLE_LIMIT]]),
        AfterValidator(_checkable),
    ]
    billing: Annotated[Any, *_only_for_sdks(Billing)] | None = None
    kind: OperationKind = "check"
    reservation_id: Annotated[str, Field(pattern=f"^{RESERVATION_ID_PATTERN}$")] | None = None
    lease_ms: Annotated[int, *within(ANY_LEASE_MS)] | None = None
    prior: PriorCheck | None = Field(None, description="Stands in for a missing reservation.")


class OperationsRequest(TrafficBody):
    operations: list[OperationRequest] = Field(
        min_length=1, max_length=bounds.CHECKS_PER_BATCH.most, fail_fast=True
    )


class Applied(BaseModel):
    applied: bool
    metered: bool = Field(description="False when the counter store failed.")


class LimitState(TypedDict):
    id: str
    scope: Scope
    limit: int
    window_ms: Annotated[
        int,
        Field(description="The window, or the running period's length. 0 for a concurrent limit."),
    ]
    allowed: bool
    remaining: Annotated[int, Field(description="What is left after this check.")]
    reset_after_ms: Annotated[int, Field(description="The time until the whole limit is back.")]
    burst: NotRequired[Annotated[int, Field(description="A bucket's `remaining` is out of this.")]]
    unit: NotRequired[str]
    shadow: NotRequired[bool]


class BatchVerdict(BaseModel):
    allowed: bool
    metered: bool = Field(description="False when the counter store did not count this check.")
    now_ms: int = Field(description="The counter store's clock. Waits count from it.")
    denied_by: str | None = Field(description="The refusing limit with the longest wait.")
    shadow_denied_by: list[str] = Field(description="The shadow limits that would have refused.")
    retry_after_ms: int | None = Field(description="Null if allowed, or if waiting cannot help.")
    limits: list[LimitState]
    skipped: list[str] = Field(description="Limits whose subject or amount was not given.")


class Verdict(BatchVerdict):
    headers: dict[str, str] = Field(description="Response headers to pass on to the caller.")


class ReserveReply(Verdict):
    reservation: str | None = Field(description="Null if the reserve was denied or unmetered.")


class AmendReply(Verdict):
    applied: bool


class OperationVerdict(BatchVerdict):
    applied: bool = Field(False, description="Whether a reservation was made or changed.")
    quota_uses: list[Any] = Field(default_factory=list, description="What quotas were charged.")


class OperationsReply(BaseModel):
    verdicts: list[OperationVerdict]


class BatchReply(BaseModel):
    verdicts: list[BatchVerdict]

"""The bodies of the routes under /v1/ratelimit, for validation and for the OpenAPI document."""

from typing import Annotated, Any, Literal, NotRequired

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
from tidegate._core.limits import Limit, Scope, decode_limit, limit_schema, set_problem
from tidegate._server.web.fields import Amounts, Uuid, read_with, within

Cost = Annotated[int, *within(bounds.CHECK_COST)]


class TrafficBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")


# As an alias, it keeps its name among the schemas of the OpenAPI document.
CheckedLimit = TypeAliasType(
    "CheckedLimit", Annotated[Any, read_with(decode_limit), WithJsonSchema(limit_schema())]
)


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


class OperationRequest(CheckRequest):
    kind: Literal["check", "reset"] = "check"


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
    window_ms: int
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


class BatchReply(BaseModel):
    verdicts: list[BatchVerdict]

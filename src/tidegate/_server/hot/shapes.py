"""The bodies of the check and batch routes, for validation and for the OpenAPI document."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tidegate._core import bounds
from tidegate._core.api_keys import Env
from tidegate._core.limits import ID_PATTERN, ID_RULE, Algorithm, Scope
from tidegate._core.terms import set_problem
from tidegate._server.web.fields import Uuid, says, within

Cost = Annotated[int, *within(bounds.CHECK_COST)]


class TrafficBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")


class CheckedLimit(TrafficBody):
    id: Annotated[str, Field(pattern=f"^{ID_PATTERN}$"), says(ID_RULE)]
    limit: Annotated[int, *within(bounds.LIMIT_SIZE)]
    window_ms: Annotated[int, *within(bounds.WINDOW_MS)]
    algorithm: Algorithm
    scope: Scope
    cost: Annotated[int, *within(bounds.LIMIT_COST)] | None = Field(
        None, description="Replaces the check's cost for this limit, except in a peek."
    )


def _distinct(limits: list[CheckedLimit]) -> list[CheckedLimit]:
    if problem := set_problem([limit.id for limit in limits]):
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
    limits: Annotated[
        list[CheckedLimit],
        Field(min_length=1, max_length=bounds.LIMITS_PER_CHECK.most, examples=[[EXAMPLE_LIMIT]]),
        AfterValidator(_distinct),
    ]


class BatchRequest(TrafficBody):
    checks: list[CheckRequest] = Field(
        min_length=1,
        max_length=bounds.CHECKS_PER_BATCH.most,
        fail_fast=True,  # Naming every fault of a thousand checks would stall other traffic.
    )


class LimitState(BaseModel):
    id: str
    scope: Scope
    limit: int
    window_ms: int
    allowed: bool
    remaining: int = Field(description="What is left after this check.")
    reset_after_ms: int = Field(description="The time until the whole limit is back.")


class BatchVerdict(BaseModel):
    allowed: bool
    metered: bool = Field(description="False when the counter store did not count this check.")
    now_ms: int = Field(description="The counter store's clock. Waits count from it.")
    denied_by: str | None = Field(description="The refusing limit with the longest wait.")
    retry_after_ms: int | None = Field(description="Null if allowed, or if waiting cannot help.")
    limits: list[LimitState]
    skipped: list[str] = Field(description="Limits whose subject was null.")


class Verdict(BatchVerdict):
    headers: dict[str, str] = Field(description="Response headers to pass on to the caller.")


class BatchReply(BaseModel):
    verdicts: list[BatchVerdict]

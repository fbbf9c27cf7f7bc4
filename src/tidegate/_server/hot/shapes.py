"""The bodies of the check and batch routes, for validation and for the OpenAPI document."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
)
from pydantic_core import InitErrorDetails

from tidegate._core import bounds
from tidegate._core.api_keys import Env
from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit, Scope, decode_limit, limit_schema, set_problem
from tidegate._server.web.fields import Uuid, within

Cost = Annotated[int, *within(bounds.CHECK_COST)]


class TrafficBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")


def _limit(value: Any) -> Limit:
    """Runs the limit's own codec, and gives pydantic each of its errors under the field's name."""
    if not isinstance(value, dict):
        raise ValueError("must be an object")
    try:
        return decode_limit(value)
    except TidegateError as error:
        problems = [
            InitErrorDetails(type="value_error", loc=(name,), input=None, ctx={"error": problem})
            for name, (problem,) in error.details["fieldErrors"].items()
        ]
        raise ValidationError.from_exception_data("Limit", problems) from None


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
    limits: Annotated[
        list[Annotated[Any, PlainValidator(_limit), WithJsonSchema(limit_schema())]],
        Field(min_length=1, max_length=bounds.LIMITS_PER_CHECK.most, examples=[[EXAMPLE_LIMIT]]),
        AfterValidator(_checkable),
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

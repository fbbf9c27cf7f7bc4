"""Defines the request and response bodies for usage."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    WithJsonSchema,
    model_validator,
)

from tidegate._core import usage
from tidegate._core.api_keys import Env
from tidegate._core.bounds import LIMITS_PER_CHECK
from tidegate._core.limits import ID_PATTERN, ID_RULE
from tidegate._server.hot.shapes import CheckedLimitOrQuota
from tidegate._server.web.fields import ONE_LINE, Amounts, Name, NewBody, Time, Uuid, says, within
from tidegate._server.web.lists import ListMeta

MAX_STEP_DAYS = 31
MAX_FIGURES_PER_BATCH = 50_000

_NAMED_STEPS = {"minute": "1m", "hour": "1h", "day": "1d", "week": "7d"}
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400}


def _step_minutes(value: Any) -> int:
    text = str(value).strip().lower()
    if parts := re.fullmatch("([0-9]{1,9})([smhd]?)", _NAMED_STEPS.get(text, text)):
        minutes, seconds = divmod(int(parts[1]) * _UNIT_SECONDS[parts[2]], 60)
        if not seconds and 1 <= minutes <= MAX_STEP_DAYS * 1_440:
            return minutes
    raise ValueError(
        f"must be minute, hour, day, week, or whole minutes up to {MAX_STEP_DAYS} days, "
        "such as 5m, 6h or 30d"
    )


StepMinutes = Annotated[int, BeforeValidator(_step_minutes), WithJsonSchema({"type": "string"})]
_Route = Annotated[
    str,
    Field(max_length=usage.MAX_ROUTE_LENGTH, pattern=ONE_LINE),
    says(f"must be at most {usage.MAX_ROUTE_LENGTH} characters of text, on one line"),
]


_LimitId = Annotated[str, Field(pattern=f"^{ID_PATTERN}$"), says(ID_RULE)]


class IngestEvent(NewBody):
    at: Time
    tenant_id: Uuid | None = None
    key_id: Uuid | None = None
    route: _Route
    allowed: bool
    count: Annotated[int, *within(usage.EVENT_COUNT)]
    units: Annotated[int, *within(usage.EVENT_UNITS)] | None = Field(
        None, description="What the calls cost together. `count` if left out."
    )
    denied_by: _LimitId | None = None
    amounts: Amounts | None = Field(None, description="What the calls used together, if allowed.")
    shadow_denied_by: list[_LimitId] | None = Field(
        None,
        max_length=2 * LIMITS_PER_CHECK.most,  # A request has an address's check and a caller's.
        description="The shadow limits that would have refused these calls.",
    )
    denied_limit: CheckedLimitOrQuota | None = Field(
        None, description="The limit that `denied_by` names, for `limit.exceeded` to report."
    )
    metered: bool | None = Field(
        None,
        description="An SDK sets this for calls that it decided. Unless it is true, the calls "
        "count towards their tenant's quotas.",
    )

    @model_validator(mode="after")
    def _names_its_limit(self) -> Self:
        if self.denied_limit and self.denied_limit.id != self.denied_by:
            raise ValueError("must have the id of its `denied_limit` as `denied_by`")
        return self


def _has_few_figures(events: list[IngestEvent]) -> list[IngestEvent]:
    figures = sum(len(each.amounts or ()) + len(each.shadow_denied_by or ()) for each in events)
    if figures > MAX_FIGURES_PER_BATCH:
        raise ValueError(f"must have at most {MAX_FIGURES_PER_BATCH:,} amounts and shadows in all")
    return events


class IngestBatch(NewBody):
    batch_id: Name = Field(description="A batch that is sent again under its id counts once.")
    project_id: Uuid
    env: Env = "live"
    events: Annotated[
        list[IngestEvent],
        # Naming every fault of 10,000 events would stall other traffic.
        Field(max_length=usage.EVENTS_PER_BATCH.most, fail_fast=True),
        AfterValidator(_has_few_figures),
    ]


class Ingested(BaseModel):
    batch_id: str
    duplicate: bool


class UsageRow(BaseModel):
    at: datetime = Field(description="The start of the step or, with none, of the range.")
    allowed: int = 0
    denied: int = 0
    units: int = Field(0, description="What the allowed calls cost.")
    denied_by: dict[str, int] = Field(default_factory=dict, description="Denials by limit id.")
    amounts: dict[str, int] = Field(
        default_factory=dict, description="What the allowed calls used, by unit."
    )
    shadow_denied_by: dict[str, int] = Field(
        default_factory=dict, description="The calls that each shadow limit would have refused."
    )


class TenantUsage(UsageRow):
    tenant_id: str | None = Field(description="Null for the calls that had no tenant.")
    external_id: str | None = None


class KeyUsage(UsageRow):
    key_id: str | None = Field(description="Null for the calls that had no key.")


class RouteUsage(UsageRow):
    route: str | None = Field(description="Null for the calls that had no route.")


class Group(NamedTuple):
    column: str
    row: type[UsageRow]


GroupBy = Literal["tenant", "key", "route"]
GROUPS: dict[GroupBy, Group] = {
    "tenant": Group("tenant_id", TenantUsage),
    "key": Group("key_id", KeyUsage),
    "route": Group("route", RouteUsage),
}


class UsageMeta(ListMeta):
    start: datetime = Field(alias="from", description="The first minute that is counted.")
    to: datetime = Field(description="The first minute that is not.")
    pruned: bool = Field(description="Whether it needs figures that are older than those kept.")


class UsagePage(BaseModel):
    data: list[UsageRow | TenantUsage | KeyUsage | RouteUsage]
    meta: UsageMeta

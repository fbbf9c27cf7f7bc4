from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from tidegate._core.api_keys import Env
from tidegate._core.bounds import AMOUNT, Range
from tidegate._core.periods import Period
from tidegate._core.units import REQUEST_WORDS, unit_problem
from tidegate._server.hot.shapes import LimitState
from tidegate._server.web.fields import ONE_LINE, Name, NewBody, says, within

GRANT_AMOUNT = Range(-AMOUNT.most, AMOUNT.most)
MAX_NOTE_LENGTH = 1_000


def _unit(name: str) -> str | None:
    name = name.strip().lower()
    if name in REQUEST_WORDS:
        return None
    if problem := unit_problem(name):
        raise ValueError(problem)
    return name


def _not_zero(amount: int) -> int:
    if not amount:
        raise ValueError("must be above 0 to grant credits, or below 0 to correct a grant")
    return amount


_Note = Annotated[
    str,
    Field(max_length=MAX_NOTE_LENGTH, pattern=ONE_LINE),
    says(f"must be at most {MAX_NOTE_LENGTH:,} characters of text, on one line"),
]


class NewGrant(NewBody):
    id: Name = Field(description="Your own, such as a payment's id. It is granted only once.")
    unit: Annotated[str, AfterValidator(_unit)] | None = Field(
        None, description="None for requests."
    )
    amount: Annotated[int, *within(GRANT_AMOUNT), AfterValidator(_not_zero)]
    env: Env = "live"
    note: _Note | None = None


class Grant(BaseModel):
    id: str
    tenant_id: str
    env: str
    unit: str | None
    amount: int
    note: str | None
    created_at: datetime


class QuotaStatus(BaseModel):
    id: str
    unit: str | None
    period: Period
    period_start: datetime
    period_end: datetime
    limit: int
    used: int = Field(description="All of the period's use, since any reset.")
    remaining: int = Field(description="What is left of the quota itself.")
    credits: int = Field(description="The balance, on the unit's longest quota.")
    overage: int


class Status(BaseModel):
    limits: list[LimitState] = Field(description="The limits that all of the tenant's keys share.")
    quotas: list[QuotaStatus]
    metered: bool = Field(
        description="False if the counter store has failed, so `limits` is empty."
    )


class Statement(BaseModel):
    tenant_id: str
    external_id: str | None
    unit: str | None
    period_start: datetime
    period_end: datetime
    closed: bool
    used: int = Field(description="The sum of the next three.")
    included: int = Field(description="What the quota covered.")
    credits_used: int
    overage: int

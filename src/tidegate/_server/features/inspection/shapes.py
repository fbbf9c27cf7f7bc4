"""The bodies of the guard routes."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field
from typing_extensions import TypedDict

from tidegate._server.web.fields import Body


class PatternRequest(Body):
    pattern: str


# A body may hold 200,000 of these, and pydantic keeps the GIL far longer to build a model for each.
class PatternAndValue(TypedDict):
    pattern: str
    value: str


class MatchRequest(Body):
    # Calling into Python for each value lets the event loop's thread run meanwhile.
    values: list[Annotated[PatternAndValue, AfterValidator(lambda each: each)]] = Field(
        fail_fast=True
    )


class Docx(BaseModel):
    text: str
    entries: int = Field(description="How many entries the archive has.")
    leftOut: list[str] = Field(
        default_factory=list,
        description="What Word shows and `text` does not, such as `charts`. Absent if nothing is.",
    )


class Pdf(BaseModel):
    scanned: bool


class AcceptedPattern(BaseModel):
    ok: Literal[True]


class Matches(BaseModel):
    """Indexes into `values`. Each is in exactly one list."""

    passed: list[int]
    failed: list[int]
    notChecked: list[int] = Field(description="Out of time, or not reached. Never a pass.")

"""Defines the request and response bodies for events."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, Field

from tidegate._core import events
from tidegate._core.api_keys import Env
from tidegate._server.web.errors import Error
from tidegate._server.web.fields import Body, NewBody, Uuid, says
from tidegate._server.web.lists import ListMeta

EventType = Annotated[
    str,
    Field(max_length=events.MAX_TYPE_LENGTH, pattern=f"^{events.TYPE_PATTERN}$"),
    says(events.TYPE_RULE),
]


class NewEvent(NewBody):
    tenant_id: Uuid
    type: EventType
    data: Any = Field(description="Any JSON value. Receivers get it exactly as it is written.")
    env: Env = "live"
    id: Uuid | None = Field(None, description="Choose it, and publishing again is harmless.")


class Published(BaseModel):
    id: str


class NewEvents(Body):
    events: list[NewEvent] = Field(max_length=events.MAX_EVENTS_PER_BATCH)


class PublishResult(BaseModel):
    status: int = Field(description="What POST /v1/events would have answered, such as 202.")
    id: str | None = Field(description="The event's id, unless it was refused.")
    error: Error | None


class PublishResults(BaseModel):
    results: list[PublishResult] = Field(description="One for each event, in the same order.")


class LedgerEvent(BaseModel):
    id: str
    type: str
    timestamp: datetime
    project_id: str
    tenant_id: str | None
    env: Env
    data: Any


class LedgerMeta(ListMeta):
    resumeCursor: str = Field(description="Continues after this page, even when it is the last.")
    pruned: bool = Field(description="Whether retention has removed any event after `cursor`.")


class LedgerPage(BaseModel):
    data: list[LedgerEvent]
    meta: LedgerMeta

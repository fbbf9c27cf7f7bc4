"""Defines the request and response bodies for webhooks and deliveries."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from tidegate._core.api_keys import Env
from tidegate._core.bounds import Range
from tidegate._server.features.events.shapes import EventType
from tidegate._server.web.fields import Body, NewBody, Uuid, unchanged, within

MAX_EVENT_TYPES = 200
_SEQUENCE = Range(1, 2**53)

Circuit = Literal["closed", "open"]
Status = Literal["pending", "delivered", "skipped"]
Url = Annotated[str, AfterValidator(str.strip), Field(examples=["https://example.com/hooks"])]
EventTypes = Annotated[
    list[EventType],
    Field(max_length=MAX_EVENT_TYPES),
    AfterValidator(lambda types: list(dict.fromkeys(types)) or None),
]
_TYPES = "Without any, every type of yours. Tidegate's own are sent only if they are named."


class NewWebhook(NewBody):
    """With `project_id` in place of `tenant_id`, it receives every tenant's events."""

    tenant_id: Uuid | None = None
    project_id: Uuid | None = None
    url: Url
    env: Env = "live"
    event_types: EventTypes | None = Field(None, description=_TYPES)
    active: bool = Field(True, description="If not, it gets no new events and its backlog waits.")


class WebhookEdit(Body):
    """Changes to a webhook. A field that is left out stays as it is, and null clears one."""

    url: Url = unchanged()
    event_types: EventTypes | None = Field(None, description=_TYPES)
    active: bool = unchanged()


class Webhook(BaseModel):
    id: str
    project_id: str
    tenant_id: str | None
    env: Env
    url: str
    event_types: list[str] | None
    active: bool
    circuit: Circuit
    circuit_opened_at: datetime | None
    last_sequence: int
    pending: int = Field(description="Deliveries in the backlog.")
    failures: int = Field(description="Failed attempts in a row.")
    next_attempt_at: datetime | None = Field(description="Set while it waits to retry.")
    previous_expires_at: datetime | None = Field(description="When the old secret stops signing.")
    created_at: datetime


class WebhookWithSecret(Webhook):
    secret: str = Field(repr=False, description="Shown only now.")


class Attempt(BaseModel):
    at: datetime
    duration_ms: int
    status: int | None = Field(description="The reply's HTTP status, if there was one.")
    error: str | None
    response: str = Field(description="The start of the reply's body.")
    truncated: bool


class Delivery(BaseModel):
    sequence: int
    event_id: str
    event_type: str
    status: Status
    attempts: list[Attempt]


class Redelivery(NewBody):
    from_sequence: Annotated[int, *within(_SEQUENCE)] | None = Field(
        None, description="Send this and every later delivery again, skipped ones included."
    )


class Redelivering(BaseModel):
    from_sequence: int | None = Field(description="The first that is sent, if any is.")
    pending: int

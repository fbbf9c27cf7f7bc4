from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tidegate._core.api_keys import Env
from tidegate._core.bounds import Range
from tidegate._server.features.tenants.shapes import Limits, StoredLimits
from tidegate._server.web.fields import (
    Body,
    Metadata,
    Name,
    NewBody,
    Permissions,
    StoredMetadata,
    Time,
    Uuid,
    within,
)

ROTATION_GRACE_SECONDS = Range(0, 7 * 86_400)

Kind = Literal["standard", "partner"]
Status = Literal["active", "expired", "revoked"]


class KeyEdit(Body):
    """What is left out stays. Null clears a field."""

    name: Name | None = None
    expires_at: Time | None = None
    limits: Limits = None
    permissions: Permissions | None = Field(None, description="Null for an unrestricted key.")
    metadata: Metadata = Field(default_factory=dict)


class NewKey(KeyEdit, NewBody):
    """A partner key has no limits of its own."""

    tenant_id: Uuid
    env: Env = "live"
    kind: Kind = "standard"


class Rotation(NewBody):
    grace_seconds: Annotated[int, *within(ROTATION_GRACE_SECONDS)] = Field(
        0, description="How long the present secret stays valid."
    )


class Key(BaseModel):
    id: str
    project_id: str
    tenant_id: str
    env: Env
    kind: Kind
    name: str | None
    hint: str
    status: Status
    limits: StoredLimits
    permissions: list[str] | None
    metadata: StoredMetadata
    imported: bool = Field(description="Whether it was first issued by another system.")
    last_used_at: datetime | None = Field(description="To the minute.")
    expires_at: datetime | None
    revoked_at: datetime | None
    previous_expires_at: datetime | None = Field(description="When the last rotation's grace ends.")
    created_at: datetime


class IssuedKey(Key):
    key: str = Field(repr=False, description="Shown only now.")

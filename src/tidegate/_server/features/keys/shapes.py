"""Defines the request and response bodies for API keys."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PlainValidator, WithJsonSchema, model_validator

from tidegate._core.api_keys import Env
from tidegate._core.bounds import Range
from tidegate._core.key_hashes import KEYS_PER_IMPORT, read_key_hash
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
    """Changes to a key. A field that is left out stays as it is, and null clears one."""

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


def _hash_bytes(value: Any) -> bytes:
    return read_key_hash(value if isinstance(value, str) else "")


class ImportedKey(NewBody):
    """A key that another system issued. It needs `tenant_id` or `external_id`."""

    hash: Annotated[bytes, PlainValidator(_hash_bytes), WithJsonSchema({"type": "string"})] = Field(
        description="The SHA-256 or SHA-512 of the whole key, in hex or base64."
    )
    tenant_id: Uuid | None = None
    external_id: Name | None = None
    env: Env = "live"
    name: Name | None = None
    expires_at: Time | None = None
    permissions: Permissions | None = Field(None, description="Null for an unrestricted key.")
    metadata: Metadata = Field(default_factory=dict)
    tenant_name: Name | None = Field(None, description="For a tenant that this import creates.")
    plan: Name | None = Field(None, description="For a tenant that this import creates.")

    @model_validator(mode="after")
    def _has_a_tenant(self) -> Self:
        if self.tenant_id is None and self.external_id is None:
            raise ValueError("needs a tenant_id or an external_id")
        return self


class KeyImport(NewBody):
    project_id: Uuid
    keys: list[ImportedKey] = Field(max_length=KEYS_PER_IMPORT.most)
    create_tenants: bool = Field(False, description="Create one for each unknown `external_id`.")


class Imported(BaseModel):
    imported: int
    existing: int = Field(description="Keys that were here already, and are left as they are.")


class TenantRoom(BaseModel):
    tenant_id: str | None = Field(description="Null for a tenant that the import would create.")
    external_id: str | None
    first_index: int = Field(description="Where its first new key is in `keys`.")
    needed: int = Field(description="The active keys that it would gain.")
    free: int = Field(description="The active keys that its cap has room for.")


class ImportPreview(Imported):
    tenants: list[TenantRoom] = Field(description="Those that would gain keys.")

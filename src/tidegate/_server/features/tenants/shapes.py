"""Defines the request and response bodies for tenants and their clients."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, WithJsonSchema

from tidegate._core.api_keys import BOOST_FACTOR
from tidegate._server.web.fields import (
    Body,
    Metadata,
    Name,
    NewBody,
    StoredMetadata,
    Time,
    Uuid,
    unchanged,
    within,
)

# The policy's own reader checks these, so that they are written exactly as in a policy.
Limits = Annotated[
    Any,
    WithJsonSchema({"type": ["string", "array", "null"], "examples": ["100/minute"]}),
]
StoredLimits = list[dict[str, Any]] | Literal["unlimited"] | None
_Quotas = Annotated[
    Any, WithJsonSchema({"type": ["string", "array", "null"], "examples": ["1,000,000/month"]})
]
_Anchor = Annotated[Time, AfterValidator(lambda at: at.replace(second=0, microsecond=0))]
_Caps = Annotated[Any, WithJsonSchema({"type": ["object", "null"], "examples": [{"api_keys": 25}]})]
_Budgets = Annotated[
    Any, WithJsonSchema({"type": ["object", "null"], "examples": [{"sync": "30/minute"}]})
]


class Boost(Body):
    """Multiplies a tenant's limits, but not its quotas, for a time."""

    factor: Annotated[int, *within(BOOST_FACTOR)]
    until: Time


class _Optional(Body):
    external_id: Name | None = Field(None, description="Your own id. Unique in the project.")
    plan: Name | None = None
    limits: Limits = None
    quotas: _Quotas = None
    billing_anchor: _Anchor | None = Field(
        None, description="The periods of its quotas repeat from this time, cut to the minute."
    )
    caps: _Caps = None
    workflows: _Budgets = None
    disabled: bool = False
    metadata: Metadata = Field(default_factory=dict)
    boost: Boost | None = None


class NewTenant(_Optional, NewBody):
    project_id: Uuid
    name: Name


class TenantEdit(_Optional):
    """Changes to a tenant. A field that is left out stays as it is, and null clears one."""

    name: Name = unchanged()
    disabled: bool = unchanged()


class Tenant(BaseModel):
    id: str
    project_id: str
    name: str
    external_id: str | None
    plan: str | None
    limits: StoredLimits
    quotas: list[dict[str, Any]] | None
    billing_anchor: datetime | None
    caps: dict[str, int] | None
    workflows: dict[str, list[dict[str, Any]]] | None
    disabled: bool
    metadata: StoredMetadata
    boost: Boost | None = Field(description="Null once it has ended.")
    created_at: datetime

    def at(self, now: datetime) -> "Tenant":
        """Returns the tenant without its boost, if that has ended by `now`."""
        has_ended = self.boost is not None and self.boost.until <= now
        return self.model_copy(update={"boost": None}) if has_ended else self


class Client(BaseModel):
    client_id: str
    created_at: datetime

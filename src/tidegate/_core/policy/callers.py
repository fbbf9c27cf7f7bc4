"""Defines who a request is from."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import Any
from uuid import NAMESPACE_URL, UUID

import msgspec
from msgspec.structs import force_setattr

from tidegate._core.api_keys import client_name
from tidegate._core.errors import invalid
from tidegate._core.periods import anchor_ms, moment
from tidegate._core.quotas import Billing
from tidegate._core.subjects import is_uuid


class Caller(msgspec.Struct, frozen=True, kw_only=True):
    """Who a request is from: a key, its tenant and the tenant's plan. Return one from `identify`.

    It needs a key, a tenant or an external id. A limit whose subject is None is not counted.
    """

    key: str | None = None
    """What key limits are counted for, such as the id of an API key or of a user."""
    tenant: str | None = None
    """What tenant limits and quotas are counted for: the customer that owns the key."""
    plan: str | None = None
    """The name of one of the policy's plans. With none, the policy's default applies."""
    client: str | None = None
    """The client that a partner key acts for.

    Key limits then count the pair of tenant and client, whichever of the tenant's keys is used.
    """
    external_id: str | None = None
    """Your own id for the tenant.

    With a server it stands for that tenant, whose plan and overrides then apply. With none, it is
    counted as the tenant.
    """
    permissions: Collection[str] | None = None
    """What the caller may do, for routes that have `requires`.

    A caller from `identify` has only those that it is given. On one that Tidegate made from an API
    key, None means that the key is unrestricted.
    """
    metadata: Mapping[str, Any] = {}
    """Data of your own, for handlers to read."""
    billing_anchor: datetime | date | str | None = None
    """A time from which the quotas' periods repeat. A tenant that a server knows has its own."""

    def __hash__(self) -> int:
        return hash((self.key, self.tenant, self.plan, self.client, self.external_id))

    def __post_init__(self) -> None:
        for value in (self.key, self.tenant, self.plan, self.client, self.external_id):
            if value is not None and not isinstance(value, str):
                place = next(f for f in self.__struct_fields__ if getattr(self, f) is value)
                raise invalid(place, f"must be a string, not {type(value).__name__}; pass str(…)")
        if self.permissions is not None:
            force_setattr(self, "permissions", _names(self.permissions))
        if self.billing_anchor is not None:
            force_setattr(self, "billing_anchor", _anchor(self.billing_anchor))
        if self.metadata is None:
            force_setattr(self, "metadata", {})
        if self.tenant is None and self.external_id is None:
            if self.key is None:
                raise invalid("key", "a caller needs a key or a tenant; None is anonymous")
            if self.client is not None:
                raise invalid("tenant", "a caller with a client needs the tenant that acts for it")


def counted_tenant(caller: Caller) -> str | None:
    """Returns the tenant to count. An external id that no server has resolved is one itself."""
    return caller.external_id if caller.tenant is None else caller.tenant


@lru_cache(maxsize=32_768)
def _read_anchor(given: date | str) -> datetime | None:
    ms = anchor_ms(datetime.combine(given, time(), UTC) if type(given) is date else given)
    return None if ms is None else moment(ms)


def _anchor(given: object) -> datetime:
    if isinstance(given, date | str) and (anchor := _read_anchor(given)):
        return anchor
    rule = "must be a datetime with a time zone, a date, or an RFC 3339 time, from the year 1970 on"
    raise invalid("billing_anchor", rule)


@lru_cache(maxsize=32_768)
def billing_from(anchor: datetime | date | str) -> Billing:
    """Returns what the quotas depend on for a `Caller` with this anchor, if no server knows it."""
    return Billing(anchor_ms(anchor) or 0)


def _names(permissions: Any) -> tuple[str, ...]:
    # A string would pass for a collection, and `"read" in "unread"` is true.
    if isinstance(permissions, Iterable) and not isinstance(permissions, str | Mapping):
        names = tuple(permissions)
        if all(map(str.__instancecheck__, names)):
            return names
    raise invalid("permissions", 'must be a list of names, such as ["read"]')


def partner_subject(tenant: str, client: str) -> str:
    """Returns the key that a partner tenant and one of its clients are counted under.

    It is UUIDv5(tenant, client), which is a stored format. A tenant that is not a UUID is first
    made one, as UUIDv5 in the URL namespace.
    """
    namespace = UUID(tenant) if is_uuid(tenant) else _uuid5(NAMESPACE_URL, tenant)
    return str(_uuid5(namespace, client_name(client)))


def _uuid5(namespace: UUID, name: str) -> UUID:
    # uuid.uuid5 can't encode the lone surrogates that a decoded header may hold.
    data = namespace.bytes + name.encode(errors="surrogatepass")
    return UUID(bytes=hashlib.sha1(data, usedforsecurity=False).digest()[:16], version=5)

"""Who a request is from."""

import hashlib
from uuid import NAMESPACE_URL, UUID

import msgspec

from tidegate._core.api_keys import client_name
from tidegate._core.errors import invalid
from tidegate._core.subjects import is_uuid


class Caller(msgspec.Struct, frozen=True, kw_only=True):
    """A key, its tenant and the tenant's plan. Limits whose subject is None are not counted.

    With `client`, this is a partner key of the practice `tenant`. The key limits then count the
    (practice, client) pair, whichever of the practice's keys is used.
    """

    key: str | None = None
    tenant: str | None = None
    plan: str | None = None
    client: str | None = None

    def __post_init__(self) -> None:
        for value in (self.key, self.tenant, self.plan, self.client):
            if value is not None and not isinstance(value, str):
                place = next(f for f in self.__struct_fields__ if getattr(self, f) is value)
                raise invalid(place, f"must be a string, not {type(value).__name__}; pass str(…)")
        if self.tenant is None:
            if self.key is None:
                raise invalid("key", "a caller needs a key or a tenant; None is anonymous")
            if self.client is not None:
                raise invalid("tenant", "a caller with a client needs its practice as the tenant")


def partner_subject(practice: str, client: str) -> str:
    """UUIDv5(practice, client): the key that a pair is counted under. A stored format.

    A practice that is not a UUID is first made one, as UUIDv5 in the URL namespace.
    """
    namespace = UUID(practice) if is_uuid(practice) else _uuid5(NAMESPACE_URL, practice)
    return str(_uuid5(namespace, client_name(client)))


def _uuid5(namespace: UUID, name: str) -> UUID:
    # uuid.uuid5 can't encode the lone surrogates that a decoded header may hold.
    data = namespace.bytes + name.encode(errors="surrogatepass")
    return UUID(bytes=hashlib.sha1(data, usedforsecurity=False).digest()[:16], version=5)

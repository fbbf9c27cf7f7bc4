"""Defines API keys as a verifier sees them, and the one function that judges them."""

from datetime import datetime
from hashlib import sha256, sha512
from typing import Any, Literal

import msgspec

from tidegate._core.bounds import Range
from tidegate._core.credentials import key_digest
from tidegate._core.limits import Limit
from tidegate._core.quotas import DEFAULT_BILLING, Billing
from tidegate._core.subjects import is_uuid

Env = Literal["live", "test"]

API_KEY_PREFIXES = {"live": "tg_live_", "test": "tg_test_"}
BOOST_FACTOR = Range(2, 1_000)
MAX_KEY_LENGTH = 4_096
MAX_METADATA_BYTES = 2_048
OWN_DIGEST_BYTES = 32
"""An imported key's digest is longer, since it ends with its env."""

Digests = tuple[bytes, ...]
"""Each digest that a presented key may be known by."""

_ENV_MARKS = {"live": b"l", "test": b"t"}


class TenantRecord(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    external_id: str | None = None
    plan: str | None = None
    disabled: bool = False
    overrides: dict[str, Any] | None = None
    """Its own `limits`, `quotas`, `caps` and `workflows`, as `tenant_overrides` reads them."""
    clients: frozenset[str] = frozenset()
    metadata: str = ""
    """JSON text, so that each request that reads it gets a copy of its own."""
    boost: int = 1
    boost_ends_ms: int = 0
    billing_anchor: datetime | None = None
    billing: dict[str, Billing] | None = None
    """Its billing in each env. It is set once it has an anchor or credits, or has been reset."""

    def billing_in(self, env: str) -> Billing:
        return self.billing[env] if self.billing else DEFAULT_BILLING


class KeyRecord(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An API key, as the feed sends it. It has no env, because that is part of its digest."""

    id: str
    tenant_id: str
    digest: bytes
    partner: bool = False
    revoked: bool = False
    expires_ms: int | None = None
    limits: tuple[Limit, ...] | None = None
    previous_digest: bytes | None = None
    previous_expires_ms: int = 0
    permissions: tuple[str, ...] | None = None
    """None for an unrestricted key."""
    metadata: str = ""


def api_key_digest(key: str, env: str) -> bytes | None:
    """Returns the digest of a key that Tidegate issued for this env, or None for other text."""
    return key_digest(key.strip(), API_KEY_PREFIXES[env])


def imported_digest(key_hash: bytes, env: str) -> bytes:
    """Returns the digest of a key that was imported by its SHA-256 or SHA-512."""
    return key_hash + _ENV_MARKS[env]


def is_imported(digest: bytes | None) -> bool:
    return digest is not None and len(digest) > OWN_DIGEST_BYTES


def api_key_digests(key: str, env: str) -> Digests:
    """Returns each digest that a presented key may be known by.

    Any text may be an imported key. If it is also one of Tidegate's, that digest is first.
    """
    key = key.strip()
    if not 0 < len(key) <= MAX_KEY_LENGTH:
        return ()
    data, mark = key.encode(errors="surrogatepass"), _ENV_MARKS[env]
    if own := key_digest(key, API_KEY_PREFIXES[env]):
        return own, own + mark, sha512(data).digest() + mark
    return sha256(data).digest() + mark, sha512(data).digest() + mark


def metadata_of(tenant: TenantRecord, key: KeyRecord | None = None) -> dict[str, Any]:
    """Returns a new dict with the tenant's metadata, and the key's over it."""
    merged: dict[str, Any] = msgspec.json.decode(tenant.metadata) if tenant.metadata else {}
    return merged | msgspec.json.decode(key.metadata) if key and key.metadata else merged


def client_name(client: str) -> str:
    """Returns a client's one spelling: a UUID in lower case, and any other text as it is."""
    return client.lower() if is_uuid(client) else client


def refusal(
    key: KeyRecord, tenant: TenantRecord, digest: bytes, client: str | None, now_ms: int
) -> str | None:
    """Returns the error code for the key's secret with this digest, or None if it may be used."""
    if key.revoked:
        return "API_KEY_REVOKED"
    if key.expires_ms is not None and now_ms >= key.expires_ms:
        return "API_KEY_EXPIRED"
    if digest != key.digest and now_ms >= key.previous_expires_ms:
        return "API_KEY_EXPIRED"
    if tenant.disabled:
        return "TENANT_DISABLED"
    if key.partner:
        if not client:
            return "CLIENT_REQUIRED"
        if client_name(client) not in tenant.clients:
            return "CLIENT_NOT_ALLOWED"
    return None

"""API keys as a verifier sees them, and the one function that judges them."""

from typing import Any, Literal

import msgspec

from tidegate._core.credentials import key_digest
from tidegate._core.limits import Limit
from tidegate._core.subjects import is_uuid

Env = Literal["live", "test"]

API_KEY_PREFIXES = {"live": "tg_live_", "test": "tg_test_"}


class TenantRecord(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    external_id: str | None = None
    plan: str | None = None
    disabled: bool = False
    overrides: dict[str, Any] | None = None
    """Its own `limits`, `caps` and `workflows`, as `tenant_overrides` reads them."""
    clients: frozenset[str] = frozenset()


class KeyRecord(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """It needs no env: that is in the key's prefix, and so in its digest."""

    id: str
    tenant_id: str
    digest: bytes
    partner: bool = False
    revoked: bool = False
    expires_ms: int | None = None
    limits: tuple[Limit, ...] | None = None
    previous_digest: bytes | None = None
    previous_expires_ms: int = 0


def api_key_digest(key: str, env: str) -> bytes | None:
    """None for what can't be a key of this env."""
    return key_digest(key.strip(), API_KEY_PREFIXES[env])


def client_name(client: str) -> str:
    """A client's one spelling: any text as it is, but a UUID in lower case."""
    return client.lower() if is_uuid(client) else client


def refusal(
    key: KeyRecord, tenant: TenantRecord, digest: bytes, client: str | None, now_ms: int
) -> str | None:
    """The error code for the key's secret with this digest, or None if it may be used."""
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

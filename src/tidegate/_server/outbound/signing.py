"""Makes secrets and signatures, as Standard Webhooks defines them."""

import base64
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol

from standardwebhooks import Webhook

from tidegate._server.db.schema import milliseconds

OLD_SECRET_SECONDS = 86_400


class SecretHolder(Protocol):
    @property
    def secret(self) -> str: ...

    @property
    def previous_secret(self) -> str | None: ...

    @property
    def previous_expires_at(self) -> datetime | None: ...


def new_signing_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


def rotated_secret(present: str, now: datetime) -> dict[str, Any]:
    """Returns the new values for a row whose secret is rotated."""
    return {
        "secret": new_signing_secret(),
        "previous_secret": present,
        "previous_expires_at": now + timedelta(seconds=OLD_SECRET_SECONDS),
    }


def active_secrets(holder: SecretHolder, now_ms: int) -> list[str]:
    previous, until = holder.previous_secret, holder.previous_expires_at
    if previous and until and now_ms < milliseconds(until):
        return [holder.secret, previous]
    return [holder.secret]


def signature_headers(
    message_id: str, body: bytes, signing_secrets: Iterable[str], now_ms: int
) -> dict[str, str]:
    seconds = now_ms // 1000
    at = datetime.fromtimestamp(seconds, UTC)
    signatures = (Webhook(secret).sign(message_id, at, body) for secret in signing_secrets)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(seconds),
        "webhook-signature": " ".join(signatures),
    }

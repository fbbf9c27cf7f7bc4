"""Signed-in browsers. A session is a random token, stored as its hash, so every node knows it."""

import hashlib
import hmac
import secrets
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import select

from tidegate._counters.clock import Clock
from tidegate._server.console.bounds import SESSION_SECONDS
from tidegate._server.console.tables import console_sessions
from tidegate._server.db.database import Database
from tidegate._server.db.schema import moment
from tidegate._server.features.workspaces.tables import ROLE, secret_keys


class Session(NamedTuple):
    """It acts as the secret key that opened it, so its changes are audited under that key."""

    workspace_id: str
    key_id: str
    key_label: str
    role: str
    token: str

    @property
    def csrf_token(self) -> str:
        return hmac.new(self.token.encode(), b"csrf", "sha256").hexdigest()


class Sessions:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock

    async def open(self, secret_key_id: str) -> str:
        token, now = secrets.token_urlsafe(32), moment(self._clock())
        expires_at = now + timedelta(seconds=SESSION_SECONDS)
        async with self._database.write() as connection:
            await connection.execute(
                console_sessions.delete().where(console_sessions.c.expires_at <= now)
            )
            await connection.execute(
                console_sessions.insert().values(
                    digest=_digest(token), secret_key_id=secret_key_id, expires_at=expires_at
                )
            )
        return token

    async def find(self, token: str) -> Session | None:
        """Never cached, so a sign-out or a revocation holds on every node at once."""
        if not token:
            return None
        query = (
            select(*secret_keys.c["workspace_id", "id", "name", "hint"], ROLE.label("role"))
            .join(console_sessions)
            .where(
                console_sessions.c.digest == _digest(token),
                console_sessions.c.expires_at > moment(self._clock()),
                secret_keys.c.revoked_at.is_(None),
            )
        )
        async with self._database.read() as connection:
            row = (await connection.execute(query)).first()
        if row is None:
            return None
        return Session(row.workspace_id, row.id, row.name or row.hint, row.role, token)

    async def close(self, token: str) -> None:
        async with self._database.write() as connection:
            await connection.execute(console_sessions.delete().filter_by(digest=_digest(token)))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()

"""Caches secret keys, so that authenticating a request rarely needs the database."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tidegate._core.errors import TidegateError
from tidegate._server.web.shared_calls import SharedCalls

Role = Literal["admin", "runtime"]

GRACE_SECONDS = 300
MAX_CACHED_KEYS = 10_000
_TIMEOUT_SECONDS = 5.0
_TIMEOUT_WITH_FALLBACK_SECONDS = 0.5


class Principal(NamedTuple):
    """Identifies the workspace, key and role that a secret key stands for."""

    workspace_id: str
    key_id: str
    role: Role


@dataclass(slots=True)
class _Entry:
    principal: Principal
    verified_at: float
    tolerated_until: float = 0.0


class SecretKeyCache:
    """Caches valid secret keys. It holds no wrong ones, so a flood of them evicts nothing.

    A `tolerant` caller accepts a key past its reuse time while the database is unreachable, until
    GRACE_SECONDS after it was last verified.
    """

    def __init__(
        self,
        find: Callable[[bytes], Awaitable[Principal | None]],
        reuse_seconds: float,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self._find = find
        self._reuse_seconds = reuse_seconds
        self._monotonic = monotonic
        self._entries: dict[bytes, _Entry] = {}
        self._look_ups = SharedCalls[Principal | None]()

    def warm(self, digest: bytes, tolerant: bool) -> Principal | None:
        entry = self._entries.get(digest)
        if entry is None:
            return None
        now = self._monotonic()
        fresh = now - entry.verified_at < self._reuse_seconds
        return entry.principal if fresh or (tolerant and now < entry.tolerated_until) else None

    def is_recent(self, digest: bytes) -> bool:
        entry = self._entries.get(digest)
        return entry is not None and self._monotonic() - entry.verified_at < GRACE_SECONDS

    def is_being_looked_up(self, digest: bytes) -> bool:
        return self._look_ups.is_running(digest)

    def forget(self, digest: bytes) -> None:
        self._entries.pop(digest, None)

    async def look_up(self, digest: bytes, tolerant: bool) -> Principal | None:
        has_fallback = tolerant and self.is_recent(digest)
        timeout = _TIMEOUT_WITH_FALLBACK_SECONDS if has_fallback else _TIMEOUT_SECONDS
        try:
            return await self._look_ups.join(digest, lambda: self._refresh(digest), timeout)
        except TidegateError:
            if not (tolerant and self.is_recent(digest)):
                raise
        entry = self._entries[digest]
        entry.tolerated_until = min(
            self._monotonic() + self._reuse_seconds, entry.verified_at + GRACE_SECONDS
        )
        return entry.principal

    async def _refresh(self, digest: bytes) -> Principal | None:
        asked_at = self._monotonic()
        principal = await self._find(digest)
        self._entries.pop(digest, None)
        if principal is not None:
            if len(self._entries) >= MAX_CACHED_KEYS:
                del self._entries[next(iter(self._entries))]
            self._entries[digest] = _Entry(principal, asked_at)
        return principal

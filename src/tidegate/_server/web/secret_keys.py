"""Caches secret keys, so that authenticating a request rarely needs the database."""

import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tidegate._core.errors import TidegateError
from tidegate._server.time_sharing import in_steps
from tidegate._server.web.shared_calls import SharedCalls

Role = Literal["admin", "runtime", "support", "portal"]
TRAFFIC_ROLES: tuple[Role, ...] = ("admin", "runtime")

GRACE_SECONDS = 300
MAX_CACHED_KEYS = 10_000
_TIMEOUT_SECONDS = 5.0
# Well under the 0.5 s after which an SDK gives up. A database that takes longer counts as slow.
_TIMEOUT_WITH_FALLBACK_SECONDS = 0.2
_SHORTEST_REFRESH_SECONDS, _LONGEST_REFRESH_SECONDS = 0.5, 2.0
_KEYS_PER_QUERY = 200


class Principal(NamedTuple):
    """Identifies the workspace, key and role that a secret key stands for."""

    workspace_id: str
    key_id: str
    role: Role

    def require(self, roles: Collection[Role]) -> None:
        """Raises FORBIDDEN unless the key has one of these roles."""
        if self.role not in roles:
            message = f"This route needs a secret key of role {' or '.join(sorted(roles))}."
            raise TidegateError("FORBIDDEN", message)


@dataclass(slots=True)
class _Entry:
    principal: Principal
    verified_at: float


class SecretKeyCache:
    """Caches valid secret keys. It holds no wrong ones, so a flood of them evicts nothing.

    `refresh` verifies the cached keys again before their reuse time ends, so a request waits for
    the database only with a key that this process has not seen. A `tolerant` caller accepts a key
    past its reuse time while the database is slow or lost, until GRACE_SECONDS after it was last
    verified.
    """

    def __init__(
        self,
        find: Callable[[Sequence[bytes]], Awaitable[Mapping[bytes, Principal]]],
        reuse_seconds: float,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.refresh_seconds = min(
            max(reuse_seconds / 3, _SHORTEST_REFRESH_SECONDS), _LONGEST_REFRESH_SECONDS
        )
        """The pause between two calls of `refresh`."""
        self._find = find
        self._reuse_seconds = reuse_seconds
        self._monotonic = monotonic
        self._entries: dict[bytes, _Entry] = {}
        self._look_ups = SharedCalls[Principal | None]()
        # The database counts as slow from this time, until a query is answered promptly.
        self._slow_from = math.inf

    def warm(self, digest: bytes, tolerant: bool) -> Principal | None:
        """Returns the key's bearer if that needs no wait for the database."""
        entry = self._entries.get(digest)
        if entry is None:
            return None
        now = self._monotonic()
        age = now - entry.verified_at
        if age < self._reuse_seconds or (
            tolerant and now >= self._slow_from and age < GRACE_SECONDS
        ):
            return entry.principal
        return None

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
            return await self._look_ups.join(digest, lambda: self._look_up(digest), timeout)
        except TidegateError:
            if not (tolerant and self.is_recent(digest)):
                raise
        self._slow_from = -math.inf
        return self._entries[digest].principal

    async def refresh(self) -> None:
        """Verifies the cached keys again, and forgets those that were revoked."""
        verified_by = self._monotonic() - self.refresh_seconds / 2
        due = [digest for digest, each in self._entries.items() if each.verified_at <= verified_by]
        async for digests in in_steps(due, _KEYS_PER_QUERY):
            asked_at = self._monotonic()
            self._slow_from = min(self._slow_from, asked_at + _TIMEOUT_WITH_FALLBACK_SECONDS)
            found = await self._find(digests)
            self._note_answer(asked_at)
            for digest in digests:
                if digest not in found:
                    self.forget(digest)
                elif digest in self._entries:
                    self._entries[digest] = _Entry(found[digest], asked_at)

    async def _look_up(self, digest: bytes) -> Principal | None:
        asked_at = self._monotonic()
        principal = (await self._find([digest])).get(digest)
        self._note_answer(asked_at)
        self.forget(digest)
        if principal is not None:
            if len(self._entries) >= MAX_CACHED_KEYS:
                self._evict()
            self._entries[digest] = _Entry(principal, asked_at)
        return principal

    def _note_answer(self, asked_at: float) -> None:
        if self._monotonic() - asked_at < _TIMEOUT_WITH_FALLBACK_SECONDS:
            self._slow_from = math.inf

    def _evict(self) -> None:
        """Forgets the oldest key of the workspace that has the most, to spare the others."""
        owners = {digest: each.principal.workspace_id for digest, each in self._entries.items()}
        ((largest, _),) = Counter(owners.values()).most_common(1)
        self.forget(next(digest for digest, owner in owners.items() if owner == largest))

"""Looks over the whole counter store: its room, a tenant's counters and a deleted project's."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from tidegate._core.audit_chain import AuditEntry
from tidegate._core.errors import TidegateError
from tidegate._core.subjects import project_namespace
from tidegate._counters.memory import SharedMemoryStore
from tidegate._counters.redis import upkeep
from tidegate._counters.redis.cluster import ClusterStore
from tidegate._counters.redis.server import STORE_ERRORS, describe
from tidegate._counters.redis.store import RedisStore
from tidegate._counters.store import Store, run_soon, tenant_peek
from tidegate._server.db.database import after_commit
from tidegate._server.features.changes.service import Change
from tidegate._server.time_sharing import take_turn
from tidegate._server.web.shared_calls import SharedCalls

_SHUTDOWN_TIMEOUT_SECONDS = 5.0
_NOT_LISTED = (
    "The tenant's counters can't be listed. Redis must be reachable, and allow the command SCAN. "
    "The server's log has the cause."
)

logger = logging.getLogger("tidegate")


class CounterRoom:
    def __init__(self, store: Store) -> None:
        assert isinstance(store, SharedMemoryStore | RedisStore | ClusterStore)
        self._store = store
        self._deletions = SharedCalls[None]()
        self._one_at_a_time = asyncio.Lock()
        self._is_closed = False

    async def fullness(self) -> float | None:
        """Returns how full the fullest share or shard is, from 0 to 1. None if that is unknown."""
        if isinstance(store := self._store, SharedMemoryStore):
            return store.fullness()
        with suppress(*STORE_ERRORS):
            asking = (asyncio.to_thread(upkeep.fullness, each) for each in store.primaries())
            return max(filter(None, await asyncio.gather(*asking)), default=None)
        return None

    async def counters_of(self, namespace: str, tenant_id: str) -> set[tuple[str | None, str]]:
        """Returns the key, if any, and the `CompiledLimit.counter` of all that a tenant has.

        It reads the name of every counter in the store, and raises LIMITER_UNAVAILABLE if it can't.
        """
        found: set[tuple[str | None, str]] = set()
        if isinstance(store := self._store, SharedMemoryStore):
            for names in store.names_of(namespace, tenant_id):
                found.update((key, counter) for _, _, key, counter in names)
                await take_turn()
            return found
        # A store learns of a cluster's shard only when it is sent there.
        if not (await run_soon(store, tenant_peek(namespace, tenant_id))).metered:
            raise TidegateError("LIMITER_UNAVAILABLE", _NOT_LISTED)
        try:
            for server in store.primaries():
                found |= await asyncio.to_thread(upkeep.counters_of, server, namespace, tenant_id)
        except STORE_ERRORS as error:
            logger.warning("A tenant's counters could not be listed. %s", describe(error))
            raise TidegateError("LIMITER_UNAVAILABLE", _NOT_LISTED) from None
        return found

    async def free_project(self, change: Change, entry: AuditEntry) -> None:
        """Deletes a project's counters in the background. It is a hook on `project.deleted`."""
        prefix = project_namespace(change.workspace_id, entry.target_id, "")

        def start() -> None:
            self._deletions.start(prefix, partial(self._forget, prefix))

        after_commit(change.connection, start)

    async def aclose(self) -> None:
        await self._deletions.drain(_SHUTDOWN_TIMEOUT_SECONDS)
        self._is_closed = True

    async def _forget(self, prefix: str) -> None:
        async with self._one_at_a_time:
            if isinstance(store := self._store, SharedMemoryStore):
                for _ in store.forget(prefix):
                    await take_turn()
            else:
                await asyncio.to_thread(self._forget_in_redis, store, prefix)

    def _forget_in_redis(self, store: RedisStore | ClusterStore, prefix: str) -> None:
        try:
            for server in store.primaries():
                for _ in upkeep.forget(server, prefix):
                    if self._is_closed:
                        return
        except STORE_ERRORS as error:
            logger.warning(
                "A deleted project's counters stay until they expire. Deleting them needs the "
                "commands SCAN and DEL. %s",
                describe(error),
            )

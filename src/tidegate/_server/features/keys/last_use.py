"""Keeps keys' `last_used_at`, with at most one write a minute for each key on each node."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from sqlalchemy import or_, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._core.usage import MINUTE_MS, UsageEvent
from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.engines import is_among
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.time_sharing import in_steps, one_by_one

LAST_USE_SECONDS = 1.0
MAX_NOTED_KEYS = 250_000
_KEYS_PER_WRITE = 500
_SHUTDOWN_TIMEOUT_SECONDS = 2.0

_Minutes = dict[tuple[str, str], int]
"""The latest minute of use, by project and key."""


class _Usage(Protocol):
    @property
    def project_id(self) -> str: ...

    @property
    def events(self) -> Sequence[UsageEvent]: ...


class LastUse:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._unstored: _Minutes = {}
        self._stored: _Minutes = {}
        self._stored_in_minute = 0

    def note(self, project_id: str, key_id: str, at_ms: int) -> None:
        """Notes a use, with no I/O. When too many are waiting, it leaves this one to the next."""
        name, minute = (project_id, key_id), min(at_ms, self._clock()) // MINUTE_MS
        latest = self._unstored.get(name) or self._stored.get(name, 0)
        if minute > latest and len(self._unstored) < MAX_NOTED_KEYS:
            self._unstored[name] = minute

    async def note_usage(self, _: AsyncConnection, batch: _Usage) -> None:
        """Notes the keys in a batch. It is a hook on ingest, which all calls with a key reach."""
        for event in batch.events:
            if event.key_id and event.count > 0:
                self.note(batch.project_id, event.key_id, milliseconds(event.at))

    async def flush(self) -> None:
        this_minute = self._clock() // MINUTE_MS
        if self._stored_in_minute != this_minute or len(self._stored) >= MAX_NOTED_KEYS:
            self._stored, self._stored_in_minute = {}, this_minute
        groups = defaultdict[tuple[str, int], list[str]](list)
        async for name in one_by_one(list(self._unstored), _KEYS_PER_WRITE):
            groups[name[0], self._unstored[name]].append(name[1])
        for (project_id, minute), key_ids in groups.items():
            async for some in in_steps(key_ids, _KEYS_PER_WRITE):
                async with self._database.write() as connection:
                    await _store(connection, project_id, some, minute)
                for name in ((project_id, key_id) for key_id in some):
                    self._stored[name] = minute
                    if self._unstored[name] == minute:
                        del self._unstored[name]

    async def aclose(self) -> None:
        with suppress(TidegateError, TimeoutError):  # The next use of each key makes up for it.
            await asyncio.wait_for(self.flush(), _SHUTDOWN_TIMEOUT_SECONDS)


async def _store(
    connection: AsyncConnection, project_id: str, key_ids: list[str], minute: int
) -> None:
    at, last = moment(minute * MINUTE_MS), api_keys.c.last_used_at
    # Skipping a row that a change holds keeps this out of the order in which locks are taken.
    # The project is compared here, or SQLite might scan its keys and skip the index of ids.
    older = select(*api_keys.c["id", "project_id"]).where(
        is_among(connection, api_keys.c.id, key_ids), or_(last.is_(None), last < at)
    )
    found = await connection.execute(older.with_for_update(skip_locked=True))
    if ids := [row.id for row in found if row.project_id == project_id]:
        locked = is_among(connection, api_keys.c.id, ids)
        await connection.execute(api_keys.update().where(locked).values(last_used_at=at))

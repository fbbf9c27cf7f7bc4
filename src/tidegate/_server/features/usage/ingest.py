"""Stores usage, with no audit entry and no workspace lock."""

import heapq
from collections.abc import Awaitable, Callable, Iterator, Sequence
from operator import add, attrgetter
from typing import Any, NamedTuple

from sqlalchemy import Table
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.errors import invalid_fields
from tidegate._core.usage import MINUTE_MS, UsageEvent
from tidegate._counters.clock import Clock
from tidegate._server.db.bulk import add_to_rows
from tidegate._server.db.database import Database
from tidegate._server.db.engines import upsert
from tidegate._server.db.removal import delete_in_steps, delete_orphans
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.usage.tables import (
    EVERYONE,
    usage_batches,
    usage_rollups,
    usage_totals,
)
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.features.workspaces.tables import projects
from tidegate._server.time_sharing import in_steps, one_by_one

MINUTE_RETENTION_DAYS = 14
HOUR_RETENTION_DAYS = 400
BATCH_RETENTION_DAYS = 7
MAX_AHEAD_SECONDS = 86_400
PRUNE_SECONDS = 600
_ROWS_PER_STEP = 5_000
_ROWS_PER_WRITE = 512
_EVENTS_PER_STEP = 128
_SORTED_AT_ONCE = 1_000
_MINUTES_PER_DAY = 1_440


_Sums = dict[tuple[Any, ...], tuple[int, ...]]
"""The figures to add to a table's rows, by the columns that follow the project and env."""


class Batch(NamedTuple):
    workspace_id: str
    project_id: str
    env: str
    id: str
    events: Sequence[UsageEvent]


class Ingest:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self.hooks: list[Callable[[AsyncConnection, Batch], Awaitable[None]]] = []
        """These run in a new batch's transaction, on a few events at a time, oldest first."""
        self.batch_hooks: list[Callable[[AsyncConnection, Batch], Awaitable[None]]] = []
        """These run before `hooks`, once, on the whole batch."""

    def refuse_future(self, events: Sequence[UsageEvent]) -> None:
        """Refuses a client's times that are far ahead, since retention would never reach them."""
        latest = moment(self._clock() + MAX_AHEAD_SECONDS * 1000)
        rule = f"must be at most {MAX_AHEAD_SECONDS // 3_600} hours ahead of the server's clock"
        if ahead := {f"events.{n}.at": [rule] for n, each in enumerate(events) if each.at > latest}:
            raise invalid_fields(ahead)

    async def store(self, batch: Batch) -> bool:
        """Commits the batch. Returns False if its id was already counted."""
        rollups, totals = await _rollups(batch), await _totals(batch)
        async with self._database.write() as connection:
            await find_project(connection, batch.workspace_id, batch.project_id)
            claim = upsert(connection, usage_batches).values(
                project_id=batch.project_id, batch_id=batch.id, minute=self._clock() // MINUTE_MS
            )
            if not (await connection.execute(claim.on_conflict_do_nothing())).rowcount:
                return False
            await _add(connection, batch, usage_rollups, rollups)
            await _add(connection, batch, usage_totals, totals)
            for batch_hook in self.batch_hooks:
                await batch_hook(connection, batch)
            in_order = sorted(batch.events, key=attrgetter("at"))
            async for events in in_steps(in_order, _EVENTS_PER_STEP):
                for hook in self.hooks:
                    await hook(connection, batch._replace(events=events))
        return True

    async def prune(self) -> None:
        """Removes what is too old, and what deleted projects left, which nothing can read."""
        database, now = self._database, self._clock() // MINUTE_MS
        for span, days in ((1, MINUTE_RETENTION_DAYS), (60, HOUR_RETENTION_DAYS)):
            for table in (usage_rollups, usage_totals):
                too_old = table.c.minute <= now - days * _MINUTES_PER_DAY - span
                await delete_in_steps(
                    database, table, too_old & (table.c.span == span), _ROWS_PER_STEP
                )
        forgotten = usage_batches.c.minute < now - BATCH_RETENTION_DAYS * _MINUTES_PER_DAY
        await delete_in_steps(database, usage_batches, forgotten, _ROWS_PER_STEP)
        for table in (usage_rollups, usage_totals, usage_batches):
            await delete_orphans(database, table.c.project_id, projects, _ROWS_PER_STEP)


async def _add(connection: AsyncConnection, batch: Batch, table: Table, sums: _Sums) -> None:
    """Adds the figures to those that are stored, in steps."""
    # Sorted, so that concurrent batches lock rows in one order and can't deadlock.
    runs = [sorted(names) async for names in in_steps(sums, _SORTED_AT_ONCE)]
    async for names in in_steps(heapq.merge(*runs), _ROWS_PER_WRITE):
        rows = [(batch.project_id, batch.env, *name, *sums[name]) for name in names]
        await add_to_rows(connection, table, rows, MAX_TOTAL)


def _places(event: UsageEvent) -> Iterator[tuple[Any, ...]]:
    """Yields the span, tenant, minute, key and route of each row that counts the event."""
    minute = milliseconds(event.at) // MINUTE_MS
    for span, start in ((1, minute), (60, minute - minute % 60)):
        yield span, event.tenant_id or "", start, event.key_id or "", event.route
        yield span, EVERYONE, start, "", ""


async def _rollups(batch: Batch) -> _Sums:
    sums: _Sums = {}
    async for event in one_by_one(batch.events, _EVENTS_PER_STEP):
        if event.allowed:
            figures, limit = (event.count, 0, event.units, 0), ""
        else:
            figures, limit = (0, event.count, 0, event.units), event.denied_by or ""
        for place in _places(event):
            so_far = sums.get(name := (*place, limit))
            sums[name] = figures if so_far is None else tuple(map(add, so_far, figures))
    return sums


def _named_figures(events: Sequence[UsageEvent]) -> Iterator[tuple[UsageEvent, str, str, int]]:
    """Yields each amount and shadow denial, as its event, its kind, its name and its figure."""
    for event in events:
        for name in {*(event.shadow_denied_by or ())}:
            yield event, "shadow_denied_by", name, event.count
        if event.allowed and event.amounts:
            for unit, amount in event.amounts.items():
                yield event, "amounts", unit, amount


async def _totals(batch: Batch) -> _Sums:
    sums: _Sums = {}
    async for event, kind, name, figure in one_by_one(_named_figures(batch.events)):
        for place in _places(event) if figure else ():
            (so_far,) = sums.get(row := (*place, kind, name), (0,))
            sums[row] = (min(so_far + figure, MAX_TOTAL),)
    return sums

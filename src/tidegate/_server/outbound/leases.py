"""Leases rows, so that one node at a time works on each.

`due_ms` is when a row next needs a worker, and is null if it needs none. A claim moves it to the
lease's end, so a dead node's row simply falls due again. Nothing here waits for a lock while it
holds one, so leases take no part in a deadlock.
"""

import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Column, Table, Text, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database


class Lease(NamedTuple):
    row_id: str
    token: str
    """Record a result only while the row's `lease` still holds this."""


def lease_columns() -> list[Column[Any]]:
    return [Column("due_ms", BigInteger, index=True), Column("lease", Text)]


class Leases:
    """Claims, renews and releases the leases of a table that has an `id` and `lease_columns`."""

    def __init__(self, database: Database, table: Table, clock: Clock, seconds: float) -> None:
        self.database = database
        self.seconds = seconds
        self._table = table
        self._clock = clock

    async def seconds_until_due(self) -> float | None:
        due = self._table.c.due_ms
        async with self.database.read() as connection:
            first = await connection.scalar(select(due).where(due >= 0).order_by(due).limit(1))
        return None if first is None else (first - self._clock()) / 1000

    async def claim(self, connection: AsyncConnection, limit: int) -> list[Lease]:
        """Leases the rows that have been due longest.

        They stay locked until the transaction ends.
        """
        c, token = self._table.c, uuid.uuid4().hex
        due = select(c.id).where(c.due_ms <= self._clock()).order_by(c.due_ms).limit(limit)
        ids = (await connection.scalars(due.with_for_update(skip_locked=True))).all()
        if ids:
            taking = self._table.update().where(c.id.in_(ids))
            await connection.execute(taking.values(lease=token, due_ms=self._end()))
        return [Lease(row_id, token) for row_id in ids]

    async def renew(self, leases: Collection[Lease]) -> None:
        await self._update(leases, due_ms=self._end())

    async def release(self, leases: Collection[Lease]) -> None:
        """Makes the rows due at once, for any node."""
        await self._update(leases, due_ms=self._clock(), lease=None)

    def _end(self) -> int:
        return self._clock() + round(self.seconds * 1000)

    async def _update(self, leases: Collection[Lease], **values: Any) -> None:
        c, left = self._table.c, list(leases)
        while left:
            async with self.database.write() as connection:
                # Waiting for the first row, before any is held, makes sure of progress.
                first = select(c.id).where(c.id == left[0].row_id)
                await connection.execute(first.with_for_update())
                rows = select(c.id, c.lease).where(c.id.in_([each.row_id for each in left]))
                unlocked = await connection.execute(rows.with_for_update(skip_locked=True))
                free = {Lease(*row) for row in unlocked}
                held = {Lease(*row) for row in await connection.execute(rows)}.intersection(left)
                if ours := [each.row_id for each in held if each in free]:
                    await connection.execute(self._table.update().where(c.id.in_(ours)), values)
            left = [each for each in held if each not in free]

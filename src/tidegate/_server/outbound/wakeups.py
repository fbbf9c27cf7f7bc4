"""Tells workers that there is work. A lost wake-up costs time, never work: workers also poll."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sqlalchemy import func, select, text
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._server.db.database import Database, after_commit
from tidegate._server.db.engines import connect_to_postgres
from tidegate._server.web.background import BACKGROUND_TASK

PASS_ON_SECONDS = 0.05
_CHANNEL = "tidegate_work"
_RECONNECT_SECONDS = 1
# Release 0.1 quotes the channel's name, and sends nothing more on that connection.
_OLD_LISTENER = text(
    "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND query LIKE :listening"
).bindparams(listening=f'LISTEN "{_CHANNEL}"%')


async def has_old_workers(connection: AsyncConnection) -> bool:
    """Says whether a node of release 0.1 takes work from this PostgreSQL database."""
    is_postgres = connection.dialect.name == "postgresql"
    return is_postgres and await connection.scalar(_OLD_LISTENER) is not None


class Wakeups:
    """Wakes workers, on this node and on others. A topic names one kind of work."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._is_postgres = database.writer.dialect.name == "postgresql"
        self._node = uuid.uuid4().hex
        self._signals: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    def signal(self, topic: str) -> asyncio.Event:
        return self._signals[topic]

    def wake_after_commit(self, connection: AsyncConnection, topic: str) -> None:
        """Wakes this node's worker, which wakes the other nodes if it can't take the work."""
        after_commit(connection, self._signals[topic].set)

    async def wake_other_nodes(self, topic: str) -> None:
        # Not in the transaction that makes the work: commits that notify can't overlap.
        if self._is_postgres:
            async with self._database.write() as connection:
                await connection.execute(select(func.pg_notify(_CHANNEL, f"{self._node} {topic}")))

    async def pass_on(self, topic: str) -> None:
        """Wakes other nodes if this one was woken, for a node that runs no worker of its own."""
        if self._signals[topic].is_set():
            self._signals[topic].clear()
            await self.wake_other_nodes(topic)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._listen(), name=BACKGROUND_TASK)
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _listen(self) -> None:
        while self._is_postgres:
            with suppress(Exception):  # The workers' own queries report an outage.
                await self._listen_until_lost()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _listen_until_lost(self) -> None:
        """Listens for other nodes. Behind a transaction pooler it hears none, and workers poll."""
        connection = await connect_to_postgres(self._database.url)
        try:
            await connection.execute(f"LISTEN {_CHANNEL}")
            await connection.commit()
            connection.timeout = None
            async for notification in connection.notifies():
                self._on_notification(notification.payload)
        finally:
            await connection.close()

    def _on_notification(self, message: str) -> None:
        node, _, topic = message.partition(" ")
        if node != self._node and topic in self._signals:
            self._signals[topic].set()

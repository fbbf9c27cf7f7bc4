"""Opens transactions. A database that is lost or full always raises DATABASE_UNAVAILABLE."""

import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Self

from sqlalchemy import event, text
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.util import await_

from tidegate._core.errors import TidegateError
from tidegate._counters.clock import Pace
from tidegate._counters.failover import WARNING_INTERVAL_SECONDS
from tidegate._server.db.engines import create_engine, is_outage
from tidegate._server.db.urls import sqlite_path
from tidegate._server.time_sharing import take_turn

_CALLBACKS = "after_commit"
_READERS, _TRAFFIC_READERS = 6, 4

logger = logging.getLogger("tidegate")


class _SqliteFile:
    """Notices that the SQLite file was deleted, moved or replaced.

    In WAL mode SQLite doesn't notice, and goes on committing to a file that no restart will find.
    With no path, as for PostgreSQL, every check passes.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._inode: int | None = None

    def check(self) -> None:
        """Raises OSError unless the path still leads to the file that was first seen there."""
        if self._path is None or (self._inode is None and not self._path.exists()):
            return
        inode = self._path.stat().st_ino
        if self._inode is None:
            self._inode = inode
        elif inode != self._inode:
            raise OSError(f"{self._path} was replaced while in use; put it back, or restart")

    def forget(self) -> None:
        self._inode = None


def _take_turn(*_: object) -> None:
    """Makes reports whose replies arrive together go on one at a time, between checks."""
    await_(take_turn())


def after_commit(connection: AsyncConnection, callback: Callable[[], None]) -> None:
    """Calls `callback` once this transaction has committed, and not at all if it fails."""
    connection.info[_CALLBACKS].append(callback)


class Database:
    """Holds three pools of connections: for writing, for reading, and for traffic's look-ups.

    Neither writers that are queued behind a lock nor slow reports can then starve a look-up.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.reader = create_engine(url, writes=False, connections=_READERS)
        event.listen(self.reader.sync_engine, "after_cursor_execute", _take_turn)
        self.traffic_reader = create_engine(url, writes=False, connections=_TRAFFIC_READERS)
        self.writer = create_engine(url, writes=True)
        self._file = _SqliteFile(sqlite_path(url))
        self._warnings = Pace(WARNING_INTERVAL_SECONDS)

    def read(self) -> AbstractAsyncContextManager[AsyncConnection]:
        return self._transaction(self.reader)

    def read_for_traffic(self) -> AbstractAsyncContextManager[AsyncConnection]:
        """Opens a read on a connection that no report can take. Its queries must be short."""
        return self._transaction(self.traffic_reader)

    def write(self) -> AbstractAsyncContextManager[AsyncConnection]:
        """Opens a write transaction, which commits when the block ends.

        An exception rolls it back. Never nest two.
        """
        return self._transaction(self.writer)

    async def ping(self) -> None:
        async with self.read_for_traffic() as connection:
            await connection.execute(text("SELECT version_num FROM alembic_version"))

    async def close(self) -> None:
        for engine in (self.reader, self.traffic_reader, self.writer):
            await engine.dispose()
        self._file.forget()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    @asynccontextmanager
    async def _transaction(self, engine: AsyncEngine) -> AsyncIterator[AsyncConnection]:
        callbacks: list[Callable[[], None]] = []
        try:
            self._file.check()  # Before a new connection could create an empty one.
            async with engine.begin() as connection:
                connection.info[_CALLBACKS] = callbacks
                yield connection
                self._file.check()
        except Exception as error:
            if not is_outage(error):
                raise
            if self._warnings.take_turn(time.monotonic()):
                cause = getattr(error, "orig", error)
                logger.warning("The database failed with %s: %s", type(cause).__name__, cause)
            raise TidegateError("DATABASE_UNAVAILABLE") from error
        for callback in callbacks:
            callback()

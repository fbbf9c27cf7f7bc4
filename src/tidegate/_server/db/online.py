"""Changes a PostgreSQL database's tables while the nodes of the release before still use them.

One transaction would hold every table that it had altered until its slowest index was built, and
checks would wait for it. So new columns and indexes are added first, each by itself.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from typing import TypeVar

from sqlalchemy import Connection, func, inspect, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._server.db.database import Database
from tidegate._server.db.engines import allowing_long_statements
from tidegate._server.db.migrations.additions import Addition, NewColumn, NewIndex

# Every later query of a table queues behind a statement that waits for its lock.
_LOCK_WAIT = "100ms"
_PAUSE_SECONDS = 0.4
_TRIES_BETWEEN_WARNINGS = 20
_LOCK_NOT_AVAILABLE, _DEADLOCK = "55P03", "40P01"
_ADDITIONS_LOCK = int.from_bytes(b"tg-alter")
_IS_VALID = text("SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass(:name)")

T = TypeVar("T")

logger = logging.getLogger("tidegate")


async def add_online(database: Database, additions: Sequence[Addition]) -> None:
    """Adds each one whose table exists. After an interruption, the next call carries on."""
    async with _one_process_at_a_time(database):
        async with database.read() as connection:
            tables = await connection.run_sync(lambda each: inspect(each).get_table_names())
        for addition in additions:
            if addition.table not in tables:
                continue
            if isinstance(addition, NewIndex):
                await _build_index(database, addition)
            else:
                await until_locked(partial(_add_column, database, addition), addition.table)


async def wait_briefly_for_locks(connection: AsyncConnection) -> None:
    """Makes this transaction fail rather than keep others waiting. See `until_locked`."""
    if connection.dialect.name == "postgresql":
        await connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_LOCK_WAIT}'")


async def until_locked(transaction: Callable[[], Awaitable[T]], table: str) -> T:
    """Repeats a transaction until it gets its locks, and lets others go on between tries."""
    tries = count(1)
    while True:
        try:
            return await transaction()
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) not in (_LOCK_NOT_AVAILABLE, _DEADLOCK):
                raise
        if next(tries) % _TRIES_BETWEEN_WARNINGS == 0:
            logger.warning(
                "The migration is waiting to lock %s. A backup or a long query may be using it.",
                table,
            )
        await asyncio.sleep(_PAUSE_SECONDS)


@asynccontextmanager
async def _one_process_at_a_time(database: Database) -> AsyncIterator[None]:
    # An index build waits for every older query. A query that waited for this lock would therefore
    # never end, so the lock is polled.
    while True:
        async with database.write() as connection:
            if await connection.scalar(select(func.pg_try_advisory_xact_lock(_ADDITIONS_LOCK))):
                # This statement also lets go of the snapshot that the last one took.
                await connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout=0")
                yield
                return
        await asyncio.sleep(_PAUSE_SECONDS)


async def _add_column(database: Database, column: NewColumn) -> None:
    async with database.write() as connection, allowing_long_statements(connection):
        if await connection.run_sync(column.exists):
            return
        # This weaker lock stops no read or write, and waiting for it makes autovacuum give way.
        await connection.exec_driver_sql(f"LOCK {column.table} IN SHARE UPDATE EXCLUSIVE MODE")
        await wait_briefly_for_locks(connection)
        await connection.run_sync(column.create)


async def _build_index(database: Database, index: NewIndex) -> None:
    def build(connection: Connection) -> None:
        if not connection.scalar(_IS_VALID, {"name": index.name}):
            # A build that was interrupted leaves an index that no query can use.
            connection.exec_driver_sql(f"DROP INDEX CONCURRENTLY IF EXISTS {index.name}")
            index.create(connection, "CONCURRENTLY")

    async with database.writer.connect() as connection, allowing_long_statements(connection):
        await connection.execution_options(isolation_level="AUTOCOMMIT")
        await connection.run_sync(build)

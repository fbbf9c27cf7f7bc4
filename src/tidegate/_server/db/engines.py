"""Hides how SQLite and PostgreSQL differ: in opening, locks, some SQL and what an outage is."""

import asyncio
import re
import sqlite3
import time
import uuid
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    Table,
    any_,
    event,
    exc,
    func,
    literal,
    or_,
    select,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import NullType

from tidegate._core.errors import TidegateError
from tidegate._server.db.urls import sqlite_path

CONNECT_TIMEOUT_SECONDS = 5
STATEMENT_TIMEOUT_SECONDS = 30

_LONG_STATEMENT_SECONDS = 3_600
_OLDEST_SQLITE = (3, 35)  # The first with RETURNING.
_INSTALLATION_LOCK = int.from_bytes(b"tidegate")
_LOCK_WORKSPACE = text("SELECT pg_advisory_xact_lock(:number)")
# A node that vanishes mid-transaction would otherwise hold its locks until TCP gave up on it.
_LIMIT_IDLE_TIME = (
    f"set_config('idle_in_transaction_session_timeout', '{STATEMENT_TIMEOUT_SECONDS // 2}s', true)"
)
_LOCK_LEDGER = text(f"SELECT pg_advisory_xact_lock(:number), {_LIMIT_IDLE_TIME}")
_SQLITE_OUTAGES = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY),
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB),
}
# Connection, read-only, idle too long, login, no database or table, resources, shutdown and I/O.
_POSTGRES_OUTAGES = ("08", "25006", "25P03", "28", "3D", "42P01", "53", "57", "58")
_names_a_wrong_setting = re.compile(
    "does not exist|no such (database|user)|authentication failed|no password supplied|pg_hba"
    "|invalid |unrecognized configuration|unsupported startup|permission denied "
    "|certificate|sslmode|does not support SSL|channel binding"
).search


def create_engine(url: str, *, writes: bool, connections: int = 10) -> AsyncEngine:
    """Creates a pool of up to `connections`. SQLite gets one for writing, or four for reading."""
    path = sqlite_path(url)
    return _postgres(url, connections) if path is None else _sqlite(path, writes)


async def lock_installation(connection: AsyncConnection) -> None:
    """Takes a lock on the whole database, which is held until this write transaction ends."""
    if connection.dialect.name == "postgresql":  # SQLite has one writer anyway.
        await connection.execute(select(func.pg_advisory_xact_lock(_INSTALLATION_LOCK)))


@asynccontextmanager
async def allowing_long_statements(connection: AsyncConnection) -> AsyncIterator[None]:
    """Lengthens the statement time-out, since indexing a large table can take many minutes."""
    if connection.dialect.name != "postgresql":  # SQLite's is only for a wait for its lock.
        yield
        return
    driver: Any = (await connection.get_raw_connection()).driver_connection
    usual, driver.timeout = driver.timeout, _LONG_STATEMENT_SECONDS
    try:
        yield
    finally:
        driver.timeout = usual


async def lock_workspace(connection: AsyncConnection, workspace_id: str) -> None:
    """Takes a workspace's lock. It locks no row, so no foreign-key check ever waits for it."""
    if connection.dialect.name == "postgresql":
        number = int.from_bytes(uuid.UUID(workspace_id).bytes[8:], signed=True)
        await connection.execute(_LOCK_WORKSPACE, {"number": number})


async def lock_ledger(connection: AsyncConnection, workspace_id: str) -> None:
    """Takes a workspace's second lock, which is held to write its events and deliveries.

    Take it after the workspace's lock and any usage rows, and before any webhook's row.
    """
    if connection.dialect.name == "postgresql":
        number = int.from_bytes(uuid.UUID(workspace_id).bytes[:8], signed=True)
        await connection.execute(_LOCK_LEDGER, {"number": number})


async def prepare_for_bulk(connection: AsyncConnection) -> None:
    """Sets up a transaction that locks many rows by their ids.

    PostgreSQL ends it, and frees its rows, if this node falls silent. It also keeps no plan, since
    a kept plan for `id = ANY(ids)` can compare each row of a small table with every one of the ids.
    """
    if connection.dialect.name == "postgresql":
        plan_anew = "set_config('plan_cache_mode', 'force_custom_plan', true)"
        await connection.exec_driver_sql(f"SELECT {_LIMIT_IDLE_TIME}, {plan_anew}")


async def read_in_index_order(connection: AsyncConnection) -> None:
    """Forbids sorting in this transaction. With old statistics, PostgreSQL would sort a burst."""
    if connection.dialect.name == "postgresql":
        await connection.exec_driver_sql("SET LOCAL enable_sort = off")


class Rarely(FunctionElement[Any]):
    """Wraps a condition that few rows meet, since SQLite has no statistics to tell it so."""

    inherit_cache = True


@compiles(Rarely)
def _compile_rarely(element: Rarely, compiler: SQLCompiler, **options: Any) -> str:
    hint = "unlikely" if compiler.dialect.name == "sqlite" else ""
    return f"{hint}({compiler.process(element.clauses, **options)})"


def upsert(connection: AsyncConnection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """Returns an INSERT that offers `on_conflict_do_nothing` and `on_conflict_do_update`."""
    is_postgres = connection.dialect.name == "postgresql"
    return postgresql.insert(table) if is_postgres else sqlite.insert(table)


def is_among(
    connection: AsyncConnection, column: ColumnElement[str], ids: Collection[str]
) -> ColumnElement[bool]:
    """Returns `column IN ids`, for a list of valid UUIDs that may be long.

    PostgreSQL gets them as one array, since a thousand parameters would stall the loop for 10 ms.
    """
    if connection.dialect.name == "postgresql":
        return column == any_(literal("{" + ",".join(ids) + "}", NullType()))
    return column.in_(ids)


def holds_text(
    connection: AsyncConnection, column: ColumnElement[str], part: str
) -> ColumnElement[bool]:
    """Returns the condition that the column holds `part`, in any letter case."""
    if connection.dialect.name == "postgresql":
        return column.icontains(part, autoescape=True)
    # SQLite's LIKE ignores case by itself, several times faster than lower(), but only in ASCII.
    spellings = {part} if part.isascii() else {part, part.lower(), part.title(), part.upper()}
    escaped = (re.sub("[/%_]", r"/\g<0>", each) for each in spellings)
    return or_(*(column.like(f"%{each}%", escape="/") for each in escaped))


def is_outage(error: BaseException) -> bool:
    if isinstance(error, exc.DBAPIError) and error.orig is not None:
        return _has_no_connection(error) or error.connection_invalidated or is_outage(error.orig)
    return (
        isinstance(error, OSError | exc.TimeoutError)
        or getattr(error, "sqlite_errorcode", 0) & 0xFF in _SQLITE_OUTAGES
        or (getattr(error, "sqlstate", None) or "").startswith(_POSTGRES_OUTAGES)
    )


def is_refused_connection(error: BaseException | None) -> bool:
    """Says whether connecting failed on an option, a login or a name, which waiting won't cure.

    libpq reports these only in words. One that is not recognised counts as an outage.
    """
    return _has_no_connection(error) and bool(_names_a_wrong_setting(str(error)))


def _has_no_connection(error: BaseException | None) -> bool:
    # libpq gives no SQLSTATE when it can't connect, or when it stops waiting for a reply.
    return isinstance(error, exc.OperationalError) and getattr(error.orig, "sqlstate", "") is None


def _sqlite(path: Path, writes: bool) -> AsyncEngine:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise TidegateError(
            "CONFLICT",
            f"This Python has SQLite {sqlite3.sqlite_version}, and Tidegate needs "
            f"{'.'.join(map(str, _OLDEST_SQLITE))} or newer. Use a newer Python or system, or set "
            "TIDEGATE_DATABASE_URL to a PostgreSQL database.",
        )
    engine = create_async_engine(
        URL.create("sqlite+aiosqlite", database=str(path)),
        # Writers queue for one connection, which is fair, where SQLite's own lock is polled.
        pool_size=1 if writes else 4,
        max_overflow=0,
        pool_timeout=STATEMENT_TIMEOUT_SECONDS,
        connect_args={"isolation_level": None, "timeout": STATEMENT_TIMEOUT_SECONDS},
        hide_parameters=True,
    )

    @event.listens_for(engine.sync_engine, "do_connect")
    def create_privately(*_: Any) -> None:
        # Never open a file that exists: closing it would drop this process's SQLite locks.
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)

    @event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        if writes:
            connection.run_async(_use_wal)
        for pragma in ["synchronous=FULL", "foreign_keys=ON"] if writes else ["query_only=ON"]:
            connection.cursor().execute(f"PRAGMA {pragma}")

    @event.listens_for(engine.sync_engine, "begin")
    def begin(connection: Connection) -> None:
        # IMMEDIATE takes the write lock up front, so a count and the insert after it are atomic.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


async def _use_wal(connection: Any) -> None:
    # When two processes switch a new file at once, SQLite refuses one without any waiting.
    deadline = time.monotonic() + STATEMENT_TIMEOUT_SECONDS
    while True:
        try:
            await connection.execute_fetchall("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.01)


async def connect_to_postgres(url: str) -> Any:
    from tidegate._server.db import postgres  # It needs the postgres extra.

    return await postgres.connect(url, CONNECT_TIMEOUT_SECONDS, STATEMENT_TIMEOUT_SECONDS)


def _postgres(url: str, connections: int) -> AsyncEngine:
    async def connect() -> Any:
        connection = await connect_to_postgres(url)
        # A pooler passes on notifications that were meant for a listener, and they would pile up.
        connection.add_notify_handler(lambda _: None)
        return connection

    engine = create_async_engine(
        "postgresql+psycopg://",
        async_creator=connect,
        use_native_hstore=False,
        execution_options={"preserve_rowcount": True},  # Or an INSERT's would be -1.
        pool_size=connections,
        max_overflow=0,
        pool_timeout=STATEMENT_TIMEOUT_SECONDS,
        hide_parameters=True,
    )

    @event.listens_for(engine.sync_engine, "checkout")
    def replace_if_lost(connection: Any, *_: Any) -> None:
        # `pool_pre_ping` would add a round trip to every transaction.
        if connection.driver_connection.may_be_lost():
            try:
                engine.dialect.do_ping(connection)
            except engine.dialect.loaded_dbapi.Error as error:
                raise exc.InvalidatePoolError from error

    return engine

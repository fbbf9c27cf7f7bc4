"""Copies a whole SQLite database into an empty PostgreSQL one."""

import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from pathlib import Path

from sqlalchemy import Table, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_installation
from tidegate._server.db.migrate import migrate
from tidegate._server.db.schema import metadata

_ROWS_AT_ONCE = 200

Progress = Callable[[int], AbstractContextManager[Callable[[int], None]]]
"""Takes the number of rows in all, and gives a function to call with each number copied."""


async def move_to_postgres(path: Path, url: str, progress: Progress) -> dict[str, int]:
    """Copies every row in one transaction, and returns the counts by table. The source stays."""
    _require_unused(path)
    async with Database(f"sqlite:///{path}") as source, Database(url) as target:
        await migrate(source)
        await migrate(target)
        # The source's write lock keeps out a server that starts meanwhile.
        async with source.write() as reading, target.write() as writing:
            await lock_installation(writing)
            if any((await _count_rows(writing)).values()):
                raise TidegateError("CONFLICT", "The PostgreSQL database holds data already.")
            counts = await _count_rows(reading)
            with progress(sum(counts.values())) as advance:
                for table in metadata.sorted_tables:
                    await _copy(table, reading, writing, advance)
            await writing.exec_driver_sql("ANALYZE")
    return counts


def _require_unused(path: Path) -> None:
    if not path.is_file():
        raise TidegateError("NOT_FOUND", f"There is no SQLite database at {path}.")
    try:
        with closing(sqlite3.connect(path, timeout=0)) as connection:
            connection.executescript("PRAGMA locking_mode=EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
    except sqlite3.DatabaseError as error:
        message = f"Can't move {path}: {error}. Stop every server that uses it first."
        raise TidegateError("CONFLICT", message) from None


async def _count_rows(connection: AsyncConnection) -> dict[str, int]:
    return {
        str(table.name): await connection.scalar(select(func.count()).select_from(table)) or 0
        for table in metadata.sorted_tables
    }


async def _copy(
    table: Table, reading: AsyncConnection, writing: AsyncConnection, advance: Callable[[int], None]
) -> None:
    async with reading.stream(select(table)) as rows:
        async for some in rows.mappings().partitions(_ROWS_AT_ONCE):
            await writing.execute(table.insert(), [dict(row) for row in some])
            advance(len(some))
    if (serial := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(table.name, serial.name)
        await writing.execute(select(func.setval(sequence, func.max(serial))))

"""Deletes many rows in short transactions, since on SQLite every other writer waits for each."""

from typing import Any

from sqlalchemy import Column, ColumnElement, Table, Text, cast, func, select, tuple_

from tidegate._server.db.database import Database
from tidegate._server.db.schema import Id


async def delete_in_steps(
    database: Database, table: Table, which: ColumnElement[bool], rows_per_step: int
) -> None:
    """Deletes the rows that match. It skips locked ones, so it takes no part in a deadlock."""
    some = select(*table.primary_key).where(which).limit(rows_per_step)
    delete = table.delete().where(
        tuple_(*table.primary_key).in_(some.with_for_update(skip_locked=True))
    )
    while True:
        async with database.write() as connection:
            if (await connection.execute(delete)).rowcount < rows_per_step:
                return


async def delete_orphans(
    database: Database, owner_id: Column[Any], owners: Table, rows_per_step: int
) -> None:
    """Deletes the rows whose `owner_id`, which must lead an index, is no longer in `owners`."""
    # From one value to the next in the index: DISTINCT would read every row.
    first = select(owner_id).order_by(owner_id).limit(1)
    seen = select(first.scalar_subquery().label("id")).cte(recursive=True)
    following = first.where(owner_id > seen.c.id).scalar_subquery()
    seen = seen.union_all(select(following).where(seen.c.id.is_not(None)))
    # Usage keeps its ids as text. SQLite stores a UUID without hyphens; PostgreSQL reads either.
    as_id = cast(func.replace(cast(seen.c.id, Text), "-", ""), Id)
    is_owned = select(owners.c.id).where(owners.c.id == as_id).exists()
    async with database.read() as connection:
        gone = await connection.scalars(select(seen.c.id).where(seen.c.id.is_not(None), ~is_owned))
    for each in gone:
        await delete_in_steps(database, owner_id.table, owner_id == each, rows_per_step)

"""Reads and writes hundreds of rows with one statement and at most one value in reply.

Usage and the books touch a row for each active key or tenant, on the loop that serves checks.
SQLAlchemy's work on each row would cost more than all the rest. SQLite's driver would also wait for
the interpreter after each row, which takes a whole pass of a busy loop. Here a binary id is in hex.
"""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import msgspec
from sqlalchemy import LargeBinary, Table, Uuid
from sqlalchemy.ext.asyncio import AsyncConnection

_encode = msgspec.json.Encoder().encode


async def read_rows(
    connection: AsyncConnection,
    table: Table,
    ids: Collection[str],
    columns: Sequence[str] = (),
    *,
    lock: bool = False,
) -> str:
    """Returns a JSON object with an array of `columns` for each id. Each must hold valid JSON.

    Rows are locked in the order of their ids.
    """
    if not ids:
        return "{}"
    values = " || ',' || ".join(columns) or "''"
    if _is_postgres(connection):
        rows = f"SELECT {', '.join(['id', *columns])} FROM {table} WHERE id = ANY(%s::bytea[])"
        rows += " ORDER BY id FOR UPDATE" if lock else ""
        item = f"""'"' || encode(id, 'hex') || '":[' || {values} || ']'"""
        statement = f"SELECT string_agg({item}, ',') FROM ({rows}) AS found"
        arguments: tuple[Any, ...] = ("{" + ",".join([rf"\\x{each}" for each in ids]) + "}",)
    else:
        item = f"""'"' || lower(hex(id)) || '":[' || {values} || ']'"""
        arguments = _padded([*map(bytes.fromhex, ids)], 1)
        statement = f"SELECT group_concat({item}) FROM {table} WHERE id IN {_marks(len(arguments))}"
    return "{" + ((await connection.exec_driver_sql(statement, arguments)).scalar() or "") + "}"


async def insert_rows(
    connection: AsyncConnection, table: Table, columns: Sequence[str], rows: Sequence[Any]
) -> None:
    """Inserts the rows in order, and skips those that exist."""
    await _insert(connection, table, columns, rows, "DO NOTHING")


async def add_to_rows(
    connection: AsyncConnection, table: Table, rows: Sequence[Any], most: int
) -> None:
    """Inserts whole rows in order. Their keys must all differ.

    A row that exists has the figures added to its own, and those sums stop at `most`.
    """
    keys, figures = table.primary_key.columns.keys(), [c.name for c in table.c if not c.primary_key]
    least = "least" if _is_postgres(connection) else "min"
    sums = ", ".join(f"{n} = {least}({table}.{n} + excluded.{n}, {most})" for n in figures)
    on_conflict = f"({', '.join(keys)}) DO UPDATE SET {sums}"
    await _insert(connection, table, table.c.keys(), rows, on_conflict)


async def update_rows(
    connection: AsyncConnection, table: Table, columns: Sequence[str], rows: Sequence[Any]
) -> None:
    """The first of `columns` is the id."""
    if not rows:
        return
    source, arguments = _source(connection, table, columns, rows)
    changes = ", ".join(f"{name} = new.column{n}" for n, name in enumerate(columns[1:], 2))
    update = f"UPDATE {table} SET {changes} FROM ({source}) AS new WHERE id = new.column1"
    await connection.exec_driver_sql(update, arguments)


async def _insert(
    connection: AsyncConnection,
    table: Table,
    columns: Sequence[str],
    rows: Sequence[Any],
    on_conflict: str,
) -> None:
    source, arguments = _source(connection, table, columns, rows)
    insert = f"INSERT INTO {table} ({', '.join(columns)}) SELECT * FROM ({source}) AS new"
    # The WHERE skips the padding. Without one, SQLite would also read ON as part of a join.
    statement = f"{insert} WHERE column1 IS NOT NULL ON CONFLICT {on_conflict}"
    await connection.exec_driver_sql(statement, arguments)


def _source(
    connection: AsyncConnection, table: Table, columns: Sequence[str], rows: Sequence[Any]
) -> tuple[str, tuple[Any, ...]]:
    """Returns a query that gives the rows, as `column1` and so on, and its arguments.

    Rows of nulls may follow them.
    """
    types = [table.c[name].type for name in columns]
    if _is_postgres(connection):
        values = [
            f"decode(item->>{n}, 'hex')"
            if isinstance(kind, LargeBinary)
            else f"(item->>{n})::{kind.compile(connection.dialect)}"
            for n, kind in enumerate(types)
        ]
        named = ", ".join(f"{value} AS column{n}" for n, value in enumerate(values, 1))
        query = f"SELECT {named} FROM jsonb_array_elements(%s::jsonb) AS item"
        return query, (_encode(rows).decode(),)
    flat, width = list(chain.from_iterable(rows)), len(columns)
    for n, kind in enumerate(types):
        if isinstance(kind, LargeBinary):
            flat[n::width] = map(bytes.fromhex, flat[n::width])
        elif isinstance(kind, Uuid):  # This is how SQLAlchemy stores one.
            flat[n::width] = [each.replace("-", "") for each in flat[n::width]]
    arguments = _padded(flat, width)
    return "VALUES " + ",".join([_marks(width)] * (len(arguments) // width)), arguments


def _padded(values: list[Any], width: int) -> tuple[Any, ...]:
    """Adds rows of nulls, up to a power of two.

    SQLite's driver keeps each statement that it sees, and one for 500 rows takes half a megabyte.
    """
    count = len(values) // width
    return *values, *[None] * (((1 << (count - 1).bit_length()) - count) * width)


def _marks(count: int) -> str:
    return f"({','.join('?' * count)})"


def _is_postgres(connection: AsyncConnection) -> bool:
    return connection.dialect.name == "postgresql"

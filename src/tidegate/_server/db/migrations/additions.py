"""Columns and indexes that a migration adds to tables that are already in use.

A migration lists them as `ADDITIONS`, and its `upgrade` calls `add`. On PostgreSQL, `db/online.py`
has usually added them by then, without stopping the nodes of the release before. So an addition
must make no difference to those nodes, and a column must be nullable or have a constant default.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from alembic import op
from sqlalchemy.schema import CreateColumn


class NewColumn(NamedTuple):
    table: str
    column: sa.Column[Any]
    constraint: str = ""

    def exists(self, connection: sa.Connection) -> bool:
        columns = sa.inspect(connection).get_columns(self.table)
        return any(each["name"] == self.column.name for each in columns)

    def create(self, connection: sa.Connection) -> None:
        column = CreateColumn(self.column).compile(dialect=connection.dialect)
        connection.exec_driver_sql(
            f"ALTER TABLE {self.table} ADD COLUMN {column} {self.constraint}"
        )


class NewIndex(NamedTuple):
    table: str
    columns: Sequence[str]
    where: str = ""
    unique: bool = False
    suffix: str = ""
    """Ends the index's name, in place of its columns."""

    @property
    def name(self) -> str:
        return f"ix_{self.table}_{self.suffix or '_'.join(self.columns)}"

    def exists(self, connection: sa.Connection) -> bool:
        return sa.inspect(connection).has_index(self.table, self.name)

    def create(self, connection: sa.Connection, how: str = "") -> None:
        columns = ", ".join(map(connection.dialect.identifier_preparer.quote, self.columns))
        connection.exec_driver_sql(
            f"CREATE {'UNIQUE ' * self.unique}INDEX {how} {self.name} ON {self.table} ({columns})"
            + (self.where and f" WHERE {self.where}")
        )


Addition = NewColumn | NewIndex


def new_columns(table: str, columns: Sequence[sa.Column[Any]]) -> list[NewColumn]:
    return [NewColumn(table, column) for column in columns]


def add(additions: Sequence[Addition]) -> None:
    """Adds those that are missing. Looking for one takes no lock on its table."""
    connection = op.get_bind()
    for addition in additions:
        if not addition.exists(connection):
            addition.create(connection)

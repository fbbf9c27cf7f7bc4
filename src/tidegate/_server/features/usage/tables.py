"""Defines the tables of usage.

None has a foreign key, so ingest never waits for a row that a change has locked.

Times are minutes since the Unix epoch. An id that is missing is the empty string.
"""

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Index,
    Integer,
    Table,
    Text,
    and_,
    column,
    literal_column,
)

from tidegate._server.db.engines import Rarely
from tidegate._server.db.schema import metadata

EVERYONE = "*"
"""The tenant of the rows that add up a whole project."""


def has_key(table: Table) -> ColumnElement[bool]:
    """Returns the condition, with no bound parameter, that lets a query use the index by key."""
    return table.c.key_id != literal_column("''")


def is_of_key(table: Table, key_id: ColumnElement[str]) -> ColumnElement[bool]:
    """Selects a key's rows in the way that lets both databases use the index by key."""
    return and_(Rarely(table.c.key_id == key_id), has_key(table))


def index_by_key(table: Table) -> Index:
    return next(index for index in table.indexes if "key_id" in index.columns)


def _new_index_by_key() -> Index:
    columns = ("project_id", "env", "span", "key_id", "minute")
    where = column("key_id") != literal_column("''")
    return Index(None, *columns, sqlite_where=where, postgresql_where=where)


usage_batches = Table(
    "usage_batches",
    metadata,
    Column("project_id", Text, primary_key=True),
    Column("batch_id", Text, primary_key=True),
    Column("minute", BigInteger, nullable=False, index=True),
)

# Each call is in a row whose `span` is 1 minute, and in one whose `span` is 60.
usage_rollups = Table(
    "usage_rollups",
    metadata,
    Column("project_id", Text, primary_key=True),
    Column("env", Text, primary_key=True),
    Column("span", Integer, primary_key=True),
    Column("tenant_id", Text, primary_key=True),
    Column("minute", BigInteger, primary_key=True),
    Column("key_id", Text, primary_key=True),
    Column("route", Text, primary_key=True),
    Column("denied_by", Text, primary_key=True),
    Column("allowed", BigInteger, nullable=False),
    Column("denied", BigInteger, nullable=False),
    Column("units", BigInteger, nullable=False),
    Column("denied_units", BigInteger, nullable=False, server_default="0"),
    Index(None, "span", "minute"),
    _new_index_by_key(),
    sqlite_with_rowid=False,
)

# The figures that have a name of the vendor's choosing. Its rows are placed as the rollups' are.
# `kind` is the field of a usage row that holds them: `amounts` or `shadow_denied_by`.
usage_totals = Table(
    "usage_totals",
    metadata,
    Column("project_id", Text, primary_key=True),
    Column("env", Text, primary_key=True),
    Column("span", Integer, primary_key=True),
    Column("tenant_id", Text, primary_key=True),
    Column("minute", BigInteger, primary_key=True),
    Column("key_id", Text, primary_key=True),
    Column("route", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("total", BigInteger, nullable=False),
    Index(None, "span", "minute"),
    _new_index_by_key(),
    sqlite_with_rowid=False,
)

"""No table here has a foreign key, so ingest never waits for a row that a change has locked.

Times are minutes since the Unix epoch. An id that is missing is the empty string.
"""

from sqlalchemy import BigInteger, Column, Index, Integer, Table, Text

from tidegate._server.db.schema import metadata

EVERYONE = "*"
"""The tenant of the rows that add up a whole project."""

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
    Index(None, "span", "minute"),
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
    sqlite_with_rowid=False,
)

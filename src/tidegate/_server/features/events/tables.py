"""Defines the ledger's tables. Rows are added only under `lock_ledger`.

They have no foreign key, so whoever holds that lock never waits for a row that a change has locked.
"""

from sqlalchemy import BigInteger, Column, Index, LargeBinary, Table, Text, UniqueConstraint

from tidegate._server.db.schema import Id, metadata

event_ledgers = Table(
    "event_ledgers",
    metadata,
    Column("workspace_id", Id, primary_key=True),
    Column("last_position", BigInteger, nullable=False),
    # The highest position that retention has removed.
    Column("pruned_position", BigInteger, nullable=False, server_default="0"),
)

events = Table(
    "events",
    metadata,
    Column("workspace_id", Id, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("project_id", Id, nullable=False),
    Column("id", Id, nullable=False),
    Column("tenant_id", Id),
    Column("env", Text, nullable=False),
    Column("type", Text, nullable=False),
    Column("created_ms", BigInteger, nullable=False),
    # The bytes that every attempt sends and signs.
    Column("body", LargeBinary, nullable=False),
    UniqueConstraint("project_id", "id"),
    Index(None, "project_id", "position"),
    Index(None, "tenant_id", "position"),
)

# One row for each `limit.exceeded`, kept for as long as it can hold another back.
limit_notices = Table(
    "limit_notices",
    metadata,
    Column("project_id", Id, primary_key=True),
    Column("env", Text, primary_key=True),
    Column("subject_id", Id, primary_key=True),
    Column("start_ms", BigInteger, primary_key=True),
    Column("limit_id", Text, primary_key=True),
    Column("expires_ms", BigInteger, nullable=False, index=True),
)

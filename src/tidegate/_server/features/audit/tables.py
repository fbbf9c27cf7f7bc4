"""Defines the table for the audit log."""

from sqlalchemy import BigInteger, Column, Index, Table, Text

from tidegate._server.db.schema import Id, metadata

# The columns are those of AuditEntry, in its order. What is hashed is kept as the text it was
# hashed as, and has no foreign key, since an entry outlives what it is about.
audit_entries = Table(
    "audit_entries",
    metadata,
    Column("workspace_id", Id, primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("at", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("project_id", Text),
    Column("target_id", Text, nullable=False),
    Column("details", Text, nullable=False),
    Column("hash", Text, nullable=False),
    Index(None, "workspace_id", "target_id", "sequence"),
)

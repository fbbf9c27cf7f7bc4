"""The outbox's table in SQLAlchemy's terms. Django's migration makes the same one."""

from sqlalchemy import (
    BLANK_SCHEMA,
    BigInteger,
    Column,
    DateTime,
    Identity,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    text,
)

from tidegate._outbox.rows import TABLE_NAME, WAITING_INDEX


def outbox_table(metadata: MetaData) -> Table:
    """Adds the `tidegate_outbox` table to `metadata`, for `create_all` or Alembic to create."""
    if TABLE_NAME in metadata.tables:
        return metadata.tables[TABLE_NAME]
    waiting = text("refused_at IS NULL")
    return Table(
        TABLE_NAME,
        metadata,
        Column("id", BigInteger().with_variant(Integer, "sqlite"), Identity(), primary_key=True),
        # Not unique: a repeat is for the server to judge, and must not fail the caller's commit.
        Column("event_id", String(36), nullable=False),
        Column("tenant_id", String(36), nullable=False),
        Column("env", String(4), nullable=False),
        Column("type", String(128), nullable=False),
        Column("data", Text, nullable=False),
        Column("created_at", DateTime(timezone=True), nullable=False),
        Column("refused_at", DateTime(timezone=True)),
        Column("refusal", Text),
        Index(WAITING_INDEX, "id", postgresql_where=waiting, sqlite_where=waiting),
        # `emit` and the relay name no schema, so the metadata's own must not apply.
        schema=BLANK_SCHEMA,
        sqlite_autoincrement=True,
    )


OUTBOX = outbox_table(MetaData())

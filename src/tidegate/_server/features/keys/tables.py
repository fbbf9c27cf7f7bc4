"""Defines the table for API keys."""

from sqlalchemy import CheckConstraint, Column, ForeignKey, Index, LargeBinary, Table, Text, text

from tidegate._server.db.schema import Document, Id, Moment, metadata, position_column
from tidegate._server.features.tenants.tables import tenants

_IMPORTED = text("imported_hash IS NOT NULL")

api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Id, primary_key=True),
    Column("workspace_id", Id, nullable=False),
    Column("project_id", Id, nullable=False),
    Column("tenant_id", Id, ForeignKey(tenants.c.id, ondelete="CASCADE"), nullable=False),
    position_column(),
    Column("env", Text, nullable=False),
    Column("kind", Text, nullable=False),
    # `digests.py` says how this and `previous_digest` are written.
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("hint", Text, nullable=False),
    Column("name", Text),
    Column("limits", Document),
    Column("expires_at", Moment),
    Column("revoked_at", Moment),
    Column("previous_digest", LargeBinary, unique=True),
    # Null after a rotation with no grace, so that a node whose clock is behind grants none.
    Column("previous_expires_at", Moment),
    Column("created_at", Moment, nullable=False),
    Column("permissions", Document),
    Column("metadata", Document),
    # Set when a rotation replaces an imported digest, so that importing again revives nothing.
    Column("imported_hash", LargeBinary),
    Column("last_used_at", Moment),
    # A node of release 0.1 that rotated a restricted key would store a digest that it accepts.
    CheckConstraint("permissions IS NULL OR length(digest) > 32", name="restricted"),
    CheckConstraint("env IN ('live', 'test')", name="env"),
    CheckConstraint("kind = 'standard' OR (kind = 'partner' AND limits IS NULL)", name="kind"),
    Index(None, "workspace_id", "position", "id"),
    Index(None, "project_id", "position", "id"),
    Index(None, "tenant_id", "position", "id"),
    Index(None, "project_id", "hint"),
    Index(
        None,
        "project_id",
        "imported_hash",
        unique=True,
        sqlite_where=_IMPORTED,
        postgresql_where=_IMPORTED,
    ),
)

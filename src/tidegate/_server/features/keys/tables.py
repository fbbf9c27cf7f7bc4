from sqlalchemy import CheckConstraint, Column, ForeignKey, Index, LargeBinary, Table, Text

from tidegate._server.db.schema import Document, Id, Moment, metadata, position_column
from tidegate._server.features.tenants.tables import tenants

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
    CheckConstraint("env IN ('live', 'test')", name="env"),
    CheckConstraint("kind = 'standard' OR (kind = 'partner' AND limits IS NULL)", name="kind"),
    Index(None, "workspace_id", "position", "id"),
    Index(None, "project_id", "position", "id"),
    Index(None, "tenant_id", "position", "id"),
)

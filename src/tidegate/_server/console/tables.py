from sqlalchemy import Column, ForeignKey, LargeBinary, Table

from tidegate._server.db.schema import Id, Moment, metadata
from tidegate._server.features.workspaces.tables import secret_keys

console_sessions = Table(
    "console_sessions",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("secret_key_id", Id, ForeignKey(secret_keys.c.id, ondelete="CASCADE"), nullable=False),
    Column("expires_at", Moment, nullable=False, index=True),
)

submitted_forms = Table(
    "submitted_forms",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("expires_at", Moment, nullable=False, index=True),
)

from sqlalchemy import Column, ForeignKey, LargeBinary, Table, Text

from tidegate._server.db.schema import Document, Id, Moment, metadata
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.workspaces.tables import secret_keys

# A link's row becomes its session's, so one link can never open two.
portal_links = Table(
    "portal_links",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("session_digest", LargeBinary, unique=True),
    Column("secret_key_id", Id, ForeignKey(secret_keys.c.id, ondelete="CASCADE"), nullable=False),
    Column(
        "tenant_id", Id, ForeignKey(tenants.c.id, ondelete="CASCADE"), nullable=False, index=True
    ),
    Column("env", Text, nullable=False),
    Column("can", Document, nullable=False),
    Column("permissions", Document),
    Column("return_url", Text),
    # The end of the link until it is spent, and then the end of its session.
    Column("expires_at", Moment, nullable=False, index=True),
)

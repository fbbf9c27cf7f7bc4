"""Defines the tables for workspaces, projects and secret keys."""

from sqlalchemy import CheckConstraint, Column, ForeignKey, LargeBinary, Table, Text, func

from tidegate._server.db.schema import Id, Moment, metadata, position_column

LIMITED_MARK = b"l"
"""Follows the digest of a key with a `limited_role`, so that a node of release 0.1 can't find it.

Such a node would let any key that it finds make checks and read the feed.
"""

workspaces = Table(
    "workspaces",
    metadata,
    Column("id", Id, primary_key=True),
    Column("name", Text, nullable=False),
    Column("created_at", Moment, nullable=False),
)

projects = Table(
    "projects",
    metadata,
    Column("id", Id, primary_key=True),
    Column("workspace_id", Id, ForeignKey(workspaces.c.id), nullable=False, index=True),
    position_column(),
    Column("name", Text, nullable=False),
    Column("created_at", Moment, nullable=False),
)

secret_keys = Table(
    "secret_keys",
    metadata,
    Column("id", Id, primary_key=True),
    Column("workspace_id", Id, ForeignKey(workspaces.c.id), nullable=False, index=True),
    position_column(),
    Column("role", Text, nullable=False),
    Column("limited_role", Text),  # `support` or `portal`. It takes the place of `role`.
    Column("name", Text),
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("hint", Text, nullable=False),
    Column("created_at", Moment, nullable=False),
    Column("revoked_at", Moment),
    CheckConstraint("role IN ('admin', 'runtime')", name="role"),
)

ROLE = func.coalesce(secret_keys.c.limited_role, secret_keys.c.role)

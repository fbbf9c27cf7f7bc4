from sqlalchemy import CheckConstraint, Column, ForeignKey, LargeBinary, Table, Text

from tidegate._server.db.schema import Id, Moment, metadata, position_column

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
    Column("name", Text),
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("hint", Text, nullable=False),
    Column("created_at", Moment, nullable=False),
    Column("revoked_at", Moment),
    CheckConstraint("role IN ('admin', 'runtime')", name="role"),
)

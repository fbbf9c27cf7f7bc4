"""Keys' permissions, metadata, imports and last use, tenants' boosts, and two more roles."""

import sqlalchemy as sa

from tidegate._server.db.migrations.additions import Addition, NewColumn, NewIndex, add, new_columns
from tidegate._server.db.migrations.columns import MOMENT, optional

revision = "0008"
down_revision = "0007"

ADDITIONS: list[Addition] = [
    *new_columns("secret_keys", optional(limited_role=sa.Text)),
    *new_columns("tenants", optional(metadata=sa.JSON, boost=sa.JSON)),
    *new_columns("api_keys", optional(metadata=sa.JSON, imported_hash=sa.LargeBinary)),
    *new_columns("api_keys", optional(last_used_at=MOMENT)),
    # SQLite adds a constraint only as part of a new column.
    NewColumn(
        "api_keys",
        sa.Column("permissions", sa.JSON),
        "CONSTRAINT ck_api_keys_restricted CHECK (permissions IS NULL OR length(digest) > 32)",
    ),
    NewIndex("api_keys", ["project_id", "imported_hash"], "imported_hash IS NOT NULL", unique=True),
]


def upgrade() -> None:
    add(ADDITIONS)

"""Keys' permissions, metadata, imports and last use, tenants' boosts, and two more roles."""

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.columns import MOMENT, optional

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for table, columns in (
        ("secret_keys", optional(limited_role=sa.Text)),
        ("tenants", optional(metadata=sa.JSON, boost=sa.JSON)),
        ("api_keys", optional(metadata=sa.JSON, imported_hash=sa.LargeBinary)),
        ("api_keys", optional(last_used_at=MOMENT)),
    ):
        for column in columns:
            op.add_column(table, column)
    # SQLite adds a constraint only as part of a new column.
    op.execute(
        "ALTER TABLE api_keys ADD COLUMN permissions JSON CONSTRAINT ck_api_keys_restricted "
        "CHECK (permissions IS NULL OR length(digest) > 32)"
    )
    imported = sa.text("imported_hash IS NOT NULL")
    op.create_index(
        "ix_api_keys_project_id_imported_hash",
        "api_keys",
        ["project_id", "imported_hash"],
        unique=True,
        sqlite_where=imported,
        postgresql_where=imported,
    )

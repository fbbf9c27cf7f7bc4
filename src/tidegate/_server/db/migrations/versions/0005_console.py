"""The console's sessions, and indexes for its pages."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "console_sessions",
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("secret_key_id", sa.Uuid, nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_console_sessions"),
        sa.ForeignKeyConstraint(
            ["secret_key_id"],
            ["secret_keys.id"],
            "fk_console_sessions_secret_key_id",
            ondelete="CASCADE",
        ),
    )
    op.create_index("ix_console_sessions_expires_at", "console_sessions", ["expires_at"])
    op.drop_index("ix_tenants_project_id_position_id", "tenants")
    searched = ["project_id", "position", "id", "name", "external_id"]
    op.create_index("ix_tenants_searched", "tenants", searched)
    in_env = ["project_id", "env", "position"]
    for table in ("webhooks", "workflows"):
        op.create_index(f"ix_{table}_project_id_env_position", table, in_env)
    _partial_index("ix_webhooks_open", "webhooks", in_env, "circuit_opened_at IS NOT NULL")
    for columns, condition in (
        (["project_id", "env", "position", "id"], "env = 'test'"),
        (["project_id", "env", "source", "position", "id"], "source <> 'webhook'"),
    ):
        _partial_index("_".join(["ix_runs", *columns]), "runs", columns, condition)


def _partial_index(name: str, table: str, columns: list[str], condition: str) -> None:
    where = sa.text(condition)
    op.create_index(name, table, columns, sqlite_where=where, postgresql_where=where)

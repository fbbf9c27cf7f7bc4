"""Forms that were accepted, paused workflows, retried runs, and indexes for the console."""

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.columns import MOMENT, counters, index, required

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "submitted_forms",
        *required(digest=sa.LargeBinary, expires_at=MOMENT),
        sa.PrimaryKeyConstraint("digest", name="pk_submitted_forms"),
    )
    op.create_table(
        "old_followers",
        *required(project_id=sa.Uuid, seen_at=MOMENT),
        sa.PrimaryKeyConstraint("project_id", name="pk_old_followers"),
    )
    active = sa.Column("active", sa.Boolean, nullable=False, server_default=sa.true())
    op.add_column("workflows", active)
    op.add_column("runs", *counters("retries"))
    index("submitted_forms", "expires_at")
    index("audit_entries", "workspace_id", "target_id", "sequence")
    index("tenants", "project_id", "name")
    index("tenants", "project_id", "plan", "position", "id")
    index("api_keys", "project_id", "hint")
    retrying = "failures > 0 AND circuit_opened_at IS NULL"
    by_reason = ["project_id", "env", "reason", "position", "id"]
    for name, table, columns, condition in (
        ("ix_webhooks_retrying", "webhooks", ["project_id", "env", "position"], retrying),
        ("_".join(["ix_runs", *by_reason]), "runs", by_reason, "reason IS NOT NULL"),
    ):
        where = sa.text(condition)
        op.create_index(name, table, columns, sqlite_where=where, postgresql_where=where)

"""Forms that were accepted, paused workflows, retried runs, and indexes for the console."""

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.additions import Addition, NewColumn, NewIndex, add, new_columns
from tidegate._server.db.migrations.columns import MOMENT, counters, index, required

revision = "0009"
down_revision = "0008"

_RETRYING = "failures > 0 AND circuit_opened_at IS NULL"
ADDITIONS: list[Addition] = [
    NewColumn(
        "workflows", sa.Column("active", sa.Boolean, nullable=False, server_default=sa.true())
    ),
    *new_columns("runs", counters("retries")),
    NewIndex("audit_entries", ["workspace_id", "target_id", "sequence"]),
    NewIndex("tenants", ["project_id", "name"]),
    NewIndex("tenants", ["project_id", "plan", "position", "id"]),
    NewIndex("api_keys", ["project_id", "hint"]),
    NewIndex("webhooks", ["project_id", "env", "position"], _RETRYING, suffix="retrying"),
    NewIndex("runs", ["project_id", "env", "reason", "position", "id"], "reason IS NOT NULL"),
]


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
    index("submitted_forms", "expires_at")
    add(ADDITIONS)

"""The ledger of events, webhooks and their deliveries."""

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.columns import MOMENT, counters, index, optional, required

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _ledger()
    _webhooks()


def _ledger() -> None:
    op.create_table(
        "event_ledgers",
        *required(workspace_id=sa.Uuid, last_position=sa.BigInteger),
        *counters("pruned_position"),
        sa.PrimaryKeyConstraint("workspace_id", name="pk_event_ledgers"),
    )
    op.create_table(
        "events",
        *required(workspace_id=sa.Uuid, position=sa.BigInteger, project_id=sa.Uuid, id=sa.Uuid),
        *optional(tenant_id=sa.Uuid),
        *required(env=sa.Text, type=sa.Text, created_ms=sa.BigInteger, body=sa.LargeBinary),
        sa.PrimaryKeyConstraint("workspace_id", "position", name="pk_events"),
        sa.UniqueConstraint("project_id", "id", name="uq_events_project_id_id"),
    )
    for owner in ("project_id", "tenant_id"):
        index("events", owner, "position")
    op.create_table(
        "limit_notices",
        *required(project_id=sa.Uuid, env=sa.Text, subject_id=sa.Uuid, start_ms=sa.BigInteger),
        *required(limit_id=sa.Text, expires_ms=sa.BigInteger),
        sa.PrimaryKeyConstraint(
            "project_id", "env", "subject_id", "start_ms", "limit_id", name="pk_limit_notices"
        ),
    )
    index("limit_notices", "expires_ms")


def _webhooks() -> None:
    op.create_table(
        "webhooks",
        *required(id=sa.Uuid, workspace_id=sa.Uuid, project_id=sa.Uuid),
        *optional(tenant_id=sa.Uuid, event_types=sa.JSON),
        *required(env=sa.Text, url=sa.Text, active=sa.Boolean, secret=sa.Text, created_at=MOMENT),
        *optional(previous_secret=sa.Text, previous_expires_at=MOMENT, circuit_opened_at=MOMENT),
        *counters("position", "last_sequence", "pending", "failures", "turn"),
        sa.Column("next_sequence", sa.BigInteger, nullable=False, server_default="1"),
        *optional(due_ms=sa.BigInteger, lease=sa.Text),
        sa.PrimaryKeyConstraint("id", name="pk_webhooks"),
    )
    index("webhooks", "workspace_id", "position")
    index("webhooks", "project_id", "tenant_id")
    index("webhooks", "due_ms")
    op.create_table(
        "deliveries",
        *required(webhook_id=sa.Uuid, sequence=sa.BigInteger, workspace_id=sa.Uuid),
        *required(event_position=sa.BigInteger, status=sa.Text),
        sa.Column("attempts", sa.Text, nullable=False, server_default=""),
        sa.PrimaryKeyConstraint("webhook_id", "sequence", name="pk_deliveries"),
        sqlite_with_rowid=False,
    )
    index("deliveries", "workspace_id", "event_position")

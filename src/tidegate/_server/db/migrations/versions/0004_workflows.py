"""Workflows, their runs and each tenant's queue."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.columns import MOMENT, counters, index, optional, required

revision = "0004"
down_revision = "0003"

_OWNERS = ("workspace_id", "project_id", "tenant_id")


def upgrade() -> None:
    _workflows()
    _queues()
    _runs()


def _owners() -> list[sa.Column[Any]]:
    return required(**dict.fromkeys(_OWNERS, sa.Uuid), env=sa.Text)


def _workflows() -> None:
    op.create_table(
        "workflows",
        *required(id=sa.Uuid, queue_id=sa.Uuid),
        *_owners(),
        *counters("position"),
        *required(name=sa.Text, url=sa.Text, mode=sa.Text, on_limit=sa.Text, timezone=sa.Text),
        *optional(schedule=sa.Text, next_tick_ms=sa.BigInteger, event_types=sa.JSON),
        *required(secret=sa.Text, token_digest=sa.LargeBinary, created_at=MOMENT),
        *optional(previous_secret=sa.Text, previous_expires_at=MOMENT),
        sa.PrimaryKeyConstraint("id", name="pk_workflows"),
    )
    index("workflows", "next_tick_ms")
    for owner in _OWNERS:
        index("workflows", owner, "position")
    op.create_table(
        "deleted_workflows",
        *required(id=sa.Uuid),
        sa.PrimaryKeyConstraint("id", name="pk_deleted_workflows"),
    )


def _queues() -> None:
    op.create_table(
        "run_queues",
        *required(id=sa.Uuid),
        *_owners(),
        *counters("last_position", "waiting", "turn"),
        *optional(release_ms=sa.BigInteger, retry_ms=sa.BigInteger),
        *optional(due_ms=sa.BigInteger, lease=sa.Text),
        sa.PrimaryKeyConstraint("id", name="pk_run_queues"),
    )
    index("run_queues", "project_id", "tenant_id")
    index("run_queues", "due_ms")
    op.create_table(
        "run_refusals",
        *required(queue_id=sa.Uuid, minute_ms=sa.BigInteger),
        *_owners(),
        *counters("recorded", "unrecorded", "sync"),
        sa.PrimaryKeyConstraint("queue_id", "minute_ms", name="pk_run_refusals"),
    )
    for owner in _OWNERS:
        index("run_refusals", owner, "minute_ms")


def _runs() -> None:
    op.create_table(
        "runs",
        *required(id=sa.Uuid, queue_id=sa.Uuid, workflow_id=sa.Uuid),
        *_owners(),
        *required(position=sa.BigInteger, source=sa.Text, status=sa.Text),
        *optional(event_type=sa.Text, reason=sa.Text, stage=sa.Text),
        *required(place=sa.BigInteger, metered=sa.Boolean, created_ms=sa.BigInteger),
        *counters("calls", "failures"),
        *optional(started_ms=sa.BigInteger, finished_ms=sa.BigInteger),
        *optional(content_type=sa.Text, content_encoding=sa.Text),
        sa.Column("attempts", sa.Text, nullable=False, server_default=""),
        # Last, so that SQLite reads the rest of a row without it.
        *required(input=sa.LargeBinary),
        sa.PrimaryKeyConstraint("id", name="pk_runs"),
    )
    _partial_index("stage IS NOT NULL", "stage", "queue_id", "place")
    for owner in (*_OWNERS, "workflow_id"):
        index("runs", owner, "position", "id")
    for owner in _OWNERS:
        _partial_index("status <> 'succeeded'", owner, "status", "position", "id")


def _partial_index(condition: str, *columns: str) -> None:
    name, where = f"ix_runs_{'_'.join(columns)}", sa.text(condition)
    op.create_index(name, "runs", list(columns), sqlite_where=where, postgresql_where=where)

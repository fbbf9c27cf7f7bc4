"""Tenants' stored bytes, inputs that runs share, a bound on chains, and usage indexed by key."""

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.additions import Addition, NewIndex, add, new_columns
from tidegate._server.db.migrations.columns import counters, optional, required

revision = "0007"
down_revision = "0006"

_BY_KEY = ["project_id", "env", "span", "key_id", "minute"]
ADDITIONS: list[Addition] = [
    *new_columns("runs", optional(input_id=sa.Uuid, input_bytes=sa.Integer)),
    *new_columns("runs", optional(accepted_bytes=sa.Integer, refused_bytes=sa.Integer)),
    *new_columns("run_queues", counters("chain_minute_ms", "chain_starts")),
    *new_columns("run_refusals", counters("cut")),
    NewIndex("runs", ["input_id"], "input_id IS NOT NULL"),
    NewIndex("runs", ["tenant_id", "env", "accepted_bytes"], "accepted_bytes IS NOT NULL"),
    NewIndex("runs", ["tenant_id", "env", "refused_bytes"], "refused_bytes IS NOT NULL"),
    NewIndex("usage_rollups", _BY_KEY, "key_id <> ''"),
    NewIndex("usage_totals", _BY_KEY, "key_id <> ''"),
]


def upgrade() -> None:
    op.create_table(
        "stored_bytes",
        *required(tenant_id=sa.Uuid, env=sa.Text, kind=sa.Text, added=sa.BigInteger),
        *counters("freed"),
        sa.PrimaryKeyConstraint("tenant_id", "env", "kind", name="pk_stored_bytes"),
    )
    op.create_table(
        "run_inputs",
        *required(id=sa.Uuid, body=sa.LargeBinary),
        sa.PrimaryKeyConstraint("id", name="pk_run_inputs"),
    )
    add(ADDITIONS)

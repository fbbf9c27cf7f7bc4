"""Tenants' stored bytes, inputs that runs share, a bound on chains, and usage indexed by key."""

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.columns import counters, optional, required

revision = "0007"
down_revision = "0006"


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
    for table, columns in (
        ("runs", optional(input_id=sa.Uuid, input_bytes=sa.Integer)),
        ("runs", optional(accepted_bytes=sa.Integer, refused_bytes=sa.Integer)),
        ("run_queues", counters("chain_minute_ms", "chain_starts")),
        ("run_refusals", counters("cut")),
    ):
        for column in columns:
            op.add_column(table, column)
    _partial_index("runs", ["input_id"], "input_id IS NOT NULL")
    for size in ("accepted_bytes", "refused_bytes"):
        _partial_index("runs", ["tenant_id", "env", size], f"{size} IS NOT NULL")
    for table in ("usage_rollups", "usage_totals"):
        _partial_index(table, ["project_id", "env", "span", "key_id", "minute"], "key_id <> ''")


def _partial_index(table: str, columns: list[str], condition: str) -> None:
    name, where = "_".join(["ix", table, *columns]), sa.text(condition)
    op.create_index(name, table, columns, sqlite_where=where, postgresql_where=where)

"""Tenants' quotas and billing anchors, the books of quotas and credits, and grants."""

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.additions import add, new_columns
from tidegate._server.db.migrations.columns import MOMENT, counters, index, optional, required

revision = "0010"
down_revision = "0009"

ADDITIONS = [
    *new_columns("tenants", optional(quotas=sa.JSON, billing_anchor=MOMENT, billing=sa.JSON)),
    *new_columns("usage_rollups", counters("denied_units")),
]


def upgrade() -> None:
    add(ADDITIONS)
    owner = {"project_id": sa.Uuid, "env": sa.Text, "tenant_id": sa.Uuid, "unit": sa.Text}
    op.create_table(
        "quota_periods",
        *required(id=sa.LargeBinary, **owner, period=sa.Text),
        *required(period_start=sa.BigInteger, generation=sa.BigInteger, period_end=sa.BigInteger),
        *required(workspace_id=sa.Uuid, size=sa.BigInteger, sources=sa.Text),
        *required(used=sa.BigInteger, credits_used=sa.BigInteger, overage=sa.BigInteger),
        *required(notified_percent=sa.Integer),
        *optional(review_at=sa.BigInteger),
        sa.PrimaryKeyConstraint("id", name="pk_quota_periods"),
    )
    listed = ["project_id", "env", "period_start", "tenant_id", "unit", "period"]
    op.create_index("ix_quota_periods_listed", "quota_periods", listed)
    index("quota_periods", "tenant_id", "env", "period_start")
    index("quota_periods", "review_at")
    op.create_table(
        "credit_balances",
        *required(id=sa.LargeBinary, **owner, sources=sa.Text, exhausted_at=sa.BigInteger),
        sa.PrimaryKeyConstraint("id", name="pk_credit_balances"),
    )
    index("credit_balances", "project_id")
    op.create_table(
        "former_tenants",
        *required(id=sa.Uuid, project_id=sa.Uuid),
        *optional(external_id=sa.Text, billing=sa.JSON),
        *required(deleted_at=sa.BigInteger),
        sa.PrimaryKeyConstraint("id", name="pk_former_tenants"),
        sa.ForeignKeyConstraint(
            ["project_id"], ["projects.id"], name="fk_former_tenants_project_id", ondelete="CASCADE"
        ),
    )
    index("former_tenants", "project_id")
    op.create_table(
        "quota_postings",
        *required(writer_id=sa.Uuid, number=sa.BigInteger, posted_at=sa.BigInteger),
        sa.PrimaryKeyConstraint("writer_id", name="pk_quota_postings"),
    )
    op.create_table(
        "credit_grants",
        *required(tenant_id=sa.Uuid, id=sa.Text),
        *counters("position"),
        *required(env=sa.Text),
        *optional(unit=sa.Text),
        *required(amount=sa.BigInteger),
        *optional(note=sa.Text),
        *required(created_at=MOMENT),
        sa.PrimaryKeyConstraint("tenant_id", "id", name="pk_credit_grants"),
        sa.ForeignKeyConstraint(
            ["tenant_id"], ["tenants.id"], name="fk_credit_grants_tenant_id", ondelete="CASCADE"
        ),
    )
    index("credit_grants", "tenant_id", "position")

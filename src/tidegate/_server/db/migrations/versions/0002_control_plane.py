"""Policies, tenants, API keys, the audit log, the feed and usage."""

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.columns import MOMENT, counters, index, optional, required
from tidegate._server.db.migrations.limit_checks import add_limit_checks

revision = "0002"
down_revision = "0001"


def _owned_by(table: str, column: str, owner: str) -> sa.ForeignKeyConstraint:
    name = f"fk_{table}_{column}"
    return sa.ForeignKeyConstraint([column], [f"{owner}.id"], name, ondelete="CASCADE")


def upgrade() -> None:
    _logs()
    _tenants()
    _keys()
    _usage()
    add_limit_checks()


def _logs() -> None:
    op.create_table(
        "audit_entries",
        *required(workspace_id=sa.Uuid, sequence=sa.BigInteger),
        *required(at=sa.Text, actor=sa.Text, action=sa.Text),
        *optional(project_id=sa.Text),
        *required(target_id=sa.Text, details=sa.Text, hash=sa.Text),
        sa.PrimaryKeyConstraint("workspace_id", "sequence", name="pk_audit_entries"),
    )
    op.create_table(
        "feed_entries",
        *required(project_id=sa.Uuid, sequence=sa.BigInteger, kind=sa.Text, subject_id=sa.Uuid),
        sa.PrimaryKeyConstraint("project_id", "sequence", name="pk_feed_entries"),
    )


def _tenants() -> None:
    op.create_table(
        "policies",
        *required(project_id=sa.Uuid, document=sa.Text),
        sa.PrimaryKeyConstraint("project_id", name="pk_policies"),
        _owned_by("policies", "project_id", "projects"),
    )
    op.create_table(
        "tenants",
        *required(id=sa.Uuid, workspace_id=sa.Uuid, project_id=sa.Uuid),
        *counters("position"),
        *required(name=sa.Text),
        *optional(external_id=sa.Text, plan=sa.Text),
        *optional(limits=sa.JSON, caps=sa.JSON, workflows=sa.JSON),
        *required(disabled=sa.Boolean, created_at=MOMENT),
        sa.PrimaryKeyConstraint("id", name="pk_tenants"),
        _owned_by("tenants", "project_id", "projects"),
        sa.UniqueConstraint("project_id", "external_id", name="uq_tenants_project_id_external_id"),
    )
    for owner in ("workspace_id", "project_id"):
        index("tenants", owner, "position", "id")
    op.create_table(
        "tenant_clients",
        *required(tenant_id=sa.Uuid, client_id=sa.Text),
        *counters("position"),
        *required(created_at=MOMENT),
        sa.PrimaryKeyConstraint("tenant_id", "client_id", name="pk_tenant_clients"),
        _owned_by("tenant_clients", "tenant_id", "tenants"),
    )


def _keys() -> None:
    op.create_table(
        "api_keys",
        *required(id=sa.Uuid, workspace_id=sa.Uuid, project_id=sa.Uuid, tenant_id=sa.Uuid),
        *counters("position"),
        *required(env=sa.Text, kind=sa.Text, digest=sa.LargeBinary, hint=sa.Text),
        *optional(name=sa.Text, limits=sa.JSON, expires_at=MOMENT, revoked_at=MOMENT),
        *optional(previous_digest=sa.LargeBinary, previous_expires_at=MOMENT),
        *required(created_at=MOMENT),
        sa.PrimaryKeyConstraint("id", name="pk_api_keys"),
        _owned_by("api_keys", "tenant_id", "tenants"),
        sa.UniqueConstraint("digest", name="uq_api_keys_digest"),
        sa.UniqueConstraint("previous_digest", name="uq_api_keys_previous_digest"),
        sa.CheckConstraint("env IN ('live', 'test')", name="ck_api_keys_env"),
        sa.CheckConstraint(
            "kind = 'standard' OR (kind = 'partner' AND limits IS NULL)", name="ck_api_keys_kind"
        ),
    )
    for owner in ("workspace_id", "project_id", "tenant_id"):
        index("api_keys", owner, "position", "id")


def _usage() -> None:
    op.create_table(
        "usage_batches",
        *required(project_id=sa.Text, batch_id=sa.Text, minute=sa.BigInteger),
        sa.PrimaryKeyConstraint("project_id", "batch_id", name="pk_usage_batches"),
    )
    index("usage_batches", "minute")
    names = ("project_id", "env", "span", "tenant_id", "minute", "key_id", "route", "denied_by")
    op.create_table(
        "usage_rollups",
        *required(project_id=sa.Text, env=sa.Text, span=sa.Integer, tenant_id=sa.Text),
        *required(minute=sa.BigInteger, key_id=sa.Text, route=sa.Text, denied_by=sa.Text),
        *required(allowed=sa.BigInteger, denied=sa.BigInteger, units=sa.BigInteger),
        sa.PrimaryKeyConstraint(*names, name="pk_usage_rollups"),
        sqlite_with_rowid=False,
    )
    index("usage_rollups", "span", "minute")

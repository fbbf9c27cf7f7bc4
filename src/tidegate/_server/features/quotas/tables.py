"""The books have no foreign key, so they never wait for a change, and they outlive their tenant.

Times are Unix milliseconds. The unit of requests is the empty string. `sources` is JSON that
`figures.py` describes, and the figures beside it are worked out from it.
"""

from sqlalchemy import BigInteger, Column, ForeignKey, Index, Integer, LargeBinary, Table, Text

from tidegate._server.db.schema import Document, Id, Moment, metadata, position_column
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.workspaces.tables import projects

# A reset starts a new generation within a period, and a statement adds up a period's generations.
quota_periods = Table(
    "quota_periods",
    metadata,
    Column("id", LargeBinary, primary_key=True),  # A hash of the next seven columns.
    Column("project_id", Id, nullable=False),
    Column("env", Text, nullable=False),
    Column("tenant_id", Id, nullable=False),
    Column("unit", Text, nullable=False),
    Column("period", Text, nullable=False),
    Column("period_start", BigInteger, nullable=False),
    Column("generation", BigInteger, nullable=False),
    Column("period_end", BigInteger, nullable=False),
    Column("workspace_id", Id, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("sources", Text, nullable=False),
    Column("used", BigInteger, nullable=False),
    Column("credits_used", BigInteger, nullable=False),
    Column("overage", BigInteger, nullable=False),
    Column("notified_percent", Integer, nullable=False),
    Column("review_at", BigInteger, index=True),  # When to compare it with the store a last time.
    Index(
        "ix_quota_periods_listed",
        "project_id",
        "env",
        "period_start",
        "tenant_id",
        "unit",
        "period",
    ),
    Index(None, "tenant_id", "env", "period_start"),
)

credit_balances = Table(
    "credit_balances",
    metadata,
    Column("id", LargeBinary, primary_key=True),  # A hash of the next four columns.
    Column("project_id", Id, nullable=False, index=True),
    Column("env", Text, nullable=False),
    Column("tenant_id", Id, nullable=False),
    Column("unit", Text, nullable=False),
    Column("sources", Text, nullable=False),
    Column("exhausted_at", BigInteger, nullable=False),  # The sum of grants that last ran out.
)

# What statements need to know of a tenant that was deleted.
former_tenants = Table(
    "former_tenants",
    metadata,
    Column("id", Id, primary_key=True),
    Column("project_id", Id, ForeignKey(projects.c.id, ondelete="CASCADE"), nullable=False),
    Column("external_id", Text),
    Column("billing", Document),
    Column("deleted_at", BigInteger, nullable=False),
    Index(None, "project_id"),
)

# The last posting of each worker, so that one whose commit was not confirmed can be sent again.
quota_postings = Table(
    "quota_postings",
    metadata,
    Column("writer_id", Id, primary_key=True),
    Column("number", BigInteger, nullable=False),
    Column("posted_at", BigInteger, nullable=False),
)

credit_grants = Table(
    "credit_grants",
    metadata,
    Column("tenant_id", Id, ForeignKey(tenants.c.id, ondelete="CASCADE"), primary_key=True),
    Column("id", Text, primary_key=True),
    position_column(),
    Column("env", Text, nullable=False),
    Column("unit", Text),
    Column("amount", BigInteger, nullable=False),
    Column("note", Text),
    Column("created_at", Moment, nullable=False),
    Index(None, "tenant_id", "position"),
)

"""Defines the tables for tenants and their clients."""

from sqlalchemy import Boolean, Column, ForeignKey, Index, Table, Text, UniqueConstraint

from tidegate._server.db.schema import Document, Id, Moment, metadata, position_column
from tidegate._server.features.workspaces.tables import projects

tenants = Table(
    "tenants",
    metadata,
    Column("id", Id, primary_key=True),
    Column("workspace_id", Id, nullable=False),
    Column("project_id", Id, ForeignKey(projects.c.id, ondelete="CASCADE"), nullable=False),
    position_column(),
    Column("name", Text, nullable=False),
    Column("external_id", Text),
    Column("plan", Text),
    Column("limits", Document),
    Column("caps", Document),
    Column("workflows", Document),
    Column("disabled", Boolean, nullable=False),
    Column("created_at", Moment, nullable=False),
    Column("metadata", Document),
    Column("boost", Document),
    Column("quotas", Document),
    Column("billing_anchor", Moment),
    Column("billing", Document),  # See `billing.py`.
    UniqueConstraint("project_id", "external_id"),
    Index(None, "workspace_id", "position", "id"),
    Index(None, "project_id", "name"),
    Index(None, "project_id", "plan", "position", "id"),
    # With the texts, a search reads only this index.
    Index("ix_tenants_searched", "project_id", "position", "id", "name", "external_id"),
)

tenant_clients = Table(
    "tenant_clients",
    metadata,
    Column("tenant_id", Id, ForeignKey(tenants.c.id, ondelete="CASCADE"), primary_key=True),
    Column("client_id", Text, primary_key=True),
    position_column(),
    Column("created_at", Moment, nullable=False),
)

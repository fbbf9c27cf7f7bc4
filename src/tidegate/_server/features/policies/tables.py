"""Defines the table for policies."""

from sqlalchemy import Column, ForeignKey, Table, Text

from tidegate._server.db.schema import Id, metadata
from tidegate._server.features.workspaces.tables import projects

# A project with no row has the built-in policy. The document is text, which keeps the plans' order.
policies = Table(
    "policies",
    metadata,
    Column("project_id", Id, ForeignKey(projects.c.id, ondelete="CASCADE"), primary_key=True),
    Column("document", Text, nullable=False),
)

"""Defines the table for the feed's entries."""

from sqlalchemy import BigInteger, Column, Table, Text

from tidegate._server.db.schema import Id, metadata

# An entry only names what changed: the feed sends its present state. Numbers are given under the
# workspace's lock, so they have no gaps and follow commit order.
feed_entries = Table(
    "feed_entries",
    metadata,
    Column("project_id", Id, primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("subject_id", Id, nullable=False),
)

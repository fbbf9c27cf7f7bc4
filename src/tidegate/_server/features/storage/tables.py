"""Defines the table that counts each tenant's stored bytes.

A row is added to only under the lock of what it counts: a queue's row, or the ledger's lock.
"""

from sqlalchemy import BigInteger, Column, Table, Text

from tidegate._server.db.schema import Id, metadata

# A tenant holds at most `added - freed`. A recount sets `freed`, and so needs no lock.
stored_bytes = Table(
    "stored_bytes",
    metadata,
    Column("tenant_id", Id, primary_key=True),
    Column("env", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("added", BigInteger, nullable=False),
    Column("freed", BigInteger, nullable=False, server_default="0"),
)

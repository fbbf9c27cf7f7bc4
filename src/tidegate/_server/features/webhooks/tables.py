"""Defines the tables of webhooks and deliveries.

Apart from leases and retention, rows are written only under `lock_ledger`. They have no foreign
key. A deleted webhook's deliveries stay, unseen, until retention removes them.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    ScalarSelect,
    Select,
    Table,
    Text,
    func,
    select,
    text,
)

from tidegate._server.db.schema import Document, Id, Moment, metadata, position_column
from tidegate._server.features.events.tables import events
from tidegate._server.outbound.leases import lease_columns

TOPIC = "webhooks"
"""The wake-up topic that tells a worker that a row of `webhooks` is due."""

_OPEN = text("circuit_opened_at IS NOT NULL")
# Spelled out, because a partial index is not used for a bound parameter.
RETRYING = text("failures > 0 AND circuit_opened_at IS NULL")

# The registration is leased, not the delivery, so that no worker can overtake another.
webhooks = Table(
    "webhooks",
    metadata,
    Column("id", Id, primary_key=True),
    Column("workspace_id", Id, nullable=False),
    Column("project_id", Id, nullable=False),
    Column("tenant_id", Id),
    position_column(),
    Column("env", Text, nullable=False),
    Column("url", Text, nullable=False),
    Column("event_types", Document),
    Column("active", Boolean, nullable=False),
    Column("secret", Text, nullable=False),
    Column("previous_secret", Text),
    Column("previous_expires_at", Moment),
    Column("circuit_opened_at", Moment),
    Column("created_at", Moment, nullable=False),
    Column("last_sequence", BigInteger, nullable=False, server_default="0"),
    # No delivery before this one is pending.
    Column("next_sequence", BigInteger, nullable=False, server_default="1"),
    Column("pending", BigInteger, nullable=False, server_default="0"),
    # The failed attempts at the oldest pending delivery, since its schedule last began.
    Column("failures", BigInteger, nullable=False, server_default="0"),
    # Raised by whatever makes the result of an attempt under way out of date.
    Column("turn", BigInteger, nullable=False, server_default="0"),
    *lease_columns(),
    Index(None, "workspace_id", "position"),
    Index(None, "project_id", "tenant_id"),
    Index(None, "project_id", "env", "position"),
    *(
        Index(name, "project_id", "env", "position", sqlite_where=where, postgresql_where=where)
        for name, where in (("ix_webhooks_open", _OPEN), ("ix_webhooks_retrying", RETRYING))
    ),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("webhook_id", Id, primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("workspace_id", Id, nullable=False),
    Column("event_position", BigInteger, nullable=False),
    Column("status", Text, nullable=False),
    # A line of JSON for each, so that recording one reads nothing.
    Column("attempts", Text, nullable=False, server_default=""),
    Index(None, "workspace_id", "event_position"),
    sqlite_with_rowid=False,
)


def of_event(column: str) -> ScalarSelect[Any]:
    """Selects a column of a delivery's event.

    Unlike a join, it is a look-up under any statistics.
    """
    return (
        select(events.c[column])
        .where(events.c.workspace_id == deliveries.c.workspace_id)
        .where(events.c.position == deliveries.c.event_position)
        .scalar_subquery()
    )


def oldest_pending() -> Select[int]:
    """Selects the sequence of a webhook's oldest pending delivery."""
    return select(func.min(deliveries.c.sequence)).where(
        deliveries.c.webhook_id == webhooks.c.id,
        deliveries.c.sequence >= webhooks.c.next_sequence,
        deliveries.c.status == "pending",
    )

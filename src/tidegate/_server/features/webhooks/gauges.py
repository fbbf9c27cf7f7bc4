"""Reads the webhooks' gauges for `/metrics`."""

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from sqlalchemy import func, select

from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.features.webhooks.tables import deliveries, of_event, webhooks


async def webhook_gauges(database: Database, clock: Clock) -> list[Metric]:
    oldest = (
        select(of_event("created_ms"))
        .where(deliveries.c.webhook_id == webhooks.c.id, deliveries.c.status == "pending")
        .where(deliveries.c.sequence >= webhooks.c.next_sequence)
        .order_by(deliveries.c.sequence)
        .limit(1)
        .scalar_subquery()
    )
    is_open = webhooks.c.circuit_opened_at.is_not(None)
    query = select(is_open, func.count(), func.sum(webhooks.c.pending), func.min(oldest))
    waiting = query.where(webhooks.c.active, webhooks.c.pending > 0).group_by(is_open)
    async with database.read() as connection:
        found = {bool(row[0]): row[1:] for row in await connection.execute(waiting)}

    names = {
        "tidegate_webhooks_behind": "Active registrations with a pending delivery.",
        "tidegate_webhook_backlog": "Their pending deliveries.",
        "tidegate_webhook_backlog_age_seconds": "The age of the oldest of those.",
    }
    gauges = [GaugeMetricFamily(name, text, labels=["circuit"]) for name, text in names.items()]
    now = clock()
    for circuit in ("closed", "open"):
        count, pending, since = found.get(circuit == "open", (0, 0, now))
        for gauge, value in zip(gauges, (count, pending, (now - since) / 1000), strict=True):
            gauge.add_metric([circuit], float(value))
    return [*gauges]

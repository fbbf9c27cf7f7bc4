"""Turns events into deliveries, in the events' own transaction."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam, case, func, select, union_all
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.events import OWN_TYPES
from tidegate._counters.clock import Clock
from tidegate._server.features.events.ledger import Event
from tidegate._server.features.webhooks.tables import TOPIC, deliveries, webhooks
from tidegate._server.outbound.wakeups import Wakeups

_c = webhooks.c
_OF_PROJECTS = select(
    *_c["id", "project_id", "tenant_id", "env", "event_types", "last_sequence"],
    (_c.due_ms.is_(None) & _c.circuit_opened_at.is_(None)).label("is_idle"),
).where(_c.project_id.in_(bindparam("projects", expanding=True)), _c.active)
_LISTENING = union_all(
    _OF_PROJECTS.where(_c.tenant_id.in_(bindparam("tenants", expanding=True))),
    _OF_PROJECTS.where(_c.tenant_id.is_(None)),
)
_GROW = (
    webhooks.update()
    .where(_c.id == bindparam("webhook"))
    .values(
        last_sequence=_c.last_sequence + bindparam("added"),
        pending=_c.pending + bindparam("added"),
        due_ms=case((_c.circuit_opened_at.is_(None), func.coalesce(_c.due_ms, bindparam("now")))),
    )
)


async def fan_out(
    wakeups: Wakeups,
    clock: Clock,
    connection: AsyncConnection,
    workspace_id: str,
    new: Sequence[Event],
) -> None:
    """Adds a delivery of each new event for each webhook that wants it.

    It is a hook on the ledger, whose lock makes sequences gapless and in the ledger's order.
    """
    owners = {
        "projects": list({event.project_id for event in new}),
        "tenants": list({event.tenant_id for event in new} - {None}),
    }
    listening: defaultdict[tuple[str, str | None, str], list[Any]] = defaultdict(list)
    for row in await connection.execute(_LISTENING, owners):
        listening[row.project_id, row.tenant_id, row.env].append(row)

    added, made, wakes = Counter[str](), [], False
    for event in new:
        for tenant_id in {event.tenant_id, None}:
            for row in listening[event.project_id, tenant_id, event.env]:
                if wants(row.event_types, event.type):
                    added[row.id] += 1
                    wakes = wakes or row.is_idle
                    made.append(
                        {
                            "webhook_id": row.id,
                            "sequence": row.last_sequence + added[row.id],
                            "workspace_id": workspace_id,
                            "event_position": event.position,
                            "status": "pending",
                        }
                    )
    if made:
        now = clock()
        await connection.execute(deliveries.insert(), made)
        grown = [{"webhook": each, "added": count, "now": now} for each, count in added.items()]
        await connection.execute(_GROW, grown)
    if wakes:
        wakeups.wake_after_commit(connection, TOPIC)


def wants(event_types: Sequence[str] | None, type: str) -> bool:
    return type in event_types if event_types else type not in OWN_TYPES

"""Turns events into deliveries, in the events' own transaction."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import bindparam, case, func, select, union_all
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.events import OWN_TYPES
from tidegate._counters.clock import Clock
from tidegate._server.features.events.ledger import Event
from tidegate._server.features.events.tables import events
from tidegate._server.features.storage.service import Owner, StorageBound
from tidegate._server.features.storage.tables import stored_bytes
from tidegate._server.features.webhooks.tables import TOPIC, deliveries, webhooks
from tidegate._server.outbound.wakeups import Wakeups
from tidegate._server.time_sharing import in_steps

_c = webhooks.c
_OF_PROJECTS = select(
    *_c["id", "project_id", "tenant_id", "env", "event_types", "last_sequence"],
    (_c.due_ms.is_(None) & _c.circuit_opened_at.is_(None)).label("is_idle"),
).where(_c.project_id.in_(bindparam("projects", expanding=True)), _c.active)
_LISTENING = union_all(
    _OF_PROJECTS.where(_c.tenant_id.in_(bindparam("tenants", expanding=True))),
    _OF_PROJECTS.where(_c.tenant_id.is_(None)),
)
GROW_BACKLOG = (
    webhooks.update()
    .where(_c.id == bindparam("webhook"))
    .values(
        last_sequence=_c.last_sequence + bindparam("added"),
        pending=_c.pending + bindparam("added"),
        due_ms=case((_c.circuit_opened_at.is_(None), func.coalesce(_c.due_ms, bindparam("now")))),
    )
)


def undelivered_bound(max_bytes: int) -> StorageBound:
    """Returns the bound on a tenant's events that some webhook has yet to receive."""
    d, e = deliveries.c, events.c
    has_webhook = select(_c.id).where(_c.id == d.webhook_id).exists()
    is_waiting = select(d.sequence).where(
        d.workspace_id == e.workspace_id, d.event_position == e.position, d.status == "pending"
    )
    actual = select(func.sum(func.length(e.body))).where(
        e.tenant_id == stored_bytes.c.tenant_id,
        e.env == stored_bytes.c.env,
        is_waiting.where(has_webhook).exists(),
    )
    return StorageBound("undelivered events", max_bytes, actual.scalar_subquery())


async def fan_out(
    wakeups: Wakeups,
    undelivered: StorageBound,
    clock: Clock,
    connection: AsyncConnection,
    workspace_id: str,
    new: Sequence[Event],
) -> None:
    """Adds a delivery of each new event for each webhook that wants it, in short steps.

    It is a hook on the ledger, whose lock makes sequences gapless and in the ledger's order.
    """
    owners = {
        "projects": list({event.project_id for event in new}),
        "tenants": list({event.tenant_id for event in new} - {None}),
    }
    types = {event.type for event in new}
    listening: defaultdict[tuple[str | None, ...], list[Any]] = defaultdict(list)
    async for rows in in_steps(await connection.execute(_LISTENING, owners)):
        for row in rows:
            for type in filter(partial(wants, row.event_types), types):
                listening[row.project_id, row.tenant_id, row.env, type].append(row)
    added, sizes, idle = Counter[str](), Counter[Owner](), set()

    def made() -> Iterator[dict[str, Any]]:
        for event in new:
            rows = [
                row
                for tenant_id in {event.tenant_id, None}
                for row in listening[event.project_id, tenant_id, event.env, event.type]
            ]
            if rows and event.tenant_id:
                sizes[event.tenant_id, event.env] += len(event.body)
            for row in rows:
                added[row.id] += 1
                if row.is_idle:
                    idle.add(row.id)
                yield {
                    "webhook_id": row.id,
                    "sequence": row.last_sequence + added[row.id],
                    "workspace_id": workspace_id,
                    "event_position": event.position,
                    "status": "pending",
                }

    async for step in in_steps(made()):
        await connection.execute(deliveries.insert(), step)
    now = clock()
    async for counts in in_steps(added.items()):
        grown = [{"webhook": each, "added": count, "now": now} for each, count in counts]
        await connection.execute(GROW_BACKLOG, grown)
    await undelivered.add(connection, sizes)
    if idle:
        wakeups.wake_after_commit(connection, TOPIC)


def wants(event_types: Sequence[str] | None, type: str) -> bool:
    return type in event_types if event_types else type not in OWN_TYPES

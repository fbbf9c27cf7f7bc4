"""Removes old events with their deliveries, but never one that a backlog still needs.

What a deleted webhook or project left may be millions of rows, so that is removed here too.
"""

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.removal import delete_in_steps, delete_orphans
from tidegate._server.features.events.tables import event_ledgers, events, limit_notices
from tidegate._server.features.webhooks.tables import deliveries, webhooks
from tidegate._server.features.workspaces.tables import projects

EVENT_RETENTION_DAYS = 30
PRUNE_SECONDS = 600
# Transactions are kept short, since the workspace's publishers wait for them.
_EVENTS_PER_STEP = 200
_SMALL_ROWS_PER_STEP = 5_000
_DAY_MS = 86_400_000


async def prune(database: Database, clock: Clock) -> None:
    await delete_orphans(database, deliveries.c.webhook_id, webhooks, _SMALL_ROWS_PER_STEP)
    await delete_orphans(database, events.c.project_id, projects, _EVENTS_PER_STEP)
    await delete_orphans(database, limit_notices.c.project_id, projects, _SMALL_ROWS_PER_STEP)
    oldest_kept = clock() - EVENT_RETENTION_DAYS * _DAY_MS
    first_event = select(events.c.created_ms).filter_by(workspace_id=event_ledgers.c.workspace_id)
    first_ms = first_event.order_by(events.c.position).limit(1).scalar_subquery()
    async with database.read() as connection:
        aged = select(event_ledgers.c.workspace_id).where(first_ms < oldest_kept)
        workspace_ids = (await connection.scalars(aged)).all()
    for workspace_id in workspace_ids:
        after: int | None = 0
        while after is not None:
            async with database.write() as connection:
                after = await _prune_some(connection, workspace_id, after, oldest_kept)

    expired = limit_notices.c.expires_ms < clock()
    await delete_in_steps(database, limit_notices, expired, _SMALL_ROWS_PER_STEP)


async def _prune_some(
    connection: AsyncConnection, workspace_id: str, after: int, oldest_kept: int
) -> int | None:
    """Removes some old events. Returns the position to go on from, or None at the end."""
    await lock_ledger(connection, workspace_id)
    own, d = events.c.workspace_id == workspace_id, deliveries.c
    ahead = select(*events.c["position", "created_ms"]).where(own, events.c.position > after)
    rows = await connection.execute(ahead.order_by(events.c.position).limit(_EVENTS_PER_STEP))
    old = [position for position, created_ms in rows if created_ms < oldest_kept]
    if not old:
        return None
    theirs = (d.workspace_id == workspace_id) & d.event_position.in_(old)
    # One that was skipped behind a pending one stays too, so a redelivery has no gap.
    first_needed = select(webhooks.c.next_sequence).where(webhooks.c.id == d.webhook_id)
    is_drained = select(webhooks.c.pending == 0).where(webhooks.c.id == d.webhook_id)
    is_done = (d.sequence < first_needed.scalar_subquery()) | is_drained.scalar_subquery()
    await connection.execute(deliveries.delete().where(theirs, is_done))
    needed = await connection.scalars(select(d.event_position).where(theirs).distinct())
    if free := set(old).difference(needed):
        await connection.execute(events.delete().where(own, events.c.position.in_(free)))
        mark = event_ledgers.update().filter_by(workspace_id=workspace_id)
        await connection.execute(
            mark.where(event_ledgers.c.pruned_position < max(free)), {"pruned_position": max(free)}
        )
    return int(old[-1]) if len(old) == _EVENTS_PER_STEP else None

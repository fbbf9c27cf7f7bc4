"""Starts the runs that events and schedules trigger."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.schema import moment
from tidegate._server.features.events.ledger import Event
from tidegate._server.features.workflows.calls import may_start_runs
from tidegate._server.features.workflows.run_request import Input, RunRequest
from tidegate._server.features.workflows.schedules import next_tick_ms
from tidegate._server.features.workflows.starter import RunStarter
from tidegate._server.features.workflows.tables import workflows

SCHEDULE_POLL_SECONDS = 1.0
# In short transactions, since the workspace's publishers wait for them.
_TICKS_PER_STEP = 50

_c = workflows.c
_LISTENING = (
    select(*_c["id", "queue_id", "project_id", "tenant_id", "env", "event_types"])
    .where(_c.tenant_id.in_(bindparam("tenants", expanding=True)), _c.event_types.is_not(None))
    .order_by(_c.position)
)
_IS_DUE = _c.next_tick_ms <= bindparam("now")
_DUE = select(*_c["workspace_id", "id"]).where(_IS_DUE).order_by(_c.next_tick_ms)
_ADVANCE = workflows.update().where(_c.id == bindparam("workflow"))


async def start_for_events(
    starter: RunStarter, connection: AsyncConnection, _workspace_id: str, new: Sequence[Event]
) -> None:
    """Starts a run of each workflow that listens for one of the new events.

    It is a hook on the ledger. It may append events, so it comes after the hooks that keep order.
    """
    events = [event for event in new if event.tenant_id and may_start_runs(event)]
    if not events:
        return
    listening: defaultdict[tuple[str | None, ...], list[Any]] = defaultdict(list)
    tenants = list({event.tenant_id for event in events})
    for row in await connection.execute(_LISTENING, {"tenants": tenants}):
        for event_type in row.event_types:
            listening[row.project_id, row.tenant_id, row.env, event_type].append(row)
    requests = [
        RunRequest(
            workflow_id=row.id,
            queue_id=row.queue_id,
            source="event",
            input=Input(event.body),
            event_type=event.type,
        )
        for event in events
        for row in listening[event.project_id, event.tenant_id, event.env, event.type]
    ]
    await starter.start_in_transaction(connection, requests)


class CronScheduler:
    """Starts the runs of scheduled workflows.

    A tick's run and the move to the next tick are one transaction, so only one node makes them.
    """

    def __init__(self, database: Database, starter: RunStarter, clock: Clock) -> None:
        self._database = database
        self._starter = starter
        self._clock = clock

    async def start_due(self) -> None:
        while True:
            async with self._database.read() as connection:
                due = await connection.execute(_DUE.limit(_TICKS_PER_STEP), {"now": self._clock()})
            by_workspace: defaultdict[str, list[str]] = defaultdict(list)
            for workspace_id, workflow_id in due:
                by_workspace[workspace_id].append(workflow_id)
            if not by_workspace:
                return
            for workspace_id, ids in by_workspace.items():
                async with self._database.write() as connection:
                    await lock_ledger(connection, workspace_id)
                    await self._tick(connection, ids)

    async def _tick(self, connection: AsyncConnection, ids: Sequence[str]) -> None:
        now, moves, requests = self._clock(), [], []
        still_due = select(workflows).where(_c.id.in_(ids), _IS_DUE).order_by(_c.position)
        for row in await connection.execute(still_due, {"now": now}):
            following = next_tick_ms(row.schedule, row.timezone, now)
            tick = {
                "workflow_id": row.id,
                "scheduled_at": moment(row.next_tick_ms),
                # After downtime, this one run stands for every tick since `scheduled_at`.
                "missed_ticks": next_tick_ms(row.schedule, row.timezone, row.next_tick_ms)
                != following,
            }
            moves.append({"workflow": row.id, "next_tick_ms": following})
            input = Input(msgspec.json.encode(tick))
            requests.append(
                RunRequest(
                    workflow_id=row.id, queue_id=row.queue_id, source="schedule", input=input
                )
            )
        if moves:
            await connection.execute(_ADVANCE, moves)
            await self._starter.start_in_transaction(connection, requests)

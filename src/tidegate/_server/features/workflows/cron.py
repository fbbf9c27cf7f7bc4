"""Starts the runs that schedules trigger."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
from sqlalchemy import bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.schema import moment
from tidegate._server.features.workflows.run_request import Input, RunRequest
from tidegate._server.features.workflows.schedules import next_tick_ms
from tidegate._server.features.workflows.starter import RunStarter
from tidegate._server.features.workflows.tables import workflows
from tidegate._server.time_sharing import take_turn

SCHEDULE_POLL_SECONDS = 1.0
# Transactions are kept short, since the workspace's publishers wait for them.
_TICKS_PER_STEP = 50

_c = workflows.c
_IS_DUE = _c.next_tick_ms <= bindparam("now")
_DUE = select(*_c["workspace_id", "id"]).where(_IS_DUE).order_by(_c.next_tick_ms)
_ADVANCE = workflows.update().where(_c.id == bindparam("workflow"))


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
            await take_turn()  # A rare schedule takes milliseconds to search.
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

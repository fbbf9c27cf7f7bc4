"""Chooses which of a queue's async runs are called next.

One transaction records the calls that ended, and marks the next runs as running.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import bindparam, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_ledger
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.webhooks.attempts import attempt_line
from tidegate._server.features.workflows.budgets import Budgets, budget_of
from tidegate._server.features.workflows.calls import CALLS, Call, CallResult, record_results
from tidegate._server.features.workflows.queues import Queue, Queues, in_stage, lock_queue
from tidegate._server.features.workflows.tables import runs
from tidegate._server.outbound.leases import Lease
from tidegate._server.outbound.sender import HttpResult

INTERRUPTED_MESSAGE = "The server stopped before it had recorded the result."

_r = runs.c
_FIRST_READY = select(_r.id).where(in_stage("ready")).order_by(_r.place).limit(bindparam("most"))
_NEXT_CALLS = CALLS.where(_r.id.in_(_FIRST_READY.correlate(None))).order_by(_r.place)
_THESE = _r.id.in_(bindparam("ids", expanding=True))
_BEGIN = (
    runs.update()
    .where(_THESE)
    .values(
        status="running",
        stage="calling",
        calls=_r.calls + 1,
        started_ms=func.coalesce(_r.started_ms, bindparam("now")),
    )
)
_CALLING = select(*_r["id", "calls"]).where(in_stage("calling"))
_REQUEUE = (
    runs.update()
    .where(_r.id == bindparam("run"))
    .values(status="queued", stage="ready", attempts=_r.attempts + bindparam("line"))
)
_RETRY_DUE = (
    runs.update()
    .where(in_stage("retrying"), _r.place <= bindparam("now"))
    .values(stage="ready", place=_r.position)
)
_FIRST_RETRY = select(_r.place).where(in_stage("retrying")).order_by(_r.place).limit(1)


class ScheduleRequest(NamedTuple):
    """Tells the scheduler what a queue's consumer has finished, and how much more it can take."""

    lease: Lease
    workspace_id: str
    results: Sequence[CallResult]
    in_flight: Collection[str]
    """The runs whose calls have not ended."""
    max_calls: int
    """How many more to take. With none, and none under way, the lease is given up."""
    recovers: bool
    """Whether runs may be marked as called that nobody is calling."""


class RunScheduler:
    """Schedules the async runs of leased queues."""

    def __init__(
        self, database: Database, queues: Queues, budgets: Budgets, ledger: Ledger
    ) -> None:
        self._database = database
        self._queues = queues
        self._budgets = budgets
        self._ledger = ledger

    async def schedule(self, request: ScheduleRequest) -> tuple[Queue, list[Call]] | None:
        """Returns the queue and the calls to make, or None if the lease is no longer held."""
        async with self._database.write() as connection:
            if any(result.ends_in_failure for result in request.results):
                await lock_ledger(connection, request.workspace_id)
            queue = await lock_queue(connection, request.lease.row_id)
            if queue is None or queue.lease != request.lease.token:
                return None
            before, now = replace(queue), self._queues.clock()
            failures = await record_results(connection, queue, request.results, now)
            if request.recovers:
                await _requeue_lost(connection, queue, request.in_flight, now)
            await self._make_ready(connection, queue, request.results, now)
            calls = (
                await _begin_calls(connection, queue, request.max_calls, now)
                if request.max_calls
                else []
            )
            is_done = not (calls or request.in_flight)
            if is_done:
                queue.lease = queue.due_ms = None
            if queue != before:
                await self._queues.store(
                    connection, queue, has_work=is_done and not request.max_calls
                )
            # Last, since these events may start runs in this same queue.
            await self._ledger.append(connection, request.workspace_id, failures)
        return None if is_done else (queue, calls)

    async def _make_ready(
        self, connection: AsyncConnection, queue: Queue, results: Sequence[CallResult], now: int
    ) -> None:
        retries = (queue.retry_ms, *(result.retry_ms for result in results))
        queue.retry_ms = min((ms for ms in retries if ms is not None), default=None)
        if queue.retry_ms is not None and queue.retry_ms <= now:
            await connection.execute(_RETRY_DUE, {"queue": queue.id, "now": now})
            queue.retry_ms = await connection.scalar(_FIRST_RETRY, {"queue": queue.id})
        if queue.release_ms is not None and queue.release_ms <= now:
            await self._budgets.release(connection, queue, await budget_of(connection, queue))


async def _requeue_lost(
    connection: AsyncConnection, queue: Queue, in_flight: Collection[str], now: int
) -> None:
    """Requeues the calls that were interrupted. They go first, and use up no retry."""
    lost = [
        {"run": row.id, "line": attempt_line(HttpResult(now, error=INTERRUPTED_MESSAGE), row.calls)}
        for row in await connection.execute(_CALLING, {"queue": queue.id})
        if row.id not in in_flight
    ]
    if lost:
        await connection.execute(_REQUEUE, lost)


async def _begin_calls(
    connection: AsyncConnection, queue: Queue, max_calls: int, now: int
) -> list[Call]:
    found = await connection.execute(_NEXT_CALLS, {"queue": queue.id, "most": max_calls})
    if calls := [Call._make(row) for row in found]:
        await connection.execute(_BEGIN, {"ids": [call.run_id for call in calls], "now": now})
    return calls

"""What follows from a budget's denials: failed runs, their count, and events."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._core.refusals import refusal
from tidegate._core.usage import MINUTE_MS
from tidegate._server.db.engines import lock_ledger, upsert
from tidegate._server.features.events.ledger import Event, Ledger
from tidegate._server.features.events.limit_notices import Denial, report_denials
from tidegate._server.features.workflows.failures import failure_event
from tidegate._server.features.workflows.queues import Queue, Queues, lock_queue
from tidegate._server.features.workflows.starts import Start
from tidegate._server.features.workflows.tables import run_refusals, runs, workflows

RECORDED_REFUSALS_PER_MINUTE = 1_000

_COUNTS = ("recorded", "unrecorded", "sync")


def refusal_of(start: Start) -> TidegateError:
    """The 429, or the 503 of a counter store that fails under `closed`."""
    assert start.verdict is not None
    error = refusal(start.verdict, "tenant")
    if start.is_recorded or start.is_retry:
        error.details["runId"] = error.headers["X-Run-Id"] = start.run_id
    elif start.budget == "async":
        error.details["runId"] = None
    return error


class Refusals:
    def __init__(self, queues: Queues, ledger: Ledger) -> None:
        self._queues = queues
        self._ledger = ledger

    async def record(
        self, connection: AsyncConnection, queue_id: str, denied: Sequence[Start]
    ) -> Sequence[Start]:
        """For starts whose verdict is a denial, deferred ones included."""
        workspace_id = denied[0].workflow.workspace_id
        await lock_ledger(connection, workspace_id)
        if (queue := await lock_queue(connection, queue_id)) is None:
            return denied
        refused = [start for start in denied if start.stage is None and not start.is_retry]
        failures = await self._keep(connection, queue, refused) if refused else []
        # Last, since these events may start runs in this same queue.
        now, limits = self._queues.clock(), dict.fromkeys(start.denied_by for start in denied)
        denials = [Denial(now, queue.tenant_id, None, each.id, each) for each in limits if each]
        await report_denials(
            self._ledger, connection, workspace_id, queue.project_id, queue.env, denials
        )
        await self._ledger.append(connection, workspace_id, failures)
        return denied

    async def _keep(
        self, connection: AsyncConnection, queue: Queue, refused: Sequence[Start]
    ) -> list[Event]:
        now = self._queues.clock()
        minute = {"queue_id": queue.id, "minute_ms": now - now % MINUTE_MS}
        recorded = await connection.scalar(select(run_refusals.c.recorded).filter_by(**minute))
        queued = [start for start in refused if start.budget == "async"]
        kept = queued[: max(RECORDED_REFUSALS_PER_MINUTE - (recorded or 0), 0)]
        if kept:  # A workflow may have been deleted since its run was judged.
            theirs = workflows.c.id.in_({start.workflow_id for start in kept})
            left = set(await connection.scalars(select(workflows.c.id).where(theirs)))
            kept = [start for start in kept if start.workflow_id in left]

        rows, failures = [], []
        for start in kept:
            start.is_recorded, reason = True, refusal_of(start).code
            row = start.row(queue, self._queues.next_position(queue), now)
            rows.append(row | {"status": "failed", "reason": reason, "finished_ms": now})
            failures.append(failure_event(queue, start, start.workflow.name, reason))
        if rows:
            await connection.execute(runs.insert(), rows)
            await self._queues.store(connection, queue)

        numbers = (len(kept), len(queued) - len(kept), len(refused) - len(queued))
        counts = dict(zip(_COUNTS, numbers, strict=True))
        insert = upsert(connection, run_refusals).values(queue.owners | minute | counts)
        sums = {name: run_refusals.c[name] + count for name, count in counts.items()}
        await connection.execute(insert.on_conflict_do_update(index_elements=[*minute], set_=sums))
        return failures

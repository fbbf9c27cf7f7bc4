"""Records the runs that a budget refuses, and builds their errors."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._core.usage import MINUTE_MS
from tidegate._core.verdict import refusal_for
from tidegate._server.db.engines import lock_ledger, upsert
from tidegate._server.features.events.ledger import Event, Ledger
from tidegate._server.features.events.limit_notices import Denial, report_denials
from tidegate._server.features.workflows.calls import failure_event
from tidegate._server.features.workflows.inputs import Inputs
from tidegate._server.features.workflows.queues import Queue, Queues, lock_queue
from tidegate._server.features.workflows.run_request import RunRequest
from tidegate._server.features.workflows.tables import run_refusals, workflows

RECORDED_REFUSALS_PER_MINUTE = 1_000


def refusal_of(request: RunRequest) -> TidegateError:
    """Returns a refused run's error.

    It is a 429, a 409 if its tenant's storage is full, or a 503 if the store fails under `closed`.
    """
    if (error := request.storage_error) is None:
        assert request.verdict is not None
        error = refusal_for(request.verdict, "tenant")
    if request.is_recorded or request.is_retry:
        error.details["runId"] = error.headers["X-Run-Id"] = request.run_id
    elif request.budget == "async":
        error.details["runId"] = None
    return error


class RefusalRecorder:
    """Records what follows from a budget's denials: failed runs, their count, and events."""

    def __init__(self, queues: Queues, inputs: Inputs, ledger: Ledger) -> None:
        self._queues = queues
        self._inputs = inputs
        self._ledger = ledger

    async def record(
        self, connection: AsyncConnection, queue_id: str, denied: Sequence[RunRequest]
    ) -> Sequence[RunRequest]:
        """Records requests whose verdict is a denial, deferred ones included. Locks the ledger."""
        workspace_id = denied[0].workflow.workspace_id
        await lock_ledger(connection, workspace_id)
        if (queue := await lock_queue(connection, queue_id)) is None:
            return denied
        refused = [request for request in denied if request.stage is None and not request.is_retry]
        failures = await self._keep(connection, queue, refused) if refused else []
        # Last, since these events may start runs in this same queue.
        now, limits = self._queues.clock(), dict.fromkeys(request.denied_by for request in denied)
        denials = [Denial(now, queue.tenant_id, None, each.id, each) for each in limits if each]
        await report_denials(
            self._ledger, connection, workspace_id, queue.project_id, queue.env, denials
        )
        await self._ledger.append(connection, workspace_id, failures)
        return denied

    async def _keep(
        self, connection: AsyncConnection, queue: Queue, refused: Sequence[RunRequest]
    ) -> list[Event]:
        now = self._queues.clock()
        minute = {"queue_id": queue.id, "minute_ms": now - now % MINUTE_MS}
        recorded = await connection.scalar(select(run_refusals.c.recorded).filter_by(**minute))
        queued = [request for request in refused if request.budget == "async"]
        kept = queued[: max(RECORDED_REFUSALS_PER_MINUTE - (recorded or 0), 0)]
        if kept:  # A workflow may have been deleted since its run was judged.
            theirs = workflows.c.id.in_({request.workflow_id for request in kept})
            left = set(await connection.scalars(select(workflows.c.id).where(theirs)))
            kept = [request for request in kept if request.workflow_id in left]

        rows, failures = [], []
        for request in kept:
            request.is_recorded, reason = True, refusal_of(request).code
            row = request.row(queue, self._queues.next_position(queue), now)
            rows.append((request, row | {"status": "failed", "reason": reason, "finished_ms": now}))
            failures.append(failure_event(queue, request, request.workflow.name, reason))
        if rows:
            await self._inputs.store_refused(connection, queue, rows)
            await self._queues.store(connection, queue)

        await count_refusals(
            connection,
            queue,
            now,
            recorded=len(kept),
            unrecorded=len(queued) - len(kept),
            sync=len(refused) - len(queued),
        )
        return failures


async def count_refusals(
    connection: AsyncConnection, queue: Queue, now: int, **counts: int
) -> None:
    """Adds to columns of `run_refusals`, in this minute's row. The ledger must be locked."""
    minute = {"queue_id": queue.id, "minute_ms": now - now % MINUTE_MS}
    insert = upsert(connection, run_refusals).values(queue.owners | minute | counts)
    sums = {name: run_refusals.c[name] + count for name, count in counts.items()}
    await connection.execute(insert.on_conflict_do_update(index_elements=[*minute], set_=sums))

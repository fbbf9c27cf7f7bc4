"""Starts runs, with no audit entry and no workspace lock. Each is committed before it is told."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._core.usage import MINUTE_MS
from tidegate._core.verdict import refusal_for
from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_ledger, upsert
from tidegate._server.db.group_commit import GroupCommit
from tidegate._server.db.rows import not_found, owned_row
from tidegate._server.features.events.ledger import Event, Ledger
from tidegate._server.features.events.limit_notices import Denial, report_denials
from tidegate._server.features.workflows.admission import Admission
from tidegate._server.features.workflows.calls import failure_event
from tidegate._server.features.workflows.queues import Queue, Queues, lock_queue
from tidegate._server.features.workflows.run_request import Input, RunRequest
from tidegate._server.features.workflows.tables import run_refusals, runs, workflows

RECORDED_REFUSALS_PER_MINUTE = 1_000

_COUNTS = ("recorded", "unrecorded", "sync")


def refusal_of(start: RunRequest) -> TidegateError:
    """The 429, or the 503 of a counter store that fails under `closed`."""
    assert start.verdict is not None
    error = refusal_for(start.verdict, "tenant")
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
        self, connection: AsyncConnection, queue_id: str, denied: Sequence[RunRequest]
    ) -> Sequence[RunRequest]:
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
        self, connection: AsyncConnection, queue: Queue, refused: Sequence[RunRequest]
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


class Admitted(NamedTuple):
    run_id: str
    headers: dict[str, str]
    """The budget's, and `X-Run-Id`."""


class RunStarter:
    def __init__(self, database: Database, admission: Admission, refusals: Refusals) -> None:
        self._database = database
        self._admission = admission
        self._refusals = refusals
        # Two transactions, because only a denial needs the ledger, whose lock comes first.
        self._admitting = GroupCommit[RunRequest, RunRequest](database, admission.admit)
        self._refusing = GroupCommit[RunRequest, RunRequest](database, refusals.record)

    async def run_manually(
        self, workspace_id: str, workflow_id: str, input: Input | None = None
    ) -> Admitted:
        """Raises RATE_LIMITED, with `details.runId`, for a run over the async budget."""
        async with self._database.read() as connection:
            row = await owned_row(connection, workflows, workspace_id, workflow_id, "workflow")
        return await self.start(
            RunRequest(
                workflow_id=row.id, queue_id=row.queue_id, source="manual", input=input or Input()
            )
        )

    async def retry(self, workspace_id: str, run_id: str) -> Admitted:
        """Queue a failed run again, under its own id. It spends the async budget anew."""
        query = select(*runs.c["workflow_id", "queue_id", "source"])
        async with self._database.read() as connection:
            found = await connection.execute(query.filter_by(id=run_id, workspace_id=workspace_id))
        if (row := found.first()) is None:
            raise not_found("run")
        return await self.start(RunRequest(run_id=run_id, is_retry=True, **row._asdict()))

    async def start(self, start: RunRequest) -> Admitted:
        start.input.check()
        await self._admitting.submit(start.queue_id, start)
        if start.error:
            raise start.error
        assert start.verdict is not None
        if start.stage is None:
            raise refusal_of(await self._refusing.submit(start.queue_id, start))
        if not start.verdict:
            with suppress(TidegateError):  # The deferred run is committed, whatever comes of this.
                await self._refusing.submit(start.queue_id, start)
        headers = start.verdict.headers | {"X-Run-Id": start.run_id}
        headers.pop("Retry-After", None)
        return Admitted(start.run_id, headers)

    async def start_inside(self, connection: AsyncConnection, starts: Sequence[RunRequest]) -> None:
        """In the caller's transaction, which holds the ledger's lock."""
        by_queue: defaultdict[str, list[RunRequest]] = defaultdict(list)
        for start in starts:
            by_queue[start.queue_id].append(start)
        for queue_id, group in by_queue.items():
            await self._admission.admit(connection, queue_id, group)
            if denied := [start for start in group if not (start.error or start.verdict)]:
                await self._refusals.record(connection, queue_id, denied)

    async def aclose(self) -> None:
        await self._admitting.aclose()
        await self._refusing.aclose()

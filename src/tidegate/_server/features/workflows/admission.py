"""Puts runs before their budget, and writes those that pass or may wait. It takes no ledger."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._core.verdict import Verdict
from tidegate._server.db.rows import not_found
from tidegate._server.features.workflows.budgets import Budget, Budgets, budget_of
from tidegate._server.features.workflows.queues import Queue, Queues, lock_queue
from tidegate._server.features.workflows.run_request import RunRequest
from tidegate._server.features.workflows.tables import runs, workflows

MAX_WAITING_RUNS = 15_000
# Past its time-out by this much, a sync run is taken to have died with its node.
_SYNC_GRACE_MS = 60_000

_WORKFLOWS = select(workflows).where(workflows.c.id.in_(bindparam("ids", expanding=True)))
_REQUEUE = (
    runs.update()
    .where(runs.c.id == bindparam("run"))
    .values(status="queued", reason=None, failures=0, finished_ms=None)
)


def wrong_token() -> TidegateError:
    return TidegateError("API_KEY_INVALID", "The token is not this workflow's.")


class Admission:
    def __init__(self, queues: Queues, budgets: Budgets, timeout_seconds: float) -> None:
        self._queues = queues
        self._budgets = budgets
        self._sync_ms = round(timeout_seconds * 1000) + _SYNC_GRACE_MS

    async def admit(
        self, connection: AsyncConnection, queue_id: str, starts: Sequence[RunRequest]
    ) -> Sequence[RunRequest]:
        """Each start leaves with an `error`, or else a `verdict` and perhaps a `stage`."""
        queue = await lock_queue(connection, queue_id)
        if queue is None:
            for start in starts:
                start.error = not_found("workflow")
            return starts
        budget = await budget_of(connection, queue)
        fit = await _fit_ones(connection, starts, budget)
        unpaid = [start for start in fit if not start.verdict]
        await self._decide(queue, budget, [start for start in unpaid if start.budget == "sync"])
        waited, queued = queue.waiting, [start for start in unpaid if start.budget == "async"]
        # Whatever room the budget has goes first to those that wait, so none is overtaken.
        denial = await self._budgets.release(connection, queue, budget) if queued else None
        has_work = queue.waiting < waited
        await self._decide(queue, budget, queued, denial)

        had_a_line = queue.waiting > 0
        for start in fit:
            start.stage = self._stage(queue, start)
        await self._write(connection, queue, [start for start in fit if start.stage])
        has_work |= any(start.stage == "ready" for start in fit)
        # A worker that holds the lease has to learn when the new line may move.
        has_work |= bool(queue.lease and queue.waiting and not had_a_line)
        await self._queues.store(connection, queue, has_work=has_work)
        return starts

    async def _decide(
        self,
        queue: Queue,
        budget: Budget,
        starts: Sequence[RunRequest],
        denial: Verdict | None = None,
    ) -> None:
        if not starts:
            return
        mode = starts[0].budget
        limits = {limit.id: limit for limit in budget.allowance.workflows[mode]}
        if denial is None:
            verdicts = await self._budgets.spend(queue, budget, mode, len(starts))
        else:
            verdicts = [denial] * len(starts)
        for start, verdict in zip(starts, verdicts, strict=True):
            start.verdict, start.denied_by = verdict, limits.get(verdict.denied_by or "")

    def _stage(self, queue: Queue, start: RunRequest) -> str | None:
        assert start.verdict is not None
        if start.verdict:
            return "sync" if start.budget == "sync" else "ready"
        may_wait = start.budget == "async" and start.workflow.on_limit == "defer"
        if not may_wait or queue.waiting >= MAX_WAITING_RUNS:
            return None
        queue.waiting += 1
        queue.release_ms = self._budgets.next_release_ms(start.verdict)
        return "waiting"

    async def _write(
        self, connection: AsyncConnection, queue: Queue, starts: Sequence[RunRequest]
    ) -> None:
        now, new, again = self._queues.clock(), [], []
        queued: dict[str, Any] = {"status": "queued", "calls": 0, "started_ms": None}
        called = {"status": "running", "calls": 1, "started_ms": now, "place": now + self._sync_ms}
        for start in starts:
            row = start.row(queue, self._queues.next_position(queue), now) | {"stage": start.stage}
            if start.is_retry:
                kept = {name: row[name] for name in ("stage", "place", "metered")}
                again.append(kept | {"run": start.run_id})
            else:
                new.append(row | (called if start.stage == "sync" else queued))
        if new:
            await connection.execute(runs.insert(), new)
        if again:
            await connection.execute(_REQUEUE, again)


async def _fit_ones(
    connection: AsyncConnection, starts: Sequence[RunRequest], budget: Budget
) -> list[RunRequest]:
    """Judged under the lock, so a deletion or a new token holds at once on every node."""
    ids = list({start.workflow_id for start in starts})
    found = {row.id: row for row in await connection.execute(_WORKFLOWS, {"ids": ids})}
    failed: set[str] = set()
    if retried := [start.run_id for start in starts if start.is_retry]:
        query = select(*runs.c["id", "status"]).where(runs.c.id.in_(retried)).with_for_update()
        failed = {row.id for row in await connection.execute(query) if row.status == "failed"}
    for start in starts:
        workflow = start.workflow = found.get(start.workflow_id)
        start.error = None
        if workflow is None or start.url_mode not in (None, workflow.mode):
            start.error = not_found("workflow")
        elif start.token_digest not in (None, workflow.token_digest):
            start.error = wrong_token()
        elif budget.is_disabled:
            start.error = TidegateError("TENANT_DISABLED")
        elif start.is_retry and start.run_id not in failed:
            start.error = TidegateError("CONFLICT", "Only a failed run can be retried.")
        failed.discard(start.run_id)
    return [start for start in starts if start.error is None]

"""Checks runs against the tenant's budget and queues them. Does not lock the ledger."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._core.verdict import Verdict
from tidegate._server.db.rows import not_found
from tidegate._server.features.workflows.budgets import Budget, Budgets, budget_of
from tidegate._server.features.workflows.inputs import IS_DROPPED, Inputs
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
    .values(status="queued", reason=None, failures=0, finished_ms=None, retries=runs.c.retries + 1)
)


def wrong_token() -> TidegateError:
    return TidegateError("API_KEY_INVALID", "The token is not this workflow's.")


class Admission:
    """Decides which requested runs start, which are deferred and which are refused."""

    def __init__(
        self, queues: Queues, budgets: Budgets, inputs: Inputs, timeout_seconds: float
    ) -> None:
        self._queues = queues
        self._budgets = budgets
        self._inputs = inputs
        self._sync_ms = round(timeout_seconds * 1000) + _SYNC_GRACE_MS

    async def admit(
        self, connection: AsyncConnection, queue_id: str, requests: Sequence[RunRequest]
    ) -> Sequence[RunRequest]:
        """Admits the requests for one queue, in order and under the queue's lock.

        It sets each request's `error`, its `storage_error`, or else its `verdict`. A run that was
        stored also gets a `stage`.
        """
        queue = await lock_queue(connection, queue_id)
        if queue is None:
            for request in requests:
                request.error = not_found("workflow")
            return requests
        budget = await budget_of(connection, queue)
        valid = await _valid_requests(connection, requests, budget)
        await self._inputs.refuse_if_full(connection, queue, valid)
        valid = [request for request in valid if request.storage_error is None]
        unpaid = [request for request in valid if not request.verdict]
        await self._decide(
            queue, budget, [request for request in unpaid if request.budget == "sync"]
        )
        waited, queued = queue.waiting, [request for request in unpaid if request.budget == "async"]
        # Whatever room the budget has goes first to those that wait, so none is overtaken.
        denial = await self._budgets.release(connection, queue, budget) if queued else None
        has_work = queue.waiting < waited
        await self._decide(queue, budget, queued, denial)

        had_waiting = queue.waiting > 0
        for request in valid:
            request.stage = self._stage(queue, request)
        await self._write(connection, queue, [request for request in valid if request.stage])
        has_work |= any(request.stage == "ready" for request in valid)
        # A worker that holds the lease has to learn when the newly deferred runs may go.
        has_work |= bool(queue.lease and queue.waiting and not had_waiting)
        await self._queues.store(connection, queue, has_work=has_work)
        return requests

    async def _decide(
        self,
        queue: Queue,
        budget: Budget,
        requests: Sequence[RunRequest],
        denial: Verdict | None = None,
    ) -> None:
        if not requests:
            return
        mode = requests[0].budget
        limits = {limit.id: limit for limit in budget.allowance.workflows[mode]}
        if denial is None:
            verdicts = await self._budgets.spend(queue, budget, mode, len(requests))
        else:
            verdicts = [denial] * len(requests)
        for request, verdict in zip(requests, verdicts, strict=True):
            request.verdict, request.denied_by = verdict, limits.get(verdict.denied_by or "")

    def _stage(self, queue: Queue, request: RunRequest) -> str | None:
        assert request.verdict is not None
        if request.verdict:
            return "sync" if request.budget == "sync" else "ready"
        may_wait = request.budget == "async" and request.workflow.on_limit == "defer"
        if not may_wait or queue.waiting >= MAX_WAITING_RUNS:
            return None
        queue.waiting += 1
        queue.release_ms = self._budgets.next_release_ms(request.verdict)
        return "waiting"

    async def _write(
        self, connection: AsyncConnection, queue: Queue, requests: Sequence[RunRequest]
    ) -> None:
        now, new, again = self._queues.clock(), [], []
        queued: dict[str, Any] = {"status": "queued", "calls": 0, "started_ms": None}
        called = {"status": "running", "calls": 1, "started_ms": now, "place": now + self._sync_ms}
        for request in requests:
            row = request.row(queue, self._queues.next_position(queue), now) | {
                "stage": request.stage
            }
            if request.is_retry:
                kept = {name: row[name] for name in ("stage", "place", "metered")}
                again.append(kept | {"run": request.run_id})
            else:
                new.append((request, row | (called if request.stage == "sync" else queued)))
        if new:
            await self._inputs.store_accepted(connection, queue, new)
        if again:
            await connection.execute(_REQUEUE, again)


async def _valid_requests(
    connection: AsyncConnection, requests: Sequence[RunRequest], budget: Budget
) -> list[RunRequest]:
    """Sets `error` on each request that is invalid, and returns the others.

    It runs under the queue's lock, so a deletion or a new token applies at once on every node.
    """
    ids = list({request.workflow_id for request in requests})
    found = {row.id: row for row in await connection.execute(_WORKFLOWS, {"ids": ids})}
    failed: dict[str, bool] = {}  # Whether each has lost its input.
    if retried := [request.run_id for request in requests if request.is_retry]:
        query = select(*runs.c["id", "status"], IS_DROPPED.label("is_dropped"))
        rows = await connection.execute(query.where(runs.c.id.in_(retried)).with_for_update())
        failed = {row.id: row.is_dropped for row in rows if row.status == "failed"}
    for request in requests:
        workflow = request.workflow = found.get(request.workflow_id)
        request.error = request.storage_error = request.stage = None
        if workflow is None or request.url_mode not in (None, workflow.mode):
            request.error = not_found("workflow")
        elif request.token_digest not in (None, workflow.token_digest):
            request.error = wrong_token()
        elif budget.is_disabled:
            request.error = TidegateError("TENANT_DISABLED")
        elif not workflow.active:
            request.error = TidegateError("CONFLICT", "The workflow is paused, and starts no runs.")
        elif request.is_retry and request.run_id not in failed:
            request.error = TidegateError("CONFLICT", "Only a failed run can be retried.")
        elif failed.get(request.run_id):
            message = "The run's input was not kept, so it can't be retried. Send it again."
            request.error = TidegateError("CONFLICT", message)
        failed.pop(request.run_id, None)
    return [request for request in requests if request.error is None]

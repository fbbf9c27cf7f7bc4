"""Spends a tenant's sync and async budgets, and releases the runs that wait for one."""

from typing import NamedTuple

from sqlalchemy import bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.operations import Operation, compile_limits
from tidegate._core.policy import Allowance
from tidegate._core.subjects import project_namespace
from tidegate._core.verdict import Verdict, verdict_of
from tidegate._counters.clock import Clock
from tidegate._counters.store import Store, run_soon
from tidegate._server.features.tenants.service import allowance_of, find_tenant
from tidegate._server.features.workflows.queues import Queue, in_stage
from tidegate._server.features.workflows.tables import runs
from tidegate._server.time_sharing import ITEMS_PER_STEP

_MAX_WAIT_MS = 60_000
# This is for a denial with no wait of its own, as when the store fails under `closed`.
_DEFAULT_WAIT_MS = 1_000
_MAX_SPENT_AT_ONCE = ITEMS_PER_STEP

_FIRST_WAITING = (
    select(runs.c.id).where(in_stage("waiting")).order_by(runs.c.place).limit(bindparam("most"))
)
_RELEASE = runs.update().where(runs.c.id.in_(_FIRST_WAITING)).values(stage="ready")


class Budget(NamedTuple):
    allowance: Allowance
    is_disabled: bool


async def budget_of(connection: AsyncConnection, queue: Queue) -> Budget:
    """Reads the budget of a queue's tenant.

    It is read in each transaction, so that a change applies at once on every node.
    """
    tenant = await find_tenant(connection, queue.workspace_id, queue.tenant_id)
    return Budget(await allowance_of(connection, tenant), tenant.disabled)


class Budgets:
    """Spends run budgets in the counter store.

    A unit can't be given back, so it is spent as late as possible, under the queue's lock.
    """

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def spend(self, queue: Queue, budget: Budget, mode: str, count: int) -> list[Verdict]:
        """Returns a verdict for each of `count` runs, the allowed ones first."""
        limits = compile_limits(budget.allowance.workflows[mode], False, True)
        namespace = project_namespace(queue.workspace_id, queue.project_id, queue.env)
        operation = Operation("check", limits, namespace, queue.tenant_id, None, 1)
        results = [run_soon(self._store, operation) for _ in range(count)]
        return sorted([verdict_of(await each) for each in results], key=lambda verdict: not verdict)

    async def release(
        self, connection: AsyncConnection, queue: Queue, budget: Budget
    ) -> Verdict | None:
        """Makes waiting runs ready, in order. Returns the denial that holds the rest, if any."""
        denial, count = None, 1
        while queue.waiting and denial is None:
            verdicts = await self.spend(queue, budget, "async", min(count, queue.waiting))
            if allowed := sum(map(bool, verdicts)):
                metered = all(verdict.metered for verdict in verdicts[:allowed])
                values = {"queue": queue.id, "most": allowed, "metered": metered}
                await connection.execute(_RELEASE, values)
                queue.waiting -= allowed
            denial = None if verdicts[-1] else verdicts[-1]
            # One more than is left: that denial says when to look again. More would be counted
            # in the metrics as refusals.
            left = (state.remaining for state in verdicts[-1].limits if not state.shadow)
            count = min([_MAX_SPENT_AT_ONCE, *(remaining + 1 for remaining in left)])
        queue.release_ms = None if denial is None else self.next_release_ms(denial)
        return denial

    def next_release_ms(self, denial: Verdict) -> int:
        """Returns the time at which to try the budget again after this denial."""
        return self._clock() + min(denial.retry_after_ms or _DEFAULT_WAIT_MS, _MAX_WAIT_MS)

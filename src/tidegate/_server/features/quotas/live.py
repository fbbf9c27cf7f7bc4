"""Reads quotas' accounts in the counter store, and works out what they lack of the books."""

import asyncio
import random
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from tidegate._core import accounts
from tidegate._core.accounts import Account, Repair
from tidegate._core.limits import Quota
from tidegate._core.operations import LimitSet, Operation, Result
from tidegate._core.quotas import Billing
from tidegate._core.units import NO_AMOUNTS
from tidegate._counters.store import Runner
from tidegate._server.features.quotas.figures import (
    Figures,
    Sources,
    balance_figures,
    consistent,
    larger,
    period_figures,
)


def sync_operation(namespace: str, tenant: str, quota: Quota, billing: Billing) -> Operation:
    limits = _alone(quota)
    return Operation("sync", limits, namespace, tenant, None, 0, "open", NO_AMOUNTS, None, billing)


@lru_cache(maxsize=4_096)
def _alone(quota: Quota) -> LimitSet:
    return LimitSet([quota], has_key=False, has_tenant=True, units=None)


class _Results:
    """Gathers the results of several operations, with one future for them all."""

    def __init__(self, count: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.all_in: asyncio.Future[None] = self.loop.create_future()
        self.by_operation: dict[int, Result] = {}
        self._count = count

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self.loop

    def done(self) -> bool:
        return self.all_in.done()

    def set_result(self, result: Result) -> None:
        self.by_operation[id(result.operation)] = result
        if len(self.by_operation) == self._count and not self.done():
            self.all_in.set_result(None)


async def run_all(store: Runner, operations: Sequence[Operation]) -> list[Result]:
    if not operations:
        return []
    results = _Results(len(operations))
    for operation in operations:
        store.submit(operation, results)
    await results.all_in
    return [results.by_operation[id(each)] for each in operations]


def running_account(result: Result) -> Account:
    """Returns the account that a check would have found in place of this sync."""
    operation = result.operation
    quota = operation.limits.counted[0].quota
    assert quota is not None
    return accounts.current(result.account, quota, operation.billing, result.now_ms)


def repair_for(result: Result, account: Account, use: Sources, spent: Sources) -> Operation | None:
    """Returns the operation that brings the running account up to the books, if it is behind.

    The books must have been read before the account, or use in between would seem to be missing.
    """
    has_use, has_spent = period_figures(account), balance_figures(account)
    spent_net, spent_refunded = larger(has_spent, spent.known())
    should_have: Figures = (
        *consistent(larger(has_use, use.known())),
        max(spent_net, 0),
        spent_refunded,
    )
    has = has_use + has_spent
    # Storing a new generation makes it count for SDKs and reservations that have not heard of it.
    if should_have == has and (result.account or account).generation == account.generation:
        return None
    repair = Repair(
        account.period_start,
        account.generation,
        account.repair_id,
        random.randrange(1, 2**52),
        tuple(map(int.__sub__, should_have, has)),
        use.most_included,
        spent.observed[0],
    )
    return replace(result.operation, repair=repair)

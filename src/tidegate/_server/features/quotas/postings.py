"""Posts some of one workspace's accounts to the books, in one transaction.

A posting holds what a worker has seen of each account, and what the counter store held just
afterwards. It can be committed again after a failure, and still counts once.
"""

from collections.abc import Sequence
from functools import lru_cache

import msgspec
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.operations import Result
from tidegate._core.quotas import DEFAULT_BILLING, REQUESTS
from tidegate._counters.store import Runner
from tidegate._server.db.engines import end_if_abandoned, plan_each_statement, upsert
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.quotas.books import (
    BalanceEntry,
    Payer,
    PeriodEntry,
    post_balances,
    post_periods,
)
from tidegate._server.features.quotas.figures import (
    CREDITS,
    NO_SPENDING,
    NO_USE,
    added,
    balance_figures,
    credits_change,
    period_figures,
)
from tidegate._server.features.quotas.live import run_all, running_account, sync_operation
from tidegate._server.features.quotas.notices import announce
from tidegate._server.features.quotas.tables import quota_postings
from tidegate._server.features.quotas.unposted import AccountName, Unposted
from tidegate._server.features.workspaces.tables import projects
from tidegate._server.time_sharing import in_steps

_ACCOUNTS_PER_STEP = 250


class Line(msgspec.Struct, gc=False):
    """One account's part of a posting."""

    name: AccountName
    payer: Payer
    seen: Unposted
    reading: Result
    periods: list[PeriodEntry]
    running: PeriodEntry | None = None
    """None if the account could not be read, or is only observed."""
    balance: BalanceEntry | None = None

    def entry_for(self, start: int, end: int, generation: int) -> PeriodEntry:
        for entry in self.periods:
            if entry.period_start == start and entry.generation == generation:
                return entry
        self.periods.append(PeriodEntry(self.payer, self.seen.quota, start, end, generation))
        return self.periods[-1]


class Posting(msgspec.Struct):
    workspace_id: str
    writer_id: str
    number: int
    """Greater than that of the writer's earlier postings."""
    lines: list[Line]

    def has_news(self) -> bool:
        return any(line.periods for line in self.lines)


async def observe(store: Runner, accounts: Sequence[tuple[AccountName, Unposted]]) -> list[Line]:
    """Reads the accounts in the store, and returns their lines."""
    lines = []
    async for step in in_steps(accounts, _ACCOUNTS_PER_STEP):
        reads = [
            sync_operation(namespace, tenant, seen.quota, seen.billing or DEFAULT_BILLING)
            for (namespace, tenant, _), seen in step
        ]
        for (name, seen), reading in zip(step, await run_all(store, reads), strict=True):
            lines.append(_line(name, seen, reading))
    return lines


def _line(name: AccountName, seen: Unposted, reading: Result) -> Line:
    quota, payer = seen.quota, _payer(name[0], name[1])
    line, has_credits = Line(name, payer, seen, reading, []), False
    for use in seen.periods:
        entry = line.entry_for(use.period_start, use.period_end, use.generation)
        entry.reported, entry.largest_size, entry.moves = use.figures(), use.largest_size, use.moves
        if use.credits or use.credits_refunded or use.moves:
            has_credits = True
    spent = None
    if reading.metered:
        if (stored := reading.account) is not None:
            entry = line.entry_for(stored.period_start, stored.period_end, stored.generation)
            entry.observed = period_figures(stored)
            if stored.spent or stored.spent_refunded or stored.credits:
                has_credits, spent = True, balance_figures(stored)
        if seen.billing is not None:
            account = running_account(reading)
            running = line.entry_for(account.period_start, account.period_end, account.generation)
            line.running, running.is_running = running, True
            if stored is not None and running.observed is None:
                running.observed = NO_USE  # A tenant's new period is listed although it has no use.
            has_credits = has_credits or seen.billing.granted_for(quota) > 0
    if has_credits:
        line.balance = BalanceEntry(payer, quota.unit or REQUESTS, None, spent)
    return line


@lru_cache(maxsize=16_384)
def _payer(namespace: str, tenant: str) -> Payer:
    return Payer._make((*namespace.split(":"), tenant))


async def commit(connection: AsyncConnection, posting: Posting, ledger: Ledger, now: int) -> None:
    """Writes the posting and the events that follow from it, and fills in its entries."""
    await end_if_abandoned(connection)
    await plan_each_statement(connection)
    lines = posting.lines = await _in_own_projects(connection, posting)
    periods = [entry for line in lines for entry in line.periods]
    if any(each.reported for each in periods) and not await _claim(connection, posting, now):
        for entry in periods:
            entry.reported, entry.moves = None, ()
    await post_periods(connection, periods, now)
    balances, takers = [], []
    for line in lines:
        if (balance := line.balance) is not None:
            # So a balance is never less than the sum of its periods, from whichever source.
            spent = NO_SPENDING
            for entry in line.periods:
                if entry.known[CREDITS] or entry.known[CREDITS + 1]:
                    change = credits_change(entry.before.known(), entry.known)
                    spent = change if spent is NO_SPENDING else added(spent, change)
            balance.reported = None if spent == NO_SPENDING else spent
            balances.append(balance)
            if line.running is not None and line.seen.quota.takes_credits:
                takers.append((balance, line.seen.quota, line.reading.operation.billing))
    await post_balances(connection, balances)
    await announce(connection, ledger, posting.workspace_id, periods, takers, now)


async def _in_own_projects(connection: AsyncConnection, posting: Posting) -> list[Line]:
    """An SDK names its project, and nothing on its way has looked that up."""
    named = projects.c.id.in_({line.payer.project_id for line in posting.lines})
    query = select(projects.c.id).where(named, projects.c.workspace_id == posting.workspace_id)
    owned = set(await connection.scalars(query))
    return [line for line in posting.lines if line.payer.project_id in owned]


async def _claim(connection: AsyncConnection, posting: Posting, now: int) -> bool:
    """Records a posting's number, and returns False if that posting was committed before."""
    row = {"number": posting.number, "posted_at": now}
    insert = upsert(connection, quota_postings).values(writer_id=posting.writer_id, **row)
    claim = insert.on_conflict_do_update(
        index_elements=["writer_id"], set_=row, where=quota_postings.c.number < posting.number
    )
    return (await connection.execute(claim.returning(quota_postings.c.number))).first() is not None

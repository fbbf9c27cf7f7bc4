"""Posts some of one workspace's accounts to the books, in one transaction.

A posting holds what a worker has seen of each account, and what the counter store held just
afterwards. It can be committed again after a failure, and still counts once.
"""

from collections.abc import AsyncIterator, Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.operations import Result
from tidegate._core.quotas import DEFAULT_BILLING, REQUESTS
from tidegate._counters.store import Runner
from tidegate._server.db.engines import prepare_for_bulk, upsert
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
from tidegate._server.time_sharing import in_steps, one_by_one

_ACCOUNTS_PER_STEP = 250


class Sighting(msgspec.Struct, gc=False):
    """What a worker has seen of one account, and what the store held just afterwards."""

    name: AccountName
    seen: Unposted
    reading: Result


class Line(Sighting):
    """A sighting, with its entries in the books."""

    payer: Payer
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


class PostingId(NamedTuple):
    workspace_id: str
    writer_id: str
    number: int
    """Greater than that of the writer's earlier postings."""


class Posting(msgspec.Struct):
    id: PostingId
    lines: list[Line]

    def has_news(self) -> bool:
        return any(line.periods for line in self.lines)


async def observe(
    store: Runner, accounts: Sequence[tuple[AccountName, Unposted]]
) -> AsyncIterator[list[Sighting]]:
    """Reads the accounts in the store, a step at a time."""
    async for step in in_steps(accounts, _ACCOUNTS_PER_STEP):
        reads = [
            sync_operation(namespace, tenant, seen.quota, seen.billing or DEFAULT_BILLING)
            for (namespace, tenant, _), seen in step
        ]
        readings = zip(step, await run_all(store, reads), strict=True)
        yield [Sighting(name, seen, reading) for (name, seen), reading in readings]


async def lines_of(sightings: Sequence[Sighting]) -> list[Line]:
    return [_line(each) async for each in one_by_one(sightings, _ACCOUNTS_PER_STEP)]


def _line(sighting: Sighting) -> Line:
    name, seen, reading = sighting.name, sighting.seen, sighting.reading
    quota, payer = seen.quota, payer_of(name[0], name[1])
    line, has_credits = Line(name, seen, reading, payer, []), False
    for use in seen.periods():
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
def payer_of(namespace: str, tenant: str) -> Payer:
    return Payer._make((*namespace.split(":"), tenant))


async def commit(connection: AsyncConnection, posting: Posting, ledger: Ledger, now: int) -> None:
    """Writes the posting and the events that follow from it, and fills in its entries."""
    await prepare_for_bulk(connection)
    named = {line.payer.project_id for line in posting.lines}
    owned = await own_projects(connection, posting.id.workspace_id, named)
    lines = posting.lines = [line for line in posting.lines if line.payer.project_id in owned]
    periods = [entry for line in lines for entry in line.periods]
    if any(each.reported for each in periods) and not await claim(connection, posting.id, now):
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
    await announce(connection, ledger, posting.id.workspace_id, periods, takers, now)


async def own_projects(
    connection: AsyncConnection, workspace_id: str, project_ids: Collection[str]
) -> set[str]:
    """Returns those of the projects that are the workspace's.

    An SDK names its project, and nothing on its way has looked that up.
    """
    named = projects.c.id.in_(project_ids)
    query = select(projects.c.id).where(named, projects.c.workspace_id == workspace_id)
    return set(await connection.scalars(query))


async def claim(connection: AsyncConnection, id: PostingId, now: int) -> bool:
    """Records a posting's number, and returns False if that posting was committed before."""
    row = {"number": id.number, "posted_at": now}
    insert = upsert(connection, quota_postings).values(writer_id=id.writer_id, **row)
    if_newer = insert.on_conflict_do_update(
        index_elements=["writer_id"], set_=row, where=quota_postings.c.number < id.number
    )
    claimed = await connection.execute(if_newer.returning(quota_postings.c.number))
    return claimed.first() is not None

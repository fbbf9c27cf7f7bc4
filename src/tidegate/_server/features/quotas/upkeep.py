"""Brings into the books what does not come from a check.

That is ingested calls, a tenant's new anchor or its deletion, and a last look at a period that has
ended.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from sqlalchemy import BigInteger, case, literal, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.audit_chain import AuditEntry
from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.limits import Quota
from tidegate._core.periods import period_around
from tidegate._core.quotas import REQUESTS, Billing, decode_quota
from tidegate._core.usage import MINUTE_MS, UsageEvent
from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database, after_commit
from tidegate._server.db.engines import prepare_for_bulk
from tidegate._server.db.removal import delete_in_steps, delete_orphans
from tidegate._server.db.schema import milliseconds
from tidegate._server.features.changes.service import Change
from tidegate._server.features.quotas.bookkeeper import Bookkeeper
from tidegate._server.features.quotas.books import Payer, PeriodEntry, post_periods
from tidegate._server.features.quotas.bought import read_bought
from tidegate._server.features.quotas.figures import NO_USE
from tidegate._server.features.quotas.tables import (
    credit_balances,
    former_tenants,
    quota_periods,
    quota_postings,
)
from tidegate._server.features.tenants.billing import (
    BillingByEnv,
    in_next_generation,
    read_billing,
    write_billing,
)
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.usage.ingest import Batch
from tidegate._server.features.workspaces.tables import projects
from tidegate._server.time_sharing import one_by_one

REVIEW_SECONDS = 2.0

_REVIEWED_AT_ONCE = 1_000
_ROWS_PER_DELETE = 5_000
_WRITERS_KEPT_MS = 30 * 86_400_000
_PERIOD = quota_periods.c


class Upkeep:
    def __init__(self, database: Database, bookkeeper: Bookkeeper, clock: Clock) -> None:
        self._database, self._bookkeeper, self._clock = database, bookkeeper, clock

    async def count_ingested(self, connection: AsyncConnection, batch: Batch) -> None:
        """Posts the calls that no quota has counted, in the transaction that stores their usage."""
        uncharged: defaultdict[str, list[UsageEvent]] = defaultdict(list)
        async for event in one_by_one(batch.events, 1_000):
            if event.allowed and event.tenant_id and not event.metered:
                uncharged[event.tenant_id].append(event)
        if not uncharged:
            return
        entries, now = [], self._clock()
        async for bought in one_by_one(await read_bought(connection, batch.project_id, uncharged)):
            payer, billing = Payer(*batch[:3], bought.tenant_id), bought.billing[batch.env]
            for quota in bought.quotas:
                events = uncharged[bought.tenant_id]
                if own := await _entries(connection, payer, quota, billing, events, now):
                    entries += own
                    after_commit(connection, partial(self._bookkeeper.watch, payer, quota, billing))
        if entries:
            await prepare_for_bulk(connection)
            await post_periods(connection, entries, now)

    async def follow_change(self, change: Change, entry: AuditEntry) -> None:
        """Follows a new anchor or plan, a reset or a grant. It is a hook on each of those."""
        connection, tenant_id, project_id = change.connection, entry.target_id, entry.project_id
        assert project_id is not None
        if entry.action == "tenant.reset":
            if not entry.details["quotas"]:
                return
            by_env, env = await read_billing(connection, tenant_id), entry.details["env"]
            by_env[env] = in_next_generation(by_env[env], change.now)
            await write_billing(connection, tenant_id, by_env)
            await change.publish(project_id, "tenant", tenant_id)
        elif entry.action == "tenant.updated":
            if not entry.details["after"].keys() & {"billing_anchor", "plan", "quotas"}:
                return
            if "billing_anchor" in entry.details["after"]:
                await _end_periods(connection, tenant_id, await read_billing(connection, tenant_id))
        for bought in await read_bought(connection, project_id, [tenant_id]):
            for env, billing in bought.billing.items():
                payer = Payer(change.workspace_id, project_id, env, tenant_id)
                for quota in bought.quotas:
                    after_commit(connection, partial(self._bookkeeper.watch, payer, quota, billing))

    async def keep_statements(self, change: Change, entry: AuditEntry) -> None:
        """Keeps what a tenant's statements need. It is a hook on `tenant.deleted`."""
        kept = select(
            *tenants.c["id", "project_id", "external_id", "billing"],
            literal(milliseconds(change.now), BigInteger),
        ).where(tenants.c.id == entry.target_id)
        await change.connection.execute(
            former_tenants.insert().from_select(former_tenants.c.keys(), kept)
        )

    async def review_ended(self) -> None:
        """Observes each account once its period has ended, for what a killed node did not post."""
        due = select(_PERIOD.id).where(_PERIOD.review_at <= self._clock()).limit(_REVIEWED_AT_ONCE)
        async with self._database.read() as connection:
            if await connection.scalar(due) is None:
                return
        taken = quota_periods.update().where(_PERIOD.id.in_(due.with_for_update(skip_locked=True)))
        returned = _PERIOD[(*Payer._fields, "unit", "period", "size")]
        async with self._database.write() as connection:
            rows = await connection.execute(taken.values(review_at=None).returning(*returned))
        async for *payer, unit, period, size in one_by_one(rows):
            quota = decode_quota({"limit": size, "period": period, "unit": unit or None})
            self._bookkeeper.watch(Payer(*payer), quota, None)

    async def prune(self) -> None:
        """Removes the books of deleted projects, and the marks of workers that have long gone."""
        for table in (quota_periods, credit_balances):
            await delete_orphans(self._database, table.c.project_id, projects, _ROWS_PER_DELETE)
        gone = quota_postings.c.posted_at < self._clock() - _WRITERS_KEPT_MS
        await delete_in_steps(self._database, quota_postings, gone, _ROWS_PER_DELETE)


async def _end_periods(connection: AsyncConnection, tenant_id: str, by_env: BillingByEnv) -> None:
    """Ends the periods that were running when the anchor changed.

    One statement locks those of every env, since a posting takes them in the order of their ids.
    """
    ends = {env: literal(billing.anchored_at_ms, BigInteger) for env, billing in by_env.items()}
    at = case(ends, value=_PERIOD.env)
    running = select(_PERIOD.id).where(
        _PERIOD.tenant_id == tenant_id, _PERIOD.period_start < at, _PERIOD.period_end > at
    )
    in_order = _PERIOD.id.in_(running.order_by(_PERIOD.id).with_for_update())
    await connection.execute(quota_periods.update().where(in_order).values(period_end=at))


async def _entries(
    connection: AsyncConnection,
    payer: Payer,
    quota: Quota,
    billing: Billing,
    events: Sequence[UsageEvent],
    now: int,
) -> list[PeriodEntry]:
    """Returns an entry for each period that the events fall in."""
    amounts, unseen = Counter[tuple[int, int, int]](), Counter[tuple[int, int, int]]()
    earlier = None
    async for event in one_by_one(events, 250):
        amount = (event.amounts or {}).get(quota.unit, 0) if quota.unit else event.units
        if not amount:
            continue
        at = min(milliseconds(event.at), now)
        # An SDK reports by the minute, so the minute of a new anchor or a reset counts as after it.
        if at >= billing.generation - billing.generation % MINUTE_MS:
            period = (
                *billing.period_at(quota.period, max(at, billing.generation)),
                billing.generation,
            )
        else:
            if earlier is None:
                earlier = await _stored_periods(connection, payer, quota)
            period = _earlier_period(earlier, quota, billing, at)
        amounts[period] += amount
        # A call that passed unmetered may have been charged by a store whose answer came too late.
        unseen[period] += amount if event.metered is None else 0
    return [
        PeriodEntry(
            payer,
            quota,
            *period,
            reported=(min(amount, MAX_TOTAL), *NO_USE[1:]),
            ingested=min(unseen[period], MAX_TOTAL),
        )
        for period, amount in amounts.items()
    ]


async def _stored_periods(connection: AsyncConnection, payer: Payer, quota: Quota) -> Sequence[Any]:
    query = select(*_PERIOD["period_start", "period_end", "generation"]).filter_by(
        **payer._asdict(), unit=quota.unit or REQUESTS, period=quota.period
    )
    return (await connection.execute(query.order_by("period_start", "generation"))).all()


def _earlier_period(
    stored: Sequence[Any], quota: Quota, billing: Billing, at: int
) -> tuple[int, int, int]:
    """Finds the period of a time before the last reset or new anchor, or one that fits the gap."""
    start, end = period_around(quota.period, billing.anchor_ms, at)
    if at < billing.anchored_at_ms:
        end = min(end, billing.anchored_at_ms)
    else:
        start = max(start, billing.anchored_at_ms)
    after = bisect_right(stored, at, key=itemgetter(0))
    if after and at < stored[after - 1].period_end:
        start, end, _ = stored[after - 1]
        while after and stored[after - 1].period_start == start:
            after -= 1
            if stored[after].generation <= at:
                return start, end, stored[after].generation
        return start, end, 0
    if after:
        start = max(start, stored[after - 1].period_end)
    return start, min(end, stored[after].period_start) if after < len(stored) else end, 0

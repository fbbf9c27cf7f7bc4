"""Keeps the books and the counter store in step, in the background, for the quotas that are in use.

A round reads each such account, posts it to the books with the charges that this worker has seen,
and repairs the account if the books know more. A check therefore runs no SQL, and the writes grow
with the tenants that are active, not with their calls. Each workspace has rounds of its own.
"""

import asyncio
import logging
import time
import uuid
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._core.limits import Quota
from tidegate._core.operations import Operation, Result
from tidegate._core.quotas import DEFAULT_BILLING, Billing, QuotaUse
from tidegate._core.subjects import project_namespace
from tidegate._counters.clock import Clock, Pace
from tidegate._counters.failover import WARNING_INTERVAL_SECONDS
from tidegate._counters.store import Runner
from tidegate._server.db.database import Database
from tidegate._server.db.engines import upsert
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.quotas.books import ROWS_PER_STEP, Entry, Payer, post
from tidegate._server.features.quotas.figures import (
    NO_SPENDING,
    NO_USE,
    Sources,
    add_use,
    added,
    of_account,
)
from tidegate._server.features.quotas.live import (
    repair_for,
    run_all,
    running_account,
    sync_operation,
)
from tidegate._server.features.quotas.notices import announce
from tidegate._server.features.quotas.tables import quota_postings
from tidegate._server.features.workspaces.tables import projects
from tidegate._server.web.background import log_failure
from tidegate._server.web.shared_calls import SharedCalls

TICK_SECONDS = 0.25
MAX_ROUND_SECONDS = 2.0
"""The longest time from the start of one round to the next, unless a round takes longer."""
MAX_UNPOSTED_QUOTAS = 250_000

_PAUSE_PER_SECOND_OF_WORK = 20
_CONCURRENT_POSTINGS = 2
_SHUTDOWN_TIMEOUT_SECONDS = 20
_ANNOUNCED_AFTER_END_MS = 60_000

logger = logging.getLogger("tidegate")

_Name = tuple[str, str, str]
"""An account's namespace, tenant and quota id."""


class _Unposted(msgspec.Struct, gc=False):
    """What this worker has seen of one account since its last round."""

    quota: Quota
    billing: Billing | None
    """None if the account is only to be observed."""
    uses: dict[tuple[int, int, int], list[int]] = {}
    """The figures, by the start, end and generation of their period."""
    largest_sizes: dict[tuple[int, int, int], int] = {}

    def add(self, use: QuotaUse, size: int) -> None:
        period = use.period_start, use.period_end, use.generation
        if size > self.largest_sizes.get(period, 0) and use.used > 0:
            self.largest_sizes[period] = size
        add_use(self.uses.get(period) or self.uses.setdefault(period, list(NO_USE)), use)


class _Step(msgspec.Struct):
    """One account's part of a posting."""

    name: _Name
    again: _Unposted
    """Puts the account in the next round too."""
    result: Result
    entries: list[Entry]
    running: Entry | None
    balance: Entry | None


class _Workspace:
    def __init__(self) -> None:
        self.unposted: dict[_Name, _Unposted] = {}
        self.in_round: deque[tuple[_Name, _Unposted]] = deque()
        self.posting: list[_Step] = []
        """Kept until it is surely committed. Its number makes sending it again harmless."""
        self.writer_id, self.number = str(uuid.uuid4()), 0
        self.lock = asyncio.Lock()
        self.due_at = 0.0

    def has_work(self) -> bool:
        return bool(self.unposted or self.in_round or self.posting)


class Bookkeeper:
    def __init__(self, database: Database, store: Runner, ledger: Ledger, clock: Clock) -> None:
        self._database, self._store, self._ledger, self._clock = database, store, ledger, clock
        self._workspaces: dict[str, _Workspace] = {}
        self._rounds = SharedCalls[None]()
        self._slots = asyncio.Semaphore(_CONCURRENT_POSTINGS)
        self._warnings = Pace(WARNING_INTERVAL_SECONDS)

    def note(self, result: Result) -> None:
        """Takes the result of an operation that has quotas."""
        operation = result.operation
        counted, tenant = operation.limits.counted, operation.tenant or ""
        for index in operation.limits.quotas:
            quota = counted[index].quota
            assert quota is not None
            unposted = self._watch(operation.namespace, tenant, quota, operation.billing)
            if unposted is not None and result.metered:
                for charged, use in result.quota_uses:
                    if charged == index:
                        unposted.add(use, quota.limit)

    def watch(self, payer: Payer, quota: Quota, billing: Billing | None) -> None:
        """Includes an account in the next round."""
        self._watch(project_namespace(*payer[:3]), payer.tenant_id, quota, billing)

    async def tick(self) -> None:
        """Starts a round for each workspace that is due one."""
        now = time.monotonic()
        for workspace_id, workspace in self._workspaces.items():
            if workspace.has_work() and now >= workspace.due_at and not workspace.lock.locked():
                self._rounds.start(workspace_id, partial(self._round_in_background, workspace_id))

    async def flush(self, workspace_id: str, seconds: float) -> None:
        """Posts all that this worker has seen of a workspace, waiting at most `seconds`."""
        if workspace_id in self._workspaces:
            with suppress(TidegateError):
                run = partial(self._round, workspace_id)
                await self._rounds.join((workspace_id, "now"), run, seconds)

    async def aclose(self) -> None:
        await self._rounds.drain(_SHUTDOWN_TIMEOUT_SECONDS)
        await asyncio.gather(*(self.flush(e, _SHUTDOWN_TIMEOUT_SECONDS) for e in self._workspaces))
        if any(each.posting or each.in_round for each in self._workspaces.values()):
            logger.error("The last use of quotas could not be stored. Only the counters have it.")

    def _watch(
        self, namespace: str, tenant: str, quota: Quota, billing: Billing | None
    ) -> _Unposted | None:
        workspace_id, name = namespace[: namespace.index(":")], (namespace, tenant, quota.id)
        workspace = self._workspaces.get(workspace_id)
        if workspace is None:
            workspace = self._workspaces[workspace_id] = _Workspace()
        unposted = workspace.unposted.get(name)
        if unposted is None:
            if len(workspace.unposted) < MAX_UNPOSTED_QUOTAS:
                return workspace.unposted.setdefault(name, _Unposted(quota, billing))
            if self._warnings.take_turn(time.monotonic()):
                logger.warning("The books of workspace %s are falling behind.", workspace_id)
        elif billing and billing.generation >= (unposted.billing or DEFAULT_BILLING).generation:
            unposted.quota, unposted.billing = quota, billing
        return unposted

    async def _round_in_background(self, workspace_id: str) -> None:
        try:
            await self._round(workspace_id)
        except Exception as error:
            log_failure(error)

    async def _round(self, workspace_id: str) -> None:
        workspace = self._workspaces[workspace_id]
        async with workspace.lock:
            started = time.monotonic()
            workspace.due_at = started + MAX_ROUND_SECONDS / 2
            await self._finish_round(workspace_id, workspace)  # One that a failure interrupted.
            workspace.in_round.extend(workspace.unposted.items())
            workspace.unposted = {}
            await self._finish_round(workspace_id, workspace)
            pause = (time.monotonic() - started) * _PAUSE_PER_SECOND_OF_WORK
            workspace.due_at = started + min(pause, MAX_ROUND_SECONDS - TICK_SECONDS)

    async def _finish_round(self, workspace_id: str, workspace: _Workspace) -> None:
        while workspace.posting or workspace.in_round:
            async with self._slots:
                if not workspace.posting:
                    count = min(len(workspace.in_round), ROWS_PER_STEP)
                    taken = [workspace.in_round.popleft() for _ in range(count)]
                    workspace.posting = await self._observe(taken)
                    workspace.number += 1
                posted = await self._post(workspace_id, workspace)
                workspace.posting = []
                await self._repair(workspace, posted)

    async def _observe(self, taken: Sequence[tuple[_Name, _Unposted]]) -> list[_Step]:
        payers = [
            Payer._make((*namespace.split(":"), tenant)) for (namespace, tenant, _), _ in taken
        ]
        reads = [
            sync_operation(payer, each.quota, each.billing or DEFAULT_BILLING)
            for payer, (_, each) in zip(payers, taken, strict=True)
        ]
        results = await run_all(self._store, reads)
        return [
            _step(*each, payer, result)
            for each, payer, result in zip(taken, payers, results, strict=True)
        ]

    async def _post(self, workspace_id: str, workspace: _Workspace) -> list[_Step]:
        """Commits the posting, and returns the steps whose project is the workspace's own."""
        steps, now = workspace.posting, self._clock()
        if not any(each.result.metered or each.entries for each in steps):
            return steps
        async with self._database.write() as connection:
            # An SDK names its project, and nothing on its way has looked that up.
            named = projects.c.id.in_({each.name[0].split(":")[1] for each in steps})
            query = select(projects.c.id).where(named, projects.c.workspace_id == workspace_id)
            owned = set(await connection.scalars(query))
            steps = [each for each in steps if each.name[0].split(":")[1] in owned]
            entries = [entry for each in steps for entry in each.entries]
            if any(e.reported for e in entries) and not await _claim(connection, workspace, now):
                for entry in entries:
                    entry.reported = None
            await post(connection, entries, now)
            recent = now - _ANNOUNCED_AFTER_END_MS
            periods = [e for e in entries if e.quota.notify and e.period_end > recent]
            balances = [
                (each.balance, each.result.operation.billing.granted_for(each.balance.quota))
                for each in steps
                if each.balance is not None and each.running and each.balance.quota.takes_credits
            ]
            await announce(connection, self._ledger, periods, balances)
        return steps

    async def _repair(self, workspace: _Workspace, steps: Sequence[_Step]) -> None:
        def in_next_round(step: _Step) -> _Unposted:
            return workspace.unposted.setdefault(step.name, step.again)

        behind = []
        for step in steps:
            if not step.result.metered:
                in_next_round(step)
            elif step.running is not None and _repair_for(step, step.result, {}):
                # What was seen during the round was charged before the account is read again.
                seen = in_next_round(step).uses
                behind.append((step, {period: tuple(each) for period, each in seen.items()}))
        # The first reading is older than the books, so it may only seem to be behind them.
        results = await run_all(self._store, [step.result.operation for step, _ in behind])
        repairs = [
            (step, repair)
            for (step, seen_since), result in zip(behind, results, strict=True)
            if result.metered and (repair := _repair_for(step, result, seen_since))
        ]
        results = await run_all(self._store, [repair for _, repair in repairs])
        for (step, _), result in zip(repairs, results, strict=True):
            for _, use in result.quota_uses if result.metered else ():
                in_next_round(step).add(use, 0)


def _step(name: _Name, unposted: _Unposted, payer: Payer, result: Result) -> _Step:
    quota, stored = unposted.quota, result.account if result.metered else None
    periods: dict[tuple[int, int], Entry] = {}

    def entry_for(start: int, end: int, generation: int) -> Entry:
        if (start, generation) not in periods:
            periods[start, generation] = Entry(payer, quota, start, end, generation)
        return periods[start, generation]

    spent, observed_spent = NO_SPENDING, NO_SPENDING
    for period, figures in unposted.uses.items():
        entry = entry_for(*period)
        entry.reported = added(entry.reported or NO_USE, tuple(figures))
        entry.largest_size = unposted.largest_sizes.get(period, 0)
        spent = added(spent, tuple(figures[2:4]))
    if stored is not None:
        entry = entry_for(stored.period_start, stored.period_end, stored.generation)
        entry.observed, observed_spent = of_account(stored)
    running = balance = None
    if result.metered and unposted.billing is not None:
        account = running_account(result)
        running = entry_for(account.period_start, account.period_end, account.generation)
        running.is_running = True
        if stored is not None:  # A tenant's new period is listed although it has no use yet.
            running.observed = running.observed or NO_USE
    if any(spent + observed_spent) or (running and result.operation.billing.granted_for(quota)):
        balance = Entry(payer, quota)
        balance.reported = spent if any(spent) else None
        balance.observed = observed_spent if any(observed_spent) else None
    entries = [*periods.values()] if balance is None else [*periods.values(), balance]
    return _Step(name, _Unposted(quota, unposted.billing), result, entries, running, balance)


def _repair_for(
    step: _Step, result: Result, seen_since: dict[tuple[int, int, int], tuple[int, ...]]
) -> Operation | None:
    account, running = running_account(result), step.running
    assert running is not None
    if (account.period_start, account.generation) != (running.period_start, running.generation):
        return None
    use = running.sources
    spent = step.balance.sources if step.balance else Sources(NO_SPENDING, NO_SPENDING)
    for (start, _, generation), figures in seen_since.items():
        spent = spent.updated(figures[2:4], None)
        if (start, generation) == (account.period_start, account.generation):
            use = use.updated(figures, None)
    return repair_for(result, account, use, spent)


async def _claim(connection: AsyncConnection, workspace: _Workspace, now: int) -> bool:
    """Records a posting's number, and returns False if that posting was committed before."""
    row = {"number": workspace.number, "posted_at": now}
    insert = upsert(connection, quota_postings).values(writer_id=workspace.writer_id, **row)
    claim = insert.on_conflict_do_update(
        index_elements=["writer_id"], set_=row, where=quota_postings.c.number < workspace.number
    )
    return (await connection.execute(claim.returning(quota_postings.c.number))).first() is not None

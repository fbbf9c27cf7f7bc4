"""Runs the rounds that keep the books and the counter store in step, for the quotas in use.

A round posts each such account to the books, and repairs it if the books know more. A check
therefore runs no SQL, and the writes grow with the tenants that are active, not with their calls.
Each workspace has rounds of its own.
"""

import asyncio
import logging
import time
import uuid
from collections import deque
from contextlib import suppress
from functools import partial

from tidegate._core.errors import TidegateError
from tidegate._core.limits import Quota
from tidegate._core.operations import Operation, Result
from tidegate._core.quotas import Billing
from tidegate._core.subjects import project_namespace
from tidegate._counters.clock import Clock, Pace
from tidegate._counters.failover import WARNING_INTERVAL_SECONDS
from tidegate._counters.store import Runner
from tidegate._server.db.database import Database
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.quotas.books import ROWS_PER_STEP, Payer
from tidegate._server.features.quotas.postings import (
    Line,
    Posting,
    PostingId,
    commit,
    lines_of,
    observe,
)
from tidegate._server.features.quotas.repairs import repair
from tidegate._server.features.quotas.routine import RoutinePosting
from tidegate._server.features.quotas.unposted import AccountName, Unposted
from tidegate._server.web.background import BACKGROUND_TASK, log_failure
from tidegate._server.web.shared_calls import SharedCalls

TICK_SECONDS = 0.25
MAX_ROUND_SECONDS = 2.75
"""The longest time from the start of one round to the next, unless a round takes longer."""
MAX_UNPOSTED_QUOTAS = 250_000

_PAUSE_PER_SECOND_OF_WORK = 40
_CONCURRENT_POSTINGS = 2
_CONCURRENT_REPAIRS = 3
_SHUTDOWN_TIMEOUT_SECONDS = 20

logger = logging.getLogger("tidegate")


class _Workspace:
    def __init__(self, workspace_id: str) -> None:
        self.id, self.writer_id = workspace_id, str(uuid.uuid4())
        self.unposted: dict[AccountName, Unposted] = {}
        self.in_round: deque[tuple[AccountName, Unposted]] = deque()
        self.posting: RoutinePosting | Posting | None = None
        """Kept until it is surely committed."""
        self.expects_routine = True
        """False for the rest of a round in which most of a posting was not routine."""
        self.rounds = self.postings = 0
        """How many of each have begun."""
        self.lock = asyncio.Lock()
        self.due_at = 0.0

    def has_work(self) -> bool:
        return bool(self.unposted or self.in_round or self.posting)

    def next_posting_id(self) -> PostingId:
        self.postings += 1
        return PostingId(self.id, self.writer_id, self.postings)


class Bookkeeper:
    def __init__(self, database: Database, store: Runner, ledger: Ledger, clock: Clock) -> None:
        self._database, self._store, self._ledger, self._clock = database, store, ledger, clock
        self._workspaces: dict[str, _Workspace] = {}
        self._latest = _Workspace("")
        """The workspace that was last watched, which the next check is most likely to be in."""
        self._rounds = SharedCalls[None]()
        self._slots = asyncio.Semaphore(_CONCURRENT_POSTINGS)
        self._warnings = Pace(WARNING_INTERVAL_SECONDS)

    def note(self, result: Result) -> None:
        """Takes the result of an operation that has quotas."""
        operation, uses = result.operation, result.quota_uses if result.metered else ()
        for index, use in uses:
            quota = operation.limits.counted[index].quota
            assert quota is not None
            name = operation.namespace, operation.tenant or "", quota.id
            seen = self._latest.unposted.get(name)
            # Nearly every charge is like its account's last one, and needs only these sums.
            if (
                seen is not None
                and seen.charged_to is quota
                and seen.billing is operation.billing
                and seen.period_start == use.period_start
                and seen.generation == use.generation
                and use.used > 0
            ):
                seen.used += use.used
                if use.credits or use.overage:
                    seen.credits += use.credits
                    seen.overage += use.overage
            elif (seen := self._watch_for(operation, index)) is not None:
                seen.add(use, quota)
        # A quota with no use is watched too. Only a reservation can have two uses of one quota.
        if operation.hold is not None or len(uses) < len(operation.limits.quotas):
            for index in operation.limits.quotas:
                self._watch_for(operation, index)

    def watch(self, payer: Payer, quota: Quota, billing: Billing | None) -> None:
        """Includes an account in the next round. With no billing, it is only observed."""
        self._watch(project_namespace(*payer[:3]), payer.tenant_id, quota, billing)

    async def tick(self) -> None:
        """Starts a round for each workspace that is due one."""
        now = time.monotonic()
        for workspace in self._workspaces.values():
            if workspace.has_work() and now >= workspace.due_at and not workspace.lock.locked():
                self._rounds.start(workspace.id, partial(self._round_in_background, workspace))

    async def flush(self, workspace_id: str, seconds: float) -> None:
        """Posts all that this worker has seen of a workspace, waiting at most `seconds`."""
        if (workspace := self._workspaces.get(workspace_id)) is not None:
            # A round that has begun can't be shared, since it lacks the latest calls.
            next_round = workspace_id, workspace.rounds
            with suppress(TidegateError):
                await self._rounds.join(next_round, partial(self._round, workspace), seconds)

    async def aclose(self) -> None:
        await self._rounds.drain(_SHUTDOWN_TIMEOUT_SECONDS)
        for _ in range(2):  # The second round posts what the first one's repairs have moved.
            seconds = _SHUTDOWN_TIMEOUT_SECONDS / 2
            await asyncio.gather(*(self.flush(each, seconds) for each in self._workspaces))
        if any(each.posting or each.in_round for each in self._workspaces.values()):
            logger.error("The last use of quotas could not be stored. Only the counters have it.")

    def _watch_for(self, operation: Operation, index: int) -> Unposted | None:
        quota = operation.limits.counted[index].quota
        assert quota is not None
        namespace, tenant, billing = operation.namespace, operation.tenant or "", operation.billing
        seen = self._latest.unposted.get((namespace, tenant, quota.id))
        if seen is None or seen.quota is not quota or seen.billing is not billing:
            return self._watch(namespace, tenant, quota, billing)
        return seen

    def _watch(
        self, namespace: str, tenant: str, quota: Quota, billing: Billing | None
    ) -> Unposted | None:
        workspace_id, name = namespace.partition(":")[0], (namespace, tenant, quota.id)
        workspace = self._workspaces.get(workspace_id)
        if workspace is None:
            workspace = self._workspaces[workspace_id] = _Workspace(workspace_id)
        self._latest, seen = workspace, workspace.unposted.get(name)
        if seen is None:
            if len(workspace.unposted) < MAX_UNPOSTED_QUOTAS:
                seen = workspace.unposted[name] = Unposted(quota=quota, billing=billing)
            elif self._warnings.take_turn(time.monotonic()):
                logger.warning("The books of workspace %s are falling behind.", workspace_id)
        elif billing and (seen.billing is None or billing.generation >= seen.billing.generation):
            seen.quota, seen.billing, seen.charged_to = quota, billing, None
        return seen

    async def _round_in_background(self, workspace: _Workspace) -> None:
        try:
            await self._round(workspace)
        except Exception as error:
            log_failure(error)

    async def _round(self, workspace: _Workspace) -> None:
        async with workspace.lock:
            started = time.monotonic()
            workspace.due_at = started + MAX_ROUND_SECONDS / 2
            await self._finish_round(workspace)  # One that a failure interrupted.
            workspace.in_round.extend(workspace.unposted.items())
            workspace.unposted, workspace.expects_routine = {}, True
            workspace.rounds += 1
            has_restored = await self._finish_round(workspace)
            # If the store was lost, more accounts are waiting to be restored.
            pause = 0 if has_restored else (time.monotonic() - started) * _PAUSE_PER_SECOND_OF_WORK
            workspace.due_at = started + min(pause, MAX_ROUND_SECONDS - TICK_SECONDS)

    async def _finish_round(self, workspace: _Workspace) -> bool:
        """Posts and repairs the rest of the round. Returns whether it restored a lost account."""
        # Repairs mostly wait for answers, so they run beside the postings that follow.
        repairs: list[asyncio.Task[bool]] = []
        try:
            while workspace.posting or workspace.in_round:
                lines = await self._post_next(workspace)
                work = repair(self._store, self._database, lines, workspace.unposted)
                repairs.append(asyncio.create_task(work, name=BACKGROUND_TASK))
                if len(repairs) >= _CONCURRENT_REPAIRS:
                    await repairs[-_CONCURRENT_REPAIRS]
        finally:
            # A repair reads `unposted`, so none may outlast its round, even after a failure.
            await asyncio.gather(*repairs, return_exceptions=True)
        return True in [each.result() for each in repairs]  # This raises any failure.

    async def _post_next(self, workspace: _Workspace) -> list[Line]:
        """Posts some accounts, and returns the lines of those that were not routine."""
        async with self._slots:
            posting = workspace.posting = workspace.posting or await self._next_of(workspace)
            if isinstance(posting, RoutinePosting):
                if posting.has_news():
                    await self._commit(posting)
                lines = await lines_of(posting.rest())
                # After the store was lost, trying the short way first would delay each repair.
                workspace.expects_routine = len(lines) <= ROWS_PER_STEP // 2
                posting = workspace.posting = Posting(workspace.next_posting_id(), lines)
            if posting.has_news():
                await self._commit(posting)
            workspace.posting = None
            return posting.lines

    async def _next_of(self, workspace: _Workspace) -> RoutinePosting | Posting:
        count = min(len(workspace.in_round), ROWS_PER_STEP)
        accounts = [workspace.in_round.popleft() for _ in range(count)]
        steps = observe(self._store, accounts)
        if not workspace.expects_routine:
            lines = [line async for sightings in steps for line in await lines_of(sightings)]
            return Posting(workspace.next_posting_id(), lines)
        posting = RoutinePosting(workspace.next_posting_id())
        async for sightings in steps:
            posting.add(sightings)
        return posting

    async def _commit(self, posting: RoutinePosting | Posting) -> None:
        async with self._database.write() as connection:
            if isinstance(posting, RoutinePosting):
                await posting.commit(connection, self._clock())
            else:
                await commit(connection, posting, self._ledger, self._clock())

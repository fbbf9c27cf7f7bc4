"""Makes the calls of async runs. Each queue has a worker of its own, so none waits for another."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._counters.clock import Timekeeper
from tidegate._server.db.database import Database
from tidegate._server.features.workflows import calls
from tidegate._server.features.workflows.calls import Call, Outcome
from tidegate._server.features.workflows.queues import TOPIC, Queue, Queues
from tidegate._server.features.workflows.tables import run_queues
from tidegate._server.features.workflows.turns import Ask, Turns
from tidegate._server.outbound.leases import Lease, Leases
from tidegate._server.outbound.pump import Pump, through_outages
from tidegate._server.outbound.retries import retry_wait_ms
from tidegate._server.outbound.sender import Sender
from tidegate._server.outbound.wakeups import Wakeups
from tidegate._server.settings import Settings
from tidegate._server.web.background import BACKGROUND_TASK, repeating

MAX_DISPATCHED_TENANTS = 500
SHARED_CALLS = 2_000

_MORE_WORK = "runs-added"
_WATCH_SECONDS = 0.25
_SHORTEST_WATCH_SECONDS = 0.01
_OUTPUT_SECONDS = 1.0
_MAKE_WAY_SECONDS = 0.04


@dataclass
class _Worker:
    lease: Lease
    workspace_id: str
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    calls: dict[str, asyncio.Task[Outcome]] = field(default_factory=dict)
    queue: Queue | None = None
    """As its last turn left it. None before the first, and after one that failed."""


class Dispatcher:
    def __init__(
        self,
        database: Database,
        queues: Queues,
        turns: Turns,
        sender: Sender,
        wakeups: Wakeups,
        settings: Settings,
        time: Timekeeper,
    ) -> None:
        self._database = database
        self._turns = turns
        self._sender = sender
        self._wakeups = wakeups
        self._settings = settings
        self._clock = time.now_ms
        self._workers: dict[str, _Worker] = {}
        self._has_news_for_others = False
        self._starting: set[str] = set()
        self._none_starting = asyncio.Event()
        self._leases = Leases(database, run_queues, time.now_ms, settings.lease_seconds)
        self.pump = Pump(
            TOPIC,
            self._leases,
            wakeups,
            time.monotonic,
            claim=self._claim,
            work=self._work,
            places=MAX_DISPATCHED_TENANTS,
        )
        queues.listeners.append(self._notice)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with repeating(self._watch, _SHORTEST_WATCH_SECONDS):
            async with self.pump.running():
                yield
            self._wakeups.signal(_MORE_WORK).set()

    async def _claim(self, connection: AsyncConnection, most: int) -> dict[Lease, str]:
        leases = {lease.row_id: lease for lease in await self._leases.claim(connection, most)}
        if not leases:
            return {}
        owners = select(*run_queues.c["id", "workspace_id"]).where(run_queues.c.id.in_(leases))
        return {leases[row.id]: row.workspace_id for row in await connection.execute(owners)}

    async def _work(self, lease: Lease, workspace_id: str) -> None:
        worker = self._workers[lease.row_id] = _Worker(lease, workspace_id)
        try:
            while await through_outages(partial(self._turn, worker)):
                await worker.woken.wait()
                await self._make_way()
        finally:
            if self._workers.get(lease.row_id) is worker:
                del self._workers[lease.row_id]
            # The lease's next holder makes these calls again.
            for task in worker.calls.values():
                task.cancel()
            await asyncio.gather(*worker.calls.values(), return_exceptions=True)

    async def _make_way(self) -> None:
        """Let an idle tenant's run start first: a backlog would slow each step of that start."""
        if self._starting:
            try:
                async with asyncio.timeout(_MAKE_WAY_SECONDS):
                    await self._none_starting.wait()
            except TimeoutError:
                self._starting.clear()  # Another node may have taken them.

    async def _turn(self, worker: _Worker) -> bool:
        """False once the worker holds no lease."""
        worker.woken.clear()
        outcomes = [task.result() for task in worker.calls.values() if task.done()]
        under_way = {run_id for run_id, task in worker.calls.items() if not task.done()}
        recovers, worker.queue = worker.queue is None, None
        share = max(SHARED_CALLS // max(len(self._workers), 1), 1)
        most = max(min(self._settings.run_concurrency, share) - len(under_way), 0)
        if self.pump.wants_places_back and not recovers:
            most = 0
        ask = Ask(worker.lease, worker.workspace_id, outcomes, under_way, most, recovers)
        turn = await self._turns.take(ask)
        self._starting.discard(worker.lease.row_id)
        if not self._starting:
            self._none_starting.set()
        if turn is None:
            return False
        worker.queue, new = turn
        for outcome in outcomes:
            del worker.calls[outcome.call.run_id]
        for call in new:
            task = asyncio.create_task(self._call(call), name=BACKGROUND_TASK)
            task.add_done_callback(lambda _: worker.woken.set())
            worker.calls[call.run_id] = task
        return True

    async def _call(self, call: Call) -> Outcome:
        reply = await calls.send(
            self._sender,
            call,
            self._clock(),
            seconds=self._settings.run_timeout_seconds,
            most_bytes=calls.KEPT_OUTPUT_BYTES,
            body_seconds=_OUTPUT_SECONDS,
        )
        wait = None
        if calls.may_pass(reply):
            wait = retry_wait_ms(self._settings.run_retry_seconds, call.failures + 1, reply)
        retry_ms = None if wait is None else self._clock() + wait
        return Outcome(call, reply, calls.reason_of(reply), retry_ms)

    def _notice(self, queue_id: str, is_leased: bool) -> None:
        if not is_leased:
            self._starting.add(queue_id)
            self._none_starting.clear()
        elif worker := self._workers.get(queue_id):
            worker.woken.set()
        else:
            self._has_news_for_others = True
            self._wakeups.signal(_MORE_WORK).set()

    async def _watch(self) -> None:
        """Wakes the workers for which time, or another node, has made work. One query for all."""
        signal = self._wakeups.signal(_MORE_WORK)
        with suppress(TimeoutError):
            async with asyncio.timeout(_WATCH_SECONDS):
                await signal.wait()
        signal.clear()
        if self._has_news_for_others:
            self._has_news_for_others = False
            with suppress(TidegateError):
                await self._wakeups.wake_other_nodes(_MORE_WORK)
        if not (workers := dict(self._workers)):
            return
        states = select(*run_queues.c["id", "turn", "lease"]).where(run_queues.c.id.in_(workers))
        async with self._database.read() as connection:
            found = {row.id: (row.turn, row.lease) for row in await connection.execute(states)}
        for queue_id, worker in workers.items():
            if (queue := worker.queue) is not None:
                is_due = queue.wake_ms is not None and queue.wake_ms <= self._clock()
                if is_due or found.get(queue_id) != (queue.turn, queue.lease):
                    worker.woken.set()

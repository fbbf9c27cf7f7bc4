"""Makes the calls of async runs. Each queue has its own consumer, so none waits for another."""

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
from tidegate._server.features.workflows.calls import Call, CallResult
from tidegate._server.features.workflows.queues import TOPIC, Queue, Queues
from tidegate._server.features.workflows.run_scheduler import RunScheduler, ScheduleRequest
from tidegate._server.features.workflows.tables import run_queues
from tidegate._server.outbound.leases import Lease, Leases
from tidegate._server.outbound.retries import retry_wait_ms
from tidegate._server.outbound.sender import Sender
from tidegate._server.outbound.wakeups import Wakeups
from tidegate._server.outbound.worker import Worker, retry_during_outage
from tidegate._server.settings import Settings
from tidegate._server.web.background import BACKGROUND_TASK, repeating

MAX_DISPATCHED_TENANTS = 500
SHARED_CALLS = 2_000

_MORE_WORK = "runs-added"
_WATCH_SECONDS = 0.25
_SHORTEST_WATCH_SECONDS = 0.01
_OUTPUT_SECONDS = 1.0
_YIELD_SECONDS = 0.04


@dataclass
class _Consumer:
    """Holds the state of one leased queue: its lease and the calls in flight."""

    lease: Lease
    workspace_id: str
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    calls: dict[str, asyncio.Task[CallResult]] = field(default_factory=dict)
    queue: Queue | None = None
    """The queue as its last step left it. It is None before the first, and after a failed one."""


class Dispatcher:
    """Leases the queues that have runs ready, and calls their targets."""

    def __init__(
        self,
        database: Database,
        queues: Queues,
        scheduler: RunScheduler,
        sender: Sender,
        wakeups: Wakeups,
        settings: Settings,
        time: Timekeeper,
    ) -> None:
        self._database = database
        self._queues = queues
        self._scheduler = scheduler
        self._sender = sender
        self._wakeups = wakeups
        self._settings = settings
        self._clock = time.now_ms
        self._consumers: dict[str, _Consumer] = {}
        self._must_wake_other_nodes = False
        self._starting: set[str] = set()
        self._none_starting = asyncio.Event()
        self._leases = Leases(database, run_queues, time.now_ms, settings.lease_seconds)
        self.worker = Worker(
            TOPIC,
            self._leases,
            wakeups,
            time.monotonic,
            claim=self._claim,
            work=self._work,
            concurrency=MAX_DISPATCHED_TENANTS,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._queues.listeners.append(self._notice)
        async with repeating(self._watch, _SHORTEST_WATCH_SECONDS):
            async with self.worker.running():
                yield
            self._wakeups.signal(_MORE_WORK).set()

    async def _claim(self, connection: AsyncConnection, max_calls: int) -> dict[Lease, str]:
        leases = {lease.row_id: lease for lease in await self._leases.claim(connection, max_calls)}
        if not leases:
            return {}
        owners = select(*run_queues.c["id", "workspace_id"]).where(run_queues.c.id.in_(leases))
        return {leases[row.id]: row.workspace_id for row in await connection.execute(owners)}

    async def _work(self, lease: Lease, workspace_id: str) -> None:
        consumer = self._consumers[lease.row_id] = _Consumer(lease, workspace_id)
        try:
            while await retry_during_outage(partial(self._step, consumer)):
                await consumer.woken.wait()
                await self._yield_to_starting()
        finally:
            if self._consumers.get(lease.row_id) is consumer:
                del self._consumers[lease.row_id]
            # The lease's next holder makes these calls again.
            for task in consumer.calls.values():
                task.cancel()
            await asyncio.gather(*consumer.calls.values(), return_exceptions=True)

    async def _yield_to_starting(self) -> None:
        """Lets an idle tenant's run start first, since a backlog would slow each step of it."""
        if self._starting:
            try:
                async with asyncio.timeout(_YIELD_SECONDS):
                    await self._none_starting.wait()
            except TimeoutError:
                self._starting.clear()  # Another node may have taken them.

    async def _step(self, consumer: _Consumer) -> bool:
        """Records the calls that ended and starts the next.

        Returns False once the lease is gone.
        """
        consumer.woken.clear()
        results = [task.result() for task in consumer.calls.values() if task.done()]
        in_flight = {run_id for run_id, task in consumer.calls.items() if not task.done()}
        recovers, consumer.queue = consumer.queue is None, None
        share = max(SHARED_CALLS // max(len(self._consumers), 1), 1)
        max_calls = max(min(self._settings.run_concurrency, share) - len(in_flight), 0)
        if self.worker.should_yield and not recovers:
            max_calls = 0
        request = ScheduleRequest(
            consumer.lease, consumer.workspace_id, results, in_flight, max_calls, recovers
        )
        scheduled = await self._scheduler.schedule(request)
        self._starting.discard(consumer.lease.row_id)
        if not self._starting:
            self._none_starting.set()
        if scheduled is None:
            return False
        consumer.queue, new = scheduled
        for result in results:
            del consumer.calls[result.call.run_id]
        for call in new:
            task = asyncio.create_task(self._call(call), name=BACKGROUND_TASK)
            task.add_done_callback(lambda _: consumer.woken.set())
            consumer.calls[call.run_id] = task
        return True

    async def _call(self, call: Call) -> CallResult:
        reply = await calls.send(
            self._sender,
            call,
            self._clock(),
            seconds=self._settings.run_timeout_seconds,
            max_bytes=calls.KEPT_OUTPUT_BYTES,
            body_seconds=_OUTPUT_SECONDS,
        )
        wait = None
        if calls.is_retryable(reply):
            wait = retry_wait_ms(self._settings.run_retry_seconds, call.failures + 1, reply)
        retry_ms = None if wait is None else self._clock() + wait
        return CallResult(call, reply, calls.reason_of(reply), retry_ms)

    def _notice(self, queue_id: str, is_leased: bool) -> None:
        if not is_leased:
            self._starting.add(queue_id)
            self._none_starting.clear()
        elif consumer := self._consumers.get(queue_id):
            consumer.woken.set()
        else:
            self._must_wake_other_nodes = True
            self._wakeups.signal(_MORE_WORK).set()

    async def _watch(self) -> None:
        """Wakes the consumers that time, or another node, has given work. It makes one query."""
        signal = self._wakeups.signal(_MORE_WORK)
        with suppress(TimeoutError):
            async with asyncio.timeout(_WATCH_SECONDS):
                await signal.wait()
        signal.clear()
        if self._must_wake_other_nodes:
            self._must_wake_other_nodes = False
            with suppress(TidegateError):
                await self._wakeups.wake_other_nodes(_MORE_WORK)
        if not (consumers := dict(self._consumers)):
            return
        states = select(*run_queues.c["id", "turn", "lease"]).where(run_queues.c.id.in_(consumers))
        async with self._database.read() as connection:
            found = {row.id: (row.turn, row.lease) for row in await connection.execute(states)}
        for queue_id, consumer in consumers.items():
            if (queue := consumer.queue) is not None:
                is_due = queue.wake_ms is not None and queue.wake_ms <= self._clock()
                if is_due or found.get(queue_id) != (queue.turn, queue.lease):
                    consumer.woken.set()

"""Claims due rows, gives each a task, and keeps their leases alive."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._server.outbound.leases import Lease, Leases
from tidegate._server.outbound.wakeups import Wakeups
from tidegate._server.web.background import BACKGROUND_TASK, log_failure

POLL_SECONDS = 1.0
FINISH_AT_SHUTDOWN_SECONDS = 2.0
_STOP_TIMEOUT_SECONDS = 2.0
_MIN_PAUSE_SECONDS = 0.02
_RENEWALS_PER_LEASE = 3

Job = TypeVar("Job")
T = TypeVar("T")


class Worker(Generic[Job]):
    """Runs a task for each due row of a leased table, up to `concurrency` at once.

    `claim` leases at most the given number of rows, and returns a job for each. `work` does one
    job, and must give up its lease in the transaction that records its end.
    """

    def __init__(
        self,
        topic: str,
        leases: Leases,
        wakeups: Wakeups,
        monotonic: Callable[[], float],
        *,
        claim: Callable[[AsyncConnection, int], Awaitable[Mapping[Lease, Job]]],
        work: Callable[[Lease, Job], Coroutine[Any, Any, None]],
        concurrency: int,
    ) -> None:
        self._topic = topic
        self._leases = leases
        self._wakeups = wakeups
        self._monotonic = monotonic
        self._claim, self._work = claim, work
        self._concurrency = concurrency
        self._woken = wakeups.signal(topic)
        self._tasks: dict[Lease, asyncio.Task[None]] = {}
        self._renewed_at = self._woke_others_at = -math.inf
        self._is_stopping = self._is_saturated = False

    @property
    def should_yield(self) -> bool:
        """Says whether tasks should give up their leases, as the worker is full or stopping."""
        return self._is_stopping or self._is_saturated

    def wake(self) -> None:
        self._woken.set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loop = asyncio.create_task(self._run(), name=BACKGROUND_TASK)
        try:
            yield
        finally:
            self._is_stopping = True
            self.wake()
            await _finish([loop], _STOP_TIMEOUT_SECONDS)
            if unfinished := dict(self._tasks):
                await _finish(list(unfinished.values()), FINISH_AT_SHUTDOWN_SECONDS)
                handing_over = asyncio.create_task(self._hand_over(list(unfinished)))
                await _finish([handing_over], _STOP_TIMEOUT_SECONDS)

    async def _run(self) -> None:
        longest, was_woken = min(POLL_SECONDS, self._leases.seconds / _RENEWALS_PER_LEASE), False
        while not self._is_stopping:
            self._woken.clear()
            pause = longest
            try:
                pause = min(longest, await self._step(was_woken))
            except Exception as error:
                log_failure(error)
                await asyncio.sleep(_MIN_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(max(pause, _MIN_PAUSE_SECONDS)):
                    await self._woken.wait()
            was_woken = self._woken.is_set()

    async def _step(self, was_woken: bool) -> float:
        """Renews leases and claims due rows. Returns the seconds until more will be due."""
        # Renewing comes first, or after an outage this node would claim its own work again.
        now = self._monotonic()
        if not self._tasks or now - self._renewed_at >= self._leases.seconds / _RENEWALS_PER_LEASE:
            await self._leases.renew(list(self._tasks))
            self._renewed_at = now
        # A poll only reads, so an idle node leaves SQLite's one writer alone.
        if was_woken or await self._wait() <= 0:
            await self._start_some()
        if self._woken.is_set() and len(self._tasks) < self._concurrency:
            return 0
        wait = await self._wait()
        self._is_saturated = wait <= 0 and len(self._tasks) >= self._concurrency
        if not self._is_saturated:
            return wait
        if now - self._woke_others_at >= POLL_SECONDS:
            self._woke_others_at = now
            await self._wakeups.wake_other_nodes(self._topic)
        return math.inf

    async def _wait(self) -> float:
        seconds = await self._leases.seconds_until_due()
        return math.inf if seconds is None else seconds

    async def _start_some(self) -> None:
        if free := self._concurrency - len(self._tasks):
            async with self._leases.database.write() as connection:
                jobs = await self._claim(connection, free)
            for lease, job in jobs.items():
                task = asyncio.create_task(self._work(lease, job), name=BACKGROUND_TASK)
                self._tasks[lease] = task
                task.add_done_callback(partial(self._ended, lease))

    def _ended(self, lease: Lease, task: asyncio.Task[None]) -> None:
        del self._tasks[lease]
        if not task.cancelled() and (error := task.exception()):
            log_failure(error)  # Its lease runs out, and the row is claimed again.
        if self._is_saturated:
            self.wake()

    async def _hand_over(self, leases: list[Lease]) -> None:
        try:
            await self._leases.release(leases)
            await self._wakeups.wake_other_nodes(self._topic)
        except Exception as error:
            log_failure(error)


async def retry_during_outage(record: Callable[[], Awaitable[T]]) -> T:
    """Repeats `record` until the database is back, so that a finished call is not made again.

    A commit whose answer was lost is repeated too, which `record` must make harmless.
    """
    while True:
        try:
            return await record()
        except TidegateError as error:
            if error.code != "DATABASE_UNAVAILABLE":
                raise
        await asyncio.sleep(POLL_SECONDS)


async def _finish(tasks: list[asyncio.Task[None]], seconds: float) -> None:
    """Waits for tasks, then cancels them.

    Cancelling a query waits for the database, so that wait has a time-out too.
    """
    for timeout in (seconds, _STOP_TIMEOUT_SECONDS):
        await asyncio.wait(tasks, timeout=timeout)
        for task in tasks:
            task.cancel()

"""The store for a Tidegate server. Unlike the others, it raises if the server refuses the gate."""

import asyncio
from collections.abc import Sequence

from tidegate._core.errors import TidegateError
from tidegate._core.operations import Operation, Result
from tidegate._counters.failover import Failover
from tidegate._counters.forks import abandon, notice_fork, same_process, watch_forks, when_dropped
from tidegate._counters.store import Health, Waiter
from tidegate._sdk.hosting import must_leave_no_threads
from tidegate._sdk.remote.channel import BlockingWaiter, Channel, Pending, resolve
from tidegate._sdk.remote.exchange import Exchange
from tidegate._sdk.remote.feed import Feed
from tidegate._sdk.remote.link import Project
from tidegate._sdk.remote.reporter import Reporter


class RemoteStore:
    def __init__(self, project: Project, failover: Failover, timeout: float) -> None:
        self.project = project
        self.failover = failover
        self.reporter = Reporter(project, failover.time.now_ms)
        self._exchange = Exchange(project, failover, timeout)
        self._feeds = {each: Feed(project, with_keys=each) for each in (False, True)}
        self._make_channel()
        watch_forks(self)

    def _make_channel(self) -> None:
        self._channel = Channel(self._exchange)
        # No thread refers to the store, so a gate that is dropped unclosed ends them all.
        self._finalizer = when_dropped(self, _end_threads, self._channel, self._feeds)

    def _after_fork(self) -> None:
        self._finalizer.detach()
        abandon(self._channel)
        self._make_channel()

    def feed(self, *, with_keys: bool) -> Feed:
        notice_fork()
        return self._feeds[with_keys]

    def run(self, operation: Operation) -> Result:
        if not same_process[0]:
            notice_fork()
        result = self._exchange.at_once(operation)
        if result is None:
            waiter = BlockingWaiter()
            self._channel.submit(Pending(operation, waiter, None))
            if must_leave_no_threads() and (ended := self._channel.close()):
                ended.wait()
            return waiter.wait()
        if isinstance(result, TidegateError):
            raise result
        return result

    def run_all(self, operations: Sequence[Operation]) -> list[Result]:
        notice_fork()
        waiters = [BlockingWaiter() for _ in operations]
        for operation, waiter in zip(operations, waiters, strict=True):
            if (answer := self._exchange.at_once(operation)) is None:
                self._channel.submit(Pending(operation, waiter, None))
            else:
                waiter.set_result(answer)
        return [waiter.wait() for waiter in waiters]

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        """Queues the operation. The waiter must be a future, which can take an exception."""
        if not same_process[0]:
            notice_fork()
        result = self._exchange.at_once(operation)
        if result is None:
            self._channel.submit(Pending(operation, waiter, waiter.get_loop()))
        else:
            resolve([(waiter, result)])

    def probe(self) -> None:
        self._exchange.probe()

    def health(self) -> Health:
        health = self._exchange.health()
        for feed in self._feeds.values():
            if health.lost_at is None and (since := feed.lacking_since):
                return Health("unmetered", since, health.uncounted_calls)
        return health

    def close(self) -> None:
        notice_fork()
        if ended := self._channel.close():
            ended.wait()
        for feed in self._feeds.values():
            feed.stop()
        self.reporter.close()

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)


def _end_threads(channel: Channel, feeds: dict[bool, Feed]) -> None:
    channel.close()
    for feed in feeds.values():
        feed.stop()

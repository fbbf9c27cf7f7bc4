"""The store for a Tidegate server. Unlike the others, it raises if the server refuses the gate."""

import asyncio
import weakref

from tidegate._core.errors import TidegateError
from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._counters.failover import Failover
from tidegate._counters.forks import abandon, watch_forks
from tidegate._counters.store import Health, Waiter
from tidegate._sdk.remote.channel import Channel
from tidegate._sdk.remote.exchange import Exchange
from tidegate._sdk.remote.feed import Feed
from tidegate._sdk.remote.project import Project
from tidegate._sdk.remote.reporter import Reporter
from tidegate._sdk.remote.waiters import Pending, Slot, resolve


class RemoteStore:
    def __init__(self, project: Project, failover: Failover, timeout: float) -> None:
        self.project = project
        self.failover = failover
        self.reporter = Reporter(project, failover.time.now_ms)
        self._exchange = Exchange(project, failover, timeout)
        self._feeds = {each: Feed(project, with_keys=each) for each in (False, True)}
        self._start_afresh()
        watch_forks(self)

    def _start_afresh(self) -> None:
        self._channel = Channel(self._exchange)
        # No thread refers to the store, so a gate that is dropped unclosed ends them all.
        self._finalizer = weakref.finalize(self, _end_threads, self._channel, self._feeds)
        self._finalizer.atexit = False

    def _after_fork(self) -> None:
        self._finalizer.detach()
        abandon(self._channel)
        self._start_afresh()

    def feed(self, *, with_keys: bool) -> Feed:
        return self._feeds[with_keys]

    def check(self, terms: Terms, space: str, tenant: str | None, key: str | None) -> Verdict:
        question = terms, space, tenant, key
        result = self._exchange.at_once(question)
        if result is None:
            slot = Slot()
            self._channel.submit(Pending(question, slot, None))
            return slot.wait()
        if isinstance(result, TidegateError):
            raise result
        return result

    def submit(
        self, terms: Terms, space: str, tenant: str | None, key: str | None, waiter: Waiter
    ) -> None:
        """The waiter must be a future, which can take an exception."""
        question = terms, space, tenant, key
        result = self._exchange.at_once(question)
        if result is None:
            self._channel.submit(Pending(question, waiter, waiter.get_loop()))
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

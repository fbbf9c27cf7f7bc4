"""The store for one Redis server: a channel for threads, one for each event loop, and a probe."""

import asyncio
import weakref
from collections import deque
from contextlib import suppress

from tidegate._core.limits import Limit
from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._counters.failover import Breaker
from tidegate._counters.forks import abandon, watch_forks
from tidegate._counters.redis.batch import Batch, Check
from tidegate._counters.redis.caller import BlockingCaller
from tidegate._counters.redis.loop_channel import LoopChannel
from tidegate._counters.redis.server import STORE_ERRORS, Server, describe
from tidegate._counters.redis.thread_channel import Slot, ThreadChannel
from tidegate._counters.store import Health, Waiter

# PING succeeds on a Redis that is read-only or out of memory, so the probe is a real check.
_PROBE = Terms(
    [Limit(id="probe", limit=1_000_000_000, window_ms=1_000)], 1, has_key=True, has_tenant=False
)
PROBE_SPACE = "#probe"


class RedisStore:
    def __init__(self, server: Server, breaker: Breaker) -> None:
        self.server = server
        self.breaker = breaker
        self._start_afresh()
        watch_forks(self)

    def _start_afresh(self) -> None:
        self._threads = ThreadChannel(self.server, self.breaker)
        self._loops: dict[asyncio.AbstractEventLoop, LoopChannel] = {}
        # A loop keeps its connections alive, so a gate that is dropped unclosed must end them.
        self._finalizer = weakref.finalize(self, _close_soon, self._loops)
        self._finalizer.atexit = False

    def _after_fork(self) -> None:
        self._finalizer.detach()
        abandon(self._loops)
        self._start_afresh()

    def check(self, terms: Terms, space: str, tenant: str | None, key: str | None) -> Verdict:
        if self.breaker.lost:
            return self._while_lost(terms, space, tenant, key)
        verdict: Verdict = self._threads.check(terms, space, tenant, key)
        return verdict

    def submit(
        self, terms: Terms, space: str, tenant: str | None, key: str | None, waiter: Waiter
    ) -> None:
        if not self.breaker.lost:
            channel = self._loops.get(waiter.get_loop()) or self._open_channel()
            channel.submit((terms, space, tenant, key, waiter))
        elif not waiter.done():
            waiter.set_result(self._while_lost(terms, space, tenant, key))

    def probe(self) -> None:
        self.probe_with("probe")

    def probe_with(self, key: str) -> None:
        check: Check = (_PROBE, PROBE_SPACE, None, key, Slot())
        caller = BlockingCaller(self.server)
        try:
            batch = Batch(deque([check]), self.server, self.breaker)
            caller.prepare()
            caller.send(batch.request())
            while batch.awaited:
                caller.send(batch.hear(caller.read()))
        except STORE_ERRORS as error:
            self.breaker.lose(describe(error))
        else:
            self.breaker.regain()
        finally:
            caller.close()

    def health(self) -> Health:
        return self.breaker.failover.health()

    def close(self) -> None:
        self._threads.close()

    async def aclose(self) -> None:
        """Close this loop's channel. Each other loop's closes when that loop ends."""
        channel = self._loops.pop(asyncio.get_running_loop(), None)
        if channel is not None:
            await channel.aclose()

    def _while_lost(self, terms: Terms, space: str, tenant: str | None, key: str | None) -> Verdict:
        verdict = self.breaker.verdict(terms, space, tenant, key)
        self.breaker.probe_when_due(self.probe)
        return verdict

    def _open_channel(self) -> LoopChannel:
        for loop in list(self._loops):
            if loop.is_closed():
                self._loops.pop(loop, None)
        channel = LoopChannel(self.server, self.breaker)
        self._loops[channel.loop] = channel
        return channel


def _close_soon(channels: dict[asyncio.AbstractEventLoop, LoopChannel]) -> None:
    for loop, channel in channels.items():
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(channel.close)

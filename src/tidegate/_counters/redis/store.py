"""The store for one Redis server: a channel for threads, one for each event loop, and a probe."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from tidegate._core.operations import Operation, Result
from tidegate._counters.failover import Breaker
from tidegate._counters.forks import abandon, notice_fork, same_process, watch_forks, when_dropped
from tidegate._counters.redis.batch import Batch
from tidegate._counters.redis.loop_channel import LoopChannel
from tidegate._counters.redis.server import STORE_ERRORS, BlockingConnection, Server, describe
from tidegate._counters.redis.thread_channel import BlockingWaiter, ThreadChannel
from tidegate._counters.store import Health, Waiter, probe_operation


class RedisStore:
    def __init__(self, server: Server, breaker: Breaker) -> None:
        self.server = server
        self.breaker = breaker
        self.failover = breaker.failover
        self._make_channels()
        watch_forks(self)

    def _make_channels(self) -> None:
        self._threads = ThreadChannel(self.server, self.breaker)
        self._loops: dict[asyncio.AbstractEventLoop, LoopChannel] = {}
        # A loop keeps its connections alive, so a gate that is dropped unclosed must end them.
        self._finalizer = when_dropped(self, _close_soon, self._loops)

    def _after_fork(self) -> None:
        self._finalizer.detach()
        abandon(self._loops)
        self._make_channels()

    def run(self, operation: Operation) -> Result:
        if not same_process[0]:
            notice_fork()
        if self.breaker.tripped:
            return self._while_tripped(operation)
        result: Result = self._threads.run(operation)
        return result

    def run_all(self, operations: Sequence[Operation]) -> list[Result]:
        notice_fork()
        if self.breaker.tripped:
            return [self._while_tripped(operation) for operation in operations]
        return self._threads.run_all(operations)

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        if not same_process[0]:
            notice_fork()
        if not self.breaker.tripped:
            channel = self._loops.get(waiter.get_loop()) or self._open_channel()
            channel.submit((operation, waiter))
        elif not waiter.done():
            waiter.set_result(self._while_tripped(operation))

    def probe(self) -> None:
        self.probe_with("probe")

    def probe_with(self, key: str) -> None:
        connection = BlockingConnection(self.server)
        try:
            batch = Batch(
                deque([(probe_operation(key), BlockingWaiter())]), self.server, self.breaker
            )
            connection.prepare()
            connection.send(batch.request())
            while batch.awaited:
                connection.send(batch.receive(connection.read()))
        except STORE_ERRORS as error:
            self.breaker.trip(describe(error))
        else:
            batch.note_room()
            self.breaker.reset()
        finally:
            connection.close()

    def primaries(self) -> list[Server]:
        return [self.server]

    def health(self) -> Health:
        return self.breaker.failover.health()

    def close(self) -> None:
        notice_fork()
        self._threads.close()

    async def aclose(self) -> None:
        """Closes this loop's channel. Each other loop's closes when that loop ends."""
        notice_fork()
        channel = self._loops.pop(asyncio.get_running_loop(), None)
        if channel is not None:
            await channel.aclose()

    def _while_tripped(self, operation: Operation) -> Result:
        result = self.breaker.unmetered(operation)
        self.breaker.probe_when_due(self.probe)
        return result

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

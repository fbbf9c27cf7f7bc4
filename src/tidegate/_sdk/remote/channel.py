"""Makes a process's batch calls in a thread. Operations that arrive during one share the next.

No event loop does the I/O, so a loop that is busy, cancelled or gone can't look like an outage,
and short-lived loops share one connection.
"""

import asyncio
import logging
import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from tidegate._core.errors import TidegateError
from tidegate._core.operations import Operation, Result
from tidegate._counters.failover import in_background
from tidegate._sdk.remote.exchange import Answer, Exchange, Verdicts
from tidegate._sdk.remote.link import Dropped, Link, NotRun, Unreachable

MAX_CHECKS_PER_CALL = 500
_IDLE_SECONDS = 30.0
# Sockets time out by themselves. The watchdog is for a name look-up that hangs, or a reply that
# drips. It counts ticks that it really ran, so a process that was paused is not a slow server.
_TICKS_PER_TIMEOUT = 2
_TICKS_PER_CALL = 3 * _TICKS_PER_TIMEOUT

logger = logging.getLogger("tidegate")


class Pending(NamedTuple):
    operation: Operation
    waiter: Any
    """A future, or a BlockingWaiter."""
    loop: asyncio.AbstractEventLoop | None


class BlockingWaiter:
    """Holds the answer for a thread that is waiting for it."""

    __slots__ = ("_abandoned", "_result", "_unfilled")

    def __init__(self) -> None:
        self._abandoned = False
        self._unfilled = threading.Lock()
        self._unfilled.acquire()

    def done(self) -> bool:
        return self._abandoned

    def set_result(self, result: Answer) -> None:
        self._result = result
        self._unfilled.release()

    set_exception = set_result

    def wait(self) -> Result:
        try:
            self._unfilled.acquire()
        finally:
            self._abandoned = True
        if isinstance(self._result, TidegateError):
            raise self._result
        return self._result


class _Sender:
    """One sending thread. Once its channel has replaced it, what it receives is ignored."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.in_flight: list[Pending] | None = None
        self.closing = False
        self.ended = threading.Event()


class Channel:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._queue: deque[Pending] = deque()
        self._lock = threading.RLock()  # A dropped gate's finalizer may run while it is held.
        self._arrival = threading.Condition(self._lock)
        self._sender: _Sender | None = None

    def submit(self, pending: Pending) -> None:
        with self._lock:
            self._queue.append(pending)
            if self._sender is None:
                self._start()
            elif len(self._queue) == 1:
                self._arrival.notify()

    def close(self) -> threading.Event | None:
        """Lets the waiting operations finish, and returns an event that is set once they have."""
        with self._lock:
            if self._sender is None:
                return None
            self._sender.closing = True
            self._arrival.notify()
            return self._sender.ended

    def _start(self) -> None:
        sender = self._sender = _Sender(Link(self._exchange.project, self._exchange.timeout))
        if not all(in_background(partial(work, sender)) for work in (self._watch, self._serve)):
            self._give_up(sender, "the process can start no more threads")

    def _serve(self, sender: _Sender) -> None:
        try:
            with closing(sender.link):
                while (batch := self._take(sender)) is not None:
                    if batch:
                        self._call(sender, batch)
        except Exception as error:
            logger.exception("A call to the Tidegate server failed unexpectedly.")
            self._give_up(sender, repr(error))
        finally:
            sender.ended.set()

    def _take(self, sender: _Sender) -> list[Pending] | None:
        with self._lock:
            if self._sender is sender and not (self._queue or sender.closing):
                self._arrival.wait(_IDLE_SECONDS)
            if self._sender is not sender:
                return None
            if not self._queue:
                self._sender = None
                return None
            count = min(len(self._queue), MAX_CHECKS_PER_CALL)
            taken = [self._queue.popleft() for _ in range(count)]
            wanted = self._answer_at_once([each for each in taken if not each.waiter.done()])
            sender.in_flight = wanted or None
            return wanted

    def _answer_at_once(self, batch: list[Pending]) -> list[Pending]:
        """Answers those that an outage has overtaken, and returns those that still need a call."""
        results = [(pending, self._exchange.at_once(pending.operation)) for pending in batch]
        _deliver((pending, result) for pending, result in results if result is not None)
        return [pending for pending, result in results if result is None]

    def _call(self, sender: _Sender, batch: list[Pending]) -> None:
        reply = self._exchange.ask(sender.link, [pending.operation for pending in batch])
        with self._lock:
            if sender.in_flight is not batch:
                return
            self._settle(batch, reply)
            sender.in_flight = None

    def _settle(self, batch: list[Pending], reply: Verdicts | Exception) -> None:
        results = self._exchange.settle([pending.operation for pending in batch], reply)
        _deliver(zip(batch, results, strict=True))
        if isinstance(reply, Dropped):
            in_background(self._exchange.probe)

    def _watch(self, sender: _Sender) -> None:
        seen, ticks = None, 0
        while not sender.ended.wait(self._exchange.timeout / _TICKS_PER_TIMEOUT):
            batch = sender.in_flight
            ticks = ticks + 1 if batch is not None and batch is seen else 0
            seen = batch
            if ticks >= _TICKS_PER_CALL:
                self._give_up(sender, "a call did not end in time")

    def _give_up(self, sender: _Sender, cause: str) -> None:
        with self._lock:
            if self._sender is sender:
                sent, queued = sender.in_flight or [], list(self._queue)
                self._queue.clear()
                self._sender = sender.in_flight = None
                self._settle(sent, Unreachable(cause))
                self._settle(queued, NotRun(cause))
        sender.link.interrupt()
        sender.ended.set()


def _deliver(answered: Iterable[tuple[Pending, Answer]]) -> None:
    """Hands answers to their waiters, waking each event loop once."""
    by_loop = defaultdict(list)
    for pending, result in answered:
        by_loop[pending.loop].append((pending.waiter, result))
    for loop, results in by_loop.items():
        if loop is None:
            resolve(results)
        else:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(resolve, results)


def resolve(results: list[tuple[Any, Answer]]) -> None:
    for waiter, result in results:
        if waiter.done():
            continue
        if isinstance(result, TidegateError):
            waiter.set_exception(result)
        else:
            waiter.set_result(result)

"""One blocking connection that threads share. Whoever finds it free sends for all who wait."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from tidegate._core.operations import Operation, Result
from tidegate._counters.failover import Breaker
from tidegate._counters.redis.batch import Batch, Pending, Redirection, answer_unmetered
from tidegate._counters.redis.server import STORE_ERRORS, BlockingConnection, Server, describe


class BlockingWaiter:
    """Holds the answer for a thread that is waiting for it."""

    answer: Result | Redirection | None = None
    abandoned = False

    def done(self) -> bool:
        return self.abandoned or self.answer is not None

    def set_result(self, answer: Result | Redirection) -> None:
        self.answer = answer

    redirect = set_result


class ThreadChannel:
    def __init__(self, server: Server, breaker: Breaker) -> None:
        self._server = server
        self._connection = BlockingConnection(server)
        self._breaker = breaker
        self._trips_seen = breaker.trips
        self._in_flight: Batch | None = None
        self._is_retry = False
        self._queue: deque[Pending] = deque()
        self._lock = threading.Lock()
        self._turn = threading.Condition(self._lock)
        self._sender: BlockingWaiter | None = None
        self._waiting = 0

    def run(self, operation: Operation) -> Any:
        """Returns a Result or, only in a cluster, a Redirection."""
        waiter = BlockingWaiter()
        self._queue.append((operation, waiter))
        try:
            while waiter.answer is None:
                if self._take_turn(waiter):
                    self._send_batch()
            return waiter.answer
        finally:
            waiter.abandoned = True
            self._end_turn(waiter)

    def run_all(self, operations: Sequence[Operation]) -> list[Any]:
        """Returns what `run` would for each operation, but lets them share calls."""
        waiters = [BlockingWaiter() for _ in operations]
        self._queue.extend([*zip(operations, waiters, strict=True)])
        for waiter in waiters:
            try:
                while self._take_turn(waiter):
                    self._send_batch()
            finally:
                self._end_turn(waiter)
        return [waiter.answer for waiter in waiters]

    def close(self) -> None:
        waiter = BlockingWaiter()
        try:
            self._take_turn(waiter)
            self._give_up()
        finally:
            self._end_turn(waiter)

    def _take_turn(self, waiter: BlockingWaiter) -> bool:
        """Waits for the connection. Returns False if another thread brought the answer."""
        with self._lock:
            while waiter.answer is None:
                if self._sender is None or self._sender is waiter:
                    self._sender = waiter
                    return True
                self._waiting += 1
                self._turn.wait()
            return False

    def _end_turn(self, waiter: BlockingWaiter) -> None:
        if self._sender is waiter:
            with self._lock:
                self._sender = None
                if self._waiting:
                    self._waiting = 0
                    self._turn.notify_all()

    def _send_batch(self) -> None:
        """Makes one call. If a sender is interrupted, as by gevent, the next reads its replies."""
        is_retry, self._is_retry = self._is_retry, False
        try:
            if self._in_flight is None and not self._breaker.tripped:
                self._send()
            while (batch := self._in_flight) is not None and batch.awaited:
                self._connection.send(batch.receive(self._connection.read()))
        except STORE_ERRORS as error:
            if not is_retry and self._in_flight and self._in_flight.put_back(error, self._queue):
                self._is_retry = True
            else:
                self._breaker.trip(describe(error))
            self._give_up()
            return
        if batch is None:
            answer_unmetered(
                [self._queue.popleft() for _ in range(len(self._queue))], self._breaker
            )
        else:
            batch.deliver()
            self._in_flight = None

    def _send(self) -> None:
        if self._trips_seen != self._breaker.trips:
            self._trips_seen = self._breaker.trips
            self._connection.close()
        self._connection.prepare()
        self._in_flight = Batch(self._queue, self._server, self._breaker)
        try:
            self._connection.send(self._in_flight.request())
        except STORE_ERRORS:
            raise
        except BaseException:
            self._give_up()  # Part of it may have arrived, so it is not sent again.
            raise

    def _give_up(self) -> None:
        self._connection.close()
        batch, self._in_flight = self._in_flight, None
        if batch is not None:
            batch.abandon()

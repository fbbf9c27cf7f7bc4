"""One blocking connection that threads share. Whoever finds it free sends for all who wait."""

import threading
from collections import deque
from typing import Any

from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._counters.failover import Breaker
from tidegate._counters.redis.batch import Batch, Check, Redirection, answer_unmetered
from tidegate._counters.redis.caller import BlockingCaller
from tidegate._counters.redis.server import STORE_ERRORS, Server, describe


class Slot:
    """Where a thread's answer is left."""

    outcome: Verdict | Redirection | None = None
    abandoned = False

    def done(self) -> bool:
        return self.abandoned or self.outcome is not None

    def set_result(self, outcome: Verdict | Redirection) -> None:
        self.outcome = outcome

    redirect = set_result


class ThreadChannel:
    def __init__(self, server: Server, breaker: Breaker) -> None:
        self._server = server
        self._caller = BlockingCaller(server)
        self._breaker = breaker
        self._losses_seen = breaker.losses
        self._in_flight: Batch | None = None
        self._queue: deque[Check] = deque()
        self._lock = threading.Lock()
        self._turn = threading.Condition(self._lock)
        self._sender: Slot | None = None
        self._waiting = 0

    def check(self, terms: Terms, space: str, tenant: str | None, key: str | None) -> Any:
        """A Verdict or, only in a cluster, a Redirection."""
        slot = Slot()
        self._queue.append((terms, space, tenant, key, slot))
        try:
            while slot.outcome is None:
                if self._take_turn(slot):
                    self._send_batch()
            return slot.outcome
        finally:
            slot.abandoned = True
            self._end_turn(slot)

    def close(self) -> None:
        slot = Slot()
        try:
            self._take_turn(slot)
            self._give_up()
        finally:
            self._end_turn(slot)

    def _take_turn(self, slot: Slot) -> bool:
        """Wait for the connection. False if another thread brought the answer meanwhile."""
        with self._lock:
            while slot.outcome is None:
                if self._sender is None or self._sender is slot:
                    self._sender = slot
                    return True
                self._waiting += 1
                self._turn.wait()
            return False

    def _end_turn(self, slot: Slot) -> None:
        if self._sender is slot:
            with self._lock:
                self._sender = None
                if self._waiting:
                    self._waiting = 0
                    self._turn.notify_all()

    def _send_batch(self) -> None:
        """A sender may be interrupted, as by gevent. The next one then reads its replies."""
        try:
            if self._in_flight is None and not self._breaker.lost:
                self._send()
            while (batch := self._in_flight) is not None and batch.awaited:
                self._caller.send(batch.hear(self._caller.read()))
        except STORE_ERRORS as error:
            self._breaker.lose(describe(error))
            self._give_up()
            return
        if batch is None:
            answer_unmetered(
                [self._queue.popleft() for _ in range(len(self._queue))], self._breaker
            )
        else:
            batch.answer()
            self._in_flight = None

    def _send(self) -> None:
        if self._losses_seen != self._breaker.losses:
            self._losses_seen = self._breaker.losses
            self._caller.close()
        self._caller.prepare()
        self._in_flight = Batch(self._queue, self._server, self._breaker)
        try:
            self._caller.send(self._in_flight.request())
        except STORE_ERRORS:
            raise
        except BaseException:
            self._give_up()  # Part of it may have arrived, so it is not sent again.
            raise

    def _give_up(self) -> None:
        self._caller.close()
        batch, self._in_flight = self._in_flight, None
        if batch is not None:
            batch.answer()
            answer_unmetered(batch.checks, self._breaker)

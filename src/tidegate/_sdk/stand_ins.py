"""What takes the place of a gate's store in an application's tests, and in the replay of a log."""

import math
import sys
import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from tidegate._core.errors import invalid
from tidegate._core.operations import Hold, Operation, Result
from tidegate._core.policy import Policy
from tidegate._counters.clock import Timekeeper
from tidegate._counters.failover import Failover
from tidegate._counters.memory import MemoryStore
from tidegate._sdk.leases import LeaseKeeper, OpenReservation


class StandIn:
    """An empty memory store whose time is `now_ms`, and moves only when that is changed.

    The middleware uses `identify` and `policy` in place of its own, where they are set.
    """

    def __init__(
        self,
        now_ms: int,
        *,
        is_disabled: bool = False,
        identify: Callable[[Any], Any] | None = None,
        policy: Policy | None = None,
    ) -> None:
        self.now_ms = now_ms
        self.is_disabled, self.identify, self.policy = is_disabled, identify, policy
        time = Timekeeper(lambda: self.now_ms, lambda: self.now_ms / 1000, None)
        kind = _PassingStore if is_disabled else MemoryStore
        self.store = kind(Failover("open", time), sys.maxsize, time.now_ms)
        self.leases = _Leases()
        self._moving = threading.Lock()

    def advance(self, ms: int) -> None:
        """Moves the time on. Open reservations keep their slots, as a gate would renew them."""
        with self._moving:
            self.leases.extend(ms)
            self.now_ms += ms
            self.leases.extend(0)


class Clock:
    """The time in an `isolated()` block. It starts at the real time, and then stands still."""

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in

    @property
    def now(self) -> datetime:
        """The time that checks in the block see, in UTC."""
        return datetime.fromtimestamp(self._stand_in.now_ms / 1000, UTC)

    def advance(self, seconds: float | timedelta) -> None:
        """Moves the time forward, for every limit, quota and lease."""
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        if type(seconds) not in (int, float) or not 0 <= seconds < math.inf:
            raise invalid("seconds", "must be a number from 0 up, or a timedelta")
        self._stand_in.advance(round(seconds * 1000))


class _PassingStore(MemoryStore):
    def run(self, operation: Operation) -> Result:
        return Result(operation, True, operation.kind == "reset", self._clock())


class _Leases(LeaseKeeper):
    """Keeps reservations with no thread, since no lease can end while the time stands still."""

    def extend(self, extra_ms: int) -> None:
        with self._lock:
            opened = list(self._open)
        for reservation in opened:
            renewal = reservation.renewal()
            assert renewal.hold is not None
            hold = Hold(renewal.hold.id, round(reservation.lease_seconds * 1000) + extra_ms)
            reservation.store.run(replace(renewal, hold=hold))

    def _tick_for(self, reservation: OpenReservation) -> None:
        pass

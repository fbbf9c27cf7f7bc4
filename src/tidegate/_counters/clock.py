"""Supplies the time, which tests replace, and paces things that recur."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

Clock = Callable[[], int]


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Timekeeper(NamedTuple):
    """The clocks that a store or a server reads."""

    now_ms: Clock
    monotonic: Callable[[], float]
    redis_clock: Clock | None
    """None leaves Redis to its own clock, which all nodes share."""


REAL_TIME = Timekeeper(now_ms, time.monotonic, None)


class Pace:
    """Keeps something that recurs, such as an outage's warning, to once in each interval."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._last_turn = -math.inf

    def take_turn(self, now: float) -> bool:
        """Returns whether it is due. If it is, the next interval starts at `now`."""
        if now - self._last_turn < self._seconds:
            return False
        self._last_turn = now
        return True

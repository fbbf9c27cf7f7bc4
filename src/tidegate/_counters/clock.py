"""Where the time comes from. Tests pass their own."""

import time
from collections.abc import Callable
from typing import NamedTuple

Clock = Callable[[], int]


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Timekeeper(NamedTuple):
    now_ms: Clock
    monotonic: Callable[[], float]
    redis_clock: Clock | None
    """None leaves Redis to its own clock, which all nodes share."""


REAL_TIME = Timekeeper(now_ms, time.monotonic, None)

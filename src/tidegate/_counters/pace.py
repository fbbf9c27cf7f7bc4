"""Keeps something that recurs, such as an outage's warning, to once in each interval."""

import math


class Pace:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._last_turn = -math.inf

    def take_turn(self, now: float) -> bool:
        """Whether it is due. If so, the next interval starts at `now`."""
        if now - self._last_turn < self._seconds:
            return False
        self._last_turn = now
        return True

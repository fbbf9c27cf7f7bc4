"""Bounds the number of guard calls that run at once."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tidegate._core.errors import TidegateError
from tidegate.guards._bounds import MAX_CONCURRENT_GUARDS


def busy(cause: str) -> TidegateError:
    return TidegateError("GUARDS_BUSY", f"{cause} Try again shortly.", headers={"Retry-After": "1"})


class Slots:
    """Admits work at once or not at all, so that no queue of uploads builds up in memory."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._free = threading.Semaphore(MAX_CONCURRENT_GUARDS)

    @contextmanager
    def acquire(self) -> Iterator[None]:
        free = self._free
        if not free.acquire(blocking=False):
            raise busy(f"{MAX_CONCURRENT_GUARDS} guard calls are already under way.")
        try:
            yield
        finally:
            free.release()


slots = Slots()
# The threads that hold slots don't exist in a forked process.
os.register_at_fork(after_in_child=slots.reset)

"""Bounds the number of guard calls that run at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tidegate._core.errors import TidegateError
from tidegate._counters.forks import notice_fork, watch_forks
from tidegate.guards._bounds import MAX_CONCURRENT_GUARDS


def busy(cause: str) -> TidegateError:
    return TidegateError("GUARDS_BUSY", f"{cause} Try again shortly.", headers={"Retry-After": "1"})


class Slots:
    """Admits work at once or not at all, so that no queue of uploads builds up in memory."""

    def __init__(self) -> None:
        self._after_fork()
        watch_forks(self)

    def _after_fork(self) -> None:
        # The threads that hold slots don't exist in a forked process.
        self._free = threading.Semaphore(MAX_CONCURRENT_GUARDS)

    @contextmanager
    def acquire(self) -> Iterator[None]:
        notice_fork()
        free = self._free
        if not free.acquire(blocking=False):
            raise busy(f"{MAX_CONCURRENT_GUARDS} guard calls are already under way.")
        try:
            yield
        finally:
            free.release()


slots = Slots()

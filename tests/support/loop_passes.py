"""Counts work by pass of the event loop. Checks are read between two passes, never within one."""

import asyncio
import threading
from collections import Counter


class LoopPasses:
    """Inside `with`, `most` is the most work that one pass has done, and `total` is all of it."""

    def __init__(self):
        self.total = 0
        self._number, self._work = 0, Counter()
        self._thread = threading.current_thread()

    def __enter__(self):
        self._next_pass()
        return self

    def __exit__(self, *exc_info):
        self._handle.cancel()

    @property
    def most(self):
        return max(self._work.values(), default=0)

    def count(self, amount=1):
        """Notes some work. What another thread does counts toward the total alone."""
        self.total += amount
        if threading.current_thread() is self._thread:
            self._work[self._number] += amount

    def watch(self, monkeypatch, owner, name):
        """Counts each call of a function."""
        function = getattr(owner, name)

        def counted(*arguments, **options):
            self.count()
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)
        return self

    def _next_pass(self):
        self._number += 1
        self._handle = asyncio.get_running_loop().call_soon(self._next_pass)

"""Hands results from a channel's thread to the threads and event loops that wait for them."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from tidegate._core.errors import TidegateError
from tidegate._core.verdict import Verdict
from tidegate._sdk.remote.exchange import Result
from tidegate._sdk.remote.wire import Question


class Pending(NamedTuple):
    question: Question
    waiter: Any
    """A future, or a Slot."""
    loop: asyncio.AbstractEventLoop | None


class Slot:
    """Where a blocked thread's result is left."""

    __slots__ = ("_abandoned", "_result", "_unfilled")

    def __init__(self) -> None:
        self._abandoned = False
        self._unfilled = threading.Lock()
        self._unfilled.acquire()

    def done(self) -> bool:
        return self._abandoned

    def set_result(self, result: Result) -> None:
        self._result = result
        self._unfilled.release()

    set_exception = set_result

    def wait(self) -> Verdict:
        try:
            self._unfilled.acquire()
        finally:
            self._abandoned = True
        if isinstance(self._result, TidegateError):
            raise self._result
        return self._result


def deliver(answered: Iterable[tuple[Pending, Result]]) -> None:
    """Each event loop is woken once."""
    by_loop = defaultdict(list)
    for pending, result in answered:
        by_loop[pending.loop].append((pending.waiter, result))
    for loop, results in by_loop.items():
        if loop is None:
            resolve(results)
        else:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(resolve, results)


def resolve(results: list[tuple[Any, Result]]) -> None:
    for waiter, result in results:
        if waiter.done():
            continue
        if isinstance(result, TidegateError):
            waiter.set_exception(result)
        else:
            waiter.set_result(result)

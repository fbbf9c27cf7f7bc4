"""Lets concurrent requests share one database call, and stop waiting without cancelling it."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from tidegate._core.errors import TidegateError

T = TypeVar("T")


class SharedCalls(Generic[T]):
    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[T]] = {}

    def is_running(self, name: Hashable) -> bool:
        return name in self._running

    def start(self, name: Hashable, call: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        task = self._running.get(name)
        if task is None:
            task = self._running[name] = asyncio.create_task(call())
            task.add_done_callback(lambda _: self._finish(name))
        return task

    async def drain(self, timeout: float) -> None:
        if self._running:
            await asyncio.wait(self._running.values(), timeout=timeout)

    async def join(
        self, name: Hashable, call: Callable[[], Coroutine[Any, Any, T]], timeout: float
    ) -> T:
        """Returns the result of `call`, or raises DATABASE_UNAVAILABLE after `timeout` seconds."""
        task = self.start(name, call)
        # Cancelling a query waits for the database, which may be frozen, so it is left to run.
        await asyncio.wait([task], timeout=timeout)
        if not task.done():
            raise TidegateError("DATABASE_UNAVAILABLE")
        return task.result()

    def _finish(self, name: Hashable) -> None:
        task = self._running.pop(name)
        if not task.cancelled():
            task.exception()  # Marks it as seen, in case everybody stopped waiting.

"""Lets concurrent writes share a transaction. Each is answered only after the commit."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._server.db.database import Database
from tidegate._server.db.engines import STATEMENT_TIMEOUT_SECONDS
from tidegate._server.time_sharing import in_steps, take_turn

_WRITES_PER_COMMIT = 64
_ANSWERS_PER_STEP = 8
_SHUTDOWN_TIMEOUT_SECONDS = 2.0

Item = TypeVar("Item")
Result = TypeVar("Result")


class GroupCommit(Generic[Item, Result]):
    """Writes the items that arrive under one key in shared transactions.

    What arrives while one transaction runs makes up the next. No timer is used.

    `write` takes the key and the items in arrival order, and returns a result for each. A result
    that is a TidegateError is raised to that item's caller alone. `count` says how many writes an
    item stands for. An item is never split between transactions. One that has waited for as long
    as a statement may take is not written, and its caller gets DATABASE_UNAVAILABLE.
    """

    def __init__(
        self,
        database: Database,
        write: Callable[
            [AsyncConnection, str, Sequence[Item]], Awaitable[Sequence[Result | TidegateError]]
        ],
        count: Callable[[Item], int] = lambda _: 1,
    ) -> None:
        self._database = database
        self._write = write
        self._count = count
        self._queues: dict[str, deque[tuple[Item, asyncio.Future[Result], float]]] = {}
        self._writers: set[asyncio.Task[None]] = set()

    async def submit(self, key: str, item: Item) -> Result:
        if key not in self._queues:
            self._queues[key] = deque()
            self._writers.add(writer := asyncio.create_task(self._drain(key)))
            writer.add_done_callback(self._writers.discard)
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Result] = loop.create_future()
        self._queues[key].append((item, answer, loop.time() + STATEMENT_TIMEOUT_SECONDS))
        return await answer

    async def aclose(self) -> None:
        for _ in range(2):
            if self._writers:
                await asyncio.wait(self._writers, timeout=_SHUTDOWN_TIMEOUT_SECONDS)
            for writer in self._writers:
                writer.cancel()

    async def _drain(self, key: str) -> None:
        queue = self._queues[key]
        try:
            while queue:
                group, writes, now = [], 0, asyncio.get_running_loop().time()
                while queue and writes < _WRITES_PER_COMMIT:
                    item, answer, deadline = queue.popleft()
                    writes += self._count(item)
                    if now < deadline:
                        group.append((item, answer))
                    elif not answer.done():
                        answer.set_exception(TidegateError("DATABASE_UNAVAILABLE"))
                await (self._commit(key, group) if group else take_turn())
        finally:
            del self._queues[key]

    async def _commit(self, key: str, group: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        results: Sequence[Result | Exception]
        try:
            async with self._database.write() as connection:
                results = await self._write(connection, key, [item for item, _ in group])
        except Exception as error:
            is_outage = isinstance(error, TidegateError) and error.code == "DATABASE_UNAVAILABLE"
            if len(group) > 1 and not is_outage:
                # One write's fault must not fail those that only happened to come with it.
                for each in group:
                    await self._commit(key, [each])
                return
            results = [error] * len(group)
        async for step in in_steps(zip(group, results, strict=True), _ANSWERS_PER_STEP):
            for (_, answer), result in step:
                if answer.done():
                    continue
                if isinstance(result, Exception):
                    answer.set_exception(result)
                else:
                    answer.set_result(result)

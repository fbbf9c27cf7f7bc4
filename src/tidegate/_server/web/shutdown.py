"""Tells a waiting request that the server is stopping.

ASGI has no such message: uvicorn ends the lifespan only after the last request. But it first tells
each connection, and the protocol passes that on through the lifespan's state, under `shutdown`.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.requests import Request


class Shutdown:
    def __init__(self) -> None:
        self.has_begun = False
        self.callbacks: set[Callable[[], None]] = set()

    def begin(self) -> None:
        self.has_begun = True
        while self.callbacks:
            self.callbacks.pop()()


@contextmanager
def on_shutdown(request: Request, callback: Callable[[], None]) -> Iterator[None]:
    """It is also called if the client leaves, since no connection then remains to be told."""

    async def await_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        callback()

    watcher = asyncio.create_task(await_disconnect())
    shutdown: Shutdown = request.state.shutdown
    if shutdown.has_begun:
        callback()
    shutdown.callbacks.add(callback)
    try:
        yield
    finally:
        watcher.cancel()
        shutdown.callbacks.discard(callback)

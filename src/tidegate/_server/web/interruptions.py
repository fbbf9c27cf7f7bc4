"""Tells a waiting request that its client has hung up, or that the server is stopping.

`protocol.py` supplies both signals, through the request's state.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.requests import ClientDisconnect, HTTPConnection, Request


class Shutdown:
    """Tells waiting requests that the server is stopping.

    ASGI has no such message: uvicorn ends the lifespan only after the last request. But it first
    tells each connection, and the protocol passes that on through the lifespan's state, under
    `shutdown`.
    """

    def __init__(self) -> None:
        self.has_begun = False
        self.callbacks: set[Callable[[], None]] = set()

    def begin(self) -> None:
        self.has_begun = True
        while self.callbacks:
            self.callbacks.pop()()


@contextmanager
def on_shutdown(request: Request, callback: Callable[[], None]) -> Iterator[None]:
    """Calls `callback` if the server begins to stop during the block.

    It is also called if the client leaves, since no connection then remains to be told.
    """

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


@asynccontextmanager
async def unless_hung_up(connection: HTTPConnection) -> AsyncIterator[None]:
    """Cancels the block, and raises ClientDisconnect, once the client has closed its connection."""
    closed: asyncio.Future[None] = connection.state.closed
    if closed.done():
        raise ClientDisconnect
    limit, is_waiting = asyncio.timeout(None), True

    def give_up(_: object) -> None:
        if is_waiting:
            limit.reschedule(0)

    closed.add_done_callback(give_up)
    try:
        async with limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise ClientDisconnect from None
    finally:
        is_waiting = False
        closed.remove_done_callback(give_up)

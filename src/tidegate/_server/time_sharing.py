"""Shares the event loop between traffic and all other work, so that no caller can stall a check.

The loop polls its sockets only after it has run every callback that is ready. A hundred short tasks
that wake together therefore delay a check as much as one long task does. So other work runs in
short steps, and waits for a turn before each: one pass of the loop gives one turn of each kind.
Work that can't be divided runs in a thread.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Literal, ParamSpec, TypeVar

from starlette.types import ASGIApp, Receive, Scope, Send

from tidegate._core.json_input import check_nesting

ITEMS_PER_STEP = 64
MAX_STEP_BYTES = 1024 * 1024
MAX_ON_LOOP_BYTES = 32 * 1024
LARGE_READ_BYTES = 64 * 1024
"""After a read of more than this, a body waits for a turn. uvicorn pauses reading at this size."""

Kind = Literal["request", "step", "call"] | tuple[Literal["checks"], str]
"""What a turn is for: a request, a step of long work, a call to a URL, or a workspace's checks.

Each kind has its own queue. So a step that holds a connection never waits for a burst of requests,
and a workspace's checks wait for nobody else's.
"""

P = ParamSpec("P")
T = TypeVar("T")

_waiting: dict[tuple[asyncio.AbstractEventLoop, Kind], deque[asyncio.Future[None]]] = {}
# One thread, because each that runs Python code lengthens the loop's wait for the interpreter.
_thread = ThreadPoolExecutor(1, "tidegate-off-loop")
# And one more, so that an unusual check never waits behind a report or a policy.
_traffic_thread = ThreadPoolExecutor(1, "tidegate-off-loop-traffic")


async def take_turn(kind: Kind = "step") -> None:
    """Waits until those who asked earlier have each had a pass of the loop to themselves."""
    await next_turn(kind)


def next_turn(kind: Kind) -> asyncio.Future[None]:
    """Asks for a turn, for a caller that can't wait. The future is done when the turn comes."""
    loop = asyncio.get_running_loop()
    if (loop, kind) not in _waiting:
        _waiting[loop, kind] = deque()
        loop.call_soon(_give_turn, loop, kind)
    turn = loop.create_future()
    _waiting[loop, kind].append(turn)
    return turn


def _give_turn(loop: asyncio.AbstractEventLoop, kind: Kind) -> None:
    queue = _waiting[loop, kind]
    if not (turn := queue.popleft()).cancelled():
        turn.set_result(None)
    if queue:
        loop.call_soon(_give_turn, loop, kind)
    else:
        del _waiting[loop, kind]


async def in_steps(
    items: Iterable[T], size: int = ITEMS_PER_STEP, kind: Kind = "step"
) -> AsyncIterator[list[T]]:
    """Yields the items in lists of at most `size`, and waits for a turn between two lists."""
    rest = iter(items)
    while step := list(islice(rest, size)):
        yield step
        if len(step) == size:
            await take_turn(kind)


async def one_by_one(items: Iterable[T], size: int = ITEMS_PER_STEP) -> AsyncIterator[T]:
    """Yields each item, and waits for a turn after every `size` of them."""
    async for step in in_steps(items, size):
        for item in step:
            yield item


def step_size(item_sizes: Iterable[int]) -> int:
    """Returns how many items of these sizes, in bytes, belong in one step."""
    return max(min(MAX_STEP_BYTES // max([1, *item_sizes]), ITEMS_PER_STEP), 1)


async def off_loop(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls a function that computes, in a thread. It must not wait for anything."""
    return await asyncio.get_running_loop().run_in_executor(_thread, partial(work, *args, **kwargs))


async def off_loop_if_large(
    size_bytes: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Calls a function at once if its input is small, and otherwise in a thread."""
    if size_bytes <= MAX_ON_LOOP_BYTES:
        return work(*args, **kwargs)
    return await off_loop(work, *args, **kwargs)


async def parse_traffic(parse: Callable[[bytes], T], body: bytes) -> T:
    """Parses the body of a request on traffic: at once if it is small, or else in a thread."""
    if len(body) <= MAX_ON_LOOP_BYTES:
        return parse(body)
    run = partial(asyncio.get_running_loop().run_in_executor, _traffic_thread)
    await run(check_nesting, body, "body")  # The decoders for usual bodies leave this out.
    return await run(parse, body)


class TrafficFirst:
    """ASGI middleware that makes each request wait for a turn, unless it is on traffic."""

    def __init__(self, app: ASGIApp, traffic_paths: tuple[str, ...]) -> None:
        self._app = app
        self._traffic_paths = traffic_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not scope["path"].startswith(self._traffic_paths):
            await take_turn("request")
        await self._app(scope, receive, send)

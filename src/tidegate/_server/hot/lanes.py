"""A lane is a POST route that can be answered from a callback, as well as through ASGI."""

import asyncio
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from starlette.requests import Request
from starlette.responses import Response

from tidegate._server.web.bodies import read_body
from tidegate._server.web.protocol import unless_hung_up
from tidegate._server.web.secret_keys import SecretKeyCache


class LaneWaiter(Protocol):
    """Takes what a lane has found, for the lane's `render` to encode."""

    def get_loop(self) -> asyncio.AbstractEventLoop: ...

    def done(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...


class Lane(Protocol):
    """One route on traffic. Any role may call it, and its answer is always a 200 with JSON."""

    path: str
    tolerant: bool
    """Whether a cached secret key still serves while the database is unreachable."""

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        """Begins the work. If this raises, nothing has happened."""

    def render(self, result: Any, /) -> bytes: ...


class Lanes(NamedTuple):
    """What the fast lane finds in the lifespan's state, under `lanes`."""

    by_path: Mapping[bytes, Lane]
    keys: SecretKeyCache


async def answer_through_asgi(lane: Lane, request: Request) -> Response:
    body = await read_body(request)
    result: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    async with unless_hung_up(request):
        lane.start(request.state.principal.workspace_id, body, result)
        return Response(lane.render(await result), media_type="application/json")

"""A lane is a POST route that can be answered from a callback, as well as through ASGI."""

import asyncio
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from starlette.requests import Request
from starlette.responses import Response

from tidegate._server.web.bodies import read_body
from tidegate._server.web.interruptions import unless_hung_up
from tidegate._server.web.secret_keys import SecretKeyCache


class LaneWaiter(Protocol):
    """Takes what a lane has found, for the lane's `render` to encode."""

    def get_loop(self) -> asyncio.AbstractEventLoop: ...

    def done(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...


class Lane(Protocol):
    """One route on traffic. A runtime key may call it, and its answer is a 200 with JSON."""

    path: str
    tolerant: bool
    """Whether a cached secret key still serves while the database is unreachable."""

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        """Begins the work. If this raises, nothing has happened."""

    def render(self, result: Any, /) -> bytes: ...

    async def answer(self, workspace_id: str, body: bytes) -> bytes:
        """Does what `start` and `render` do, and lets other work run if the body is large."""


class Lanes(NamedTuple):
    """What the fast lane finds in the lifespan's state, under `lanes`."""

    by_path: Mapping[bytes, Lane]
    keys: SecretKeyCache


async def answer_through_asgi(lane: Lane, request: Request) -> Response:
    """Answers with a lane. Work whose client hangs up is dropped, unless it has been charged."""
    workspace_id = request.state.principal.workspace_id
    body = await read_body(request, turn=("checks", workspace_id))
    async with unless_hung_up(request):
        answer = await lane.answer(workspace_id, body)
    return Response(answer, media_type="application/json")

"""An endpoint on loopback that keeps what it is sent."""

import asyncio
import json
from typing import Any, NamedTuple

from aiohttp import web

from tests.support.processes import eventually


class Arrival(NamedTuple):
    path: str
    headers: Any
    body: bytes
    target: str
    """The path and query, as they were on the wire."""

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def sequence(self):
        return int(self.headers["webhook-sequence"])


class Receiver:
    """`answers[path]` is a status, or an async function from the request to a response."""

    def __init__(self):
        self.arrivals = []
        self.answers = {}

    async def __aenter__(self):
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *exc_info):
        await self._runner.cleanup()

    def at(self, path="/"):
        return [each for each in self.arrivals if each.path == path]

    def sequences(self, path="/"):
        return [each.sequence for each in self.at(path)]

    async def got(self, count, path="/"):
        await eventually(lambda: len(self.at(path)) >= count)
        return self.at(path)

    def hold(self, path="/", status=200):
        """Answer nothing at `path` until the returned event is set."""
        released = asyncio.Event()

        async def answer(_):
            await released.wait()
            return web.Response(status=status)

        self.answers[path] = answer
        return released

    async def _handle(self, request):
        body = await request.read()
        self.arrivals.append(Arrival(request.path, request.headers, body, request.raw_path))
        answer = self.answers.get(request.path, 200)
        return web.Response(status=answer) if isinstance(answer, int) else await answer(request)

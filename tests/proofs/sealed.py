"""A node for generated requests. Whatever URL it is given, it looks up and calls nothing."""

import asyncio
import random
from contextlib import contextmanager
from unittest.mock import patch

from anyio.from_thread import start_blocking_portal

from tests.support.node import Node
from tidegate._server.outbound.sender import HttpResult, Sender

TARGET = "https://target.invalid/"


async def _no_such_name(host):
    raise OSError(f"{host} is not looked up")


class SealedSender(Sender):
    """It never opens an HTTP session. Only TARGET seems to answer."""

    def __init__(self, allow, time):
        super().__init__(allow, time, _no_such_name)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        await self._resolver.close()

    async def post(self, url, *_, **__):
        await asyncio.sleep(0)
        if url != TARGET:
            return HttpResult(
                self._time.now_ms(), failure="unreachable", error="Nothing is called."
            )
        headers = {"Content-Type": "text/plain"}
        return HttpResult(self._time.now_ms(), status=200, headers=headers, body=b"done")


class SealedNode(Node):
    async def __aenter__(self):
        with patch("tidegate._server.app.Sender", side_effect=SealedSender) as sender:
            await super().__aenter__()
        if not sender.called:
            await self.__aexit__()
            raise AssertionError("The application has a sender that is not sealed.")
        return self


@contextmanager
def in_a_thread(node):
    """For tests that are not async: `node.run(function, …)` awaits it on the node's loop."""
    with (
        # Hypothesis objects when the shared generator moves while it draws.
        patch("tidegate._server.outbound.retries.random", random.Random(1)),
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(node),
    ):
        node.run = portal.call
        yield node

"""Nodes that a module's tests share. Each test calls one from a new workspace."""

import asyncio
from contextlib import ExitStack, asynccontextmanager

import aiohttp
from anyio.from_thread import start_blocking_portal

from tests.support.clock import Clock
from tests.support.node import Client, Node


class SharedNodes(ExitStack):
    """Starts one node for each engine and set of settings, with a database of its own.

    Each runs in a thread, because a test's event loop ends with the test. Its clock stands still.
    """

    def __init__(self, new_folder, new_postgres_database):
        super().__init__()
        self._new_folder, self._new_postgres_database = new_folder, new_postgres_database
        self._running = {}

    @asynccontextmanager
    async def client(self, engine, **settings):
        name = (engine, *sorted(settings.items()))
        if name not in self._running:
            self._running[name] = self._start(engine, settings)
            self.callback(self._running.pop, name)
        node, portal = self._running[name]
        async with aiohttp.ClientSession(node.url) as http:
            client = SharedClient(node, portal, http)
            client.workspace = await client.new_workspace()
            yield client

    def _start(self, engine, settings):
        url = self._new_postgres_database() if engine == "postgres" else None
        node = Node(self._new_folder(), Clock().time, database_url=url, **settings)
        portal = self.enter_context(start_blocking_portal())
        return self.enter_context(portal.wrap_async_context_manager(node)), portal


class SharedClient(Client):
    """Stands in for a `Node`, but gives a test no way to reach its application or its stores."""

    def __init__(self, node, portal, http):
        self._node, self._portal = node, portal
        self.url, self.port, self.http = node.url, node.port, http

    async def new_workspace(self):
        return await asyncio.wrap_future(self._portal.start_task_soon(self._node.new_workspace))

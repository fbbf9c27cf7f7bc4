"""Tidegate inside the test's own event loop, on a real socket, with time that the test sets."""

import asyncio
import json
from contextlib import AsyncExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import aiohttp
import uvicorn
from sqlalchemy import event

from tests.support.lazy_validators import validators_on_demand
from tests.support.processes import eventually
from tests.support.templates import copy_sqlite_template
from tidegate._counters.clock import REAL_TIME
from tidegate._server.app import create_app
from tidegate._server.db.migrate import migrate
from tidegate._server.db.urls import sqlite_path
from tidegate._server.features.workspaces.service import create_workspace
from tidegate._server.running import bind, server_config
from tidegate._server.settings import Settings
from tidegate._server.web.background import BACKGROUND_TASK

OWN_KEY = object()


class Answer(NamedTuple):
    status: int
    headers: Any
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.status, self.json["code"]

    @property
    def bad_fields(self):
        assert self.error == (400, "VALIDATION_FAILED")
        return self.json["details"]["fieldErrors"]


class _Server(uvicorn.Server):
    capture_signals = nullcontext


class Client:
    """Calls a node through the session `http`, with the secret key of `workspace`."""

    async def call(self, method, path, body=None, key=OWN_KEY, headers=None, **options):
        """`body` is sent as JSON; pass `data=` for bytes. `key=None` sends no secret key."""
        key = self.workspace.secret_key if key is OWN_KEY else key
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        async with self.http.request(method, path, json=body, headers=headers, **options) as reply:
            return Answer(reply.status, reply.headers, await reply.read())

    async def ok(self, method, path, body=None, **options):
        """The JSON of a call that must succeed."""
        answer = await self.call(method, path, body, **options)
        assert answer.status < 300, answer.body
        return answer.json if answer.body else None

    async def new_tenant(self, **fields):
        fields = {"project_id": self.workspace.project_id, "name": "Acme"} | fields
        return await self.ok("POST", "/v1/tenants", fields)

    async def new_key(self, tenant=None, **fields):
        tenant = tenant or await self.new_tenant()
        return await self.ok("POST", "/v1/keys", {"tenant_id": tenant["id"]} | fields)

    async def verify(self, api_key, **fields):
        """`api_key` is what `new_key` returned."""
        body = {"project_id": self.workspace.project_id, "key": api_key["key"]} | fields
        return await self.ok("POST", "/v1/keys/verify", body)


class Node(Client):
    """`async with Node(folder, redis_url=…)`. It makes a workspace, unless it is given one."""

    def __init__(self, folder, time=REAL_TIME, workspace=None, **settings):
        self.settings = Settings(**{"data_dir": folder / "data"} | settings)
        self.time = time
        self.workspace = workspace

    async def __aenter__(self):
        if (path := sqlite_path(self.settings.database)) and not path.exists():
            copy_sqlite_template(path)
        async with AsyncExitStack() as stack:
            with validators_on_demand():
                self.app = create_app(self.settings, self.time)
            self.database = await stack.enter_async_context(self.app.state.database)
            await migrate(self.database)
            self.workspace = self.workspace or await self.new_workspace()
            listener = stack.enter_context(bind("127.0.0.1", 0))
            self.port = listener.getsockname()[1]
            self.url = f"http://127.0.0.1:{self.port}"
            self.server = _Server(server_config(self.app))
            serving = asyncio.create_task(self.server.serve([listener]))
            stack.push_async_callback(self._stop, serving)
            await eventually(lambda: self.server.started)
            self.http = await stack.enter_async_context(aiohttp.ClientSession(self.url))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info):
        await self._stack.aclose()

    async def _stop(self, serving):
        self.server.should_exit = True
        await serving

    async def new_workspace(self):
        async with self.database.write() as connection:
            return await create_workspace(connection, "test", self.time.now_ms)

    @contextmanager
    def recording_sql(self):
        """The statements that the node runs inside the block, apart from its periodic work."""
        statements = []

        def record(connection, cursor, statement, *_):
            if asyncio.current_task().get_name() != BACKGROUND_TASK:
                statements.append(statement)

        pools = (self.database.reader, self.database.traffic_reader, self.database.writer)
        engines = [pool.sync_engine for pool in pools]
        for engine in engines:
            event.listen(engine, "before_cursor_execute", record)
        try:
            yield statements
        finally:
            for engine in engines:
                event.remove(engine, "before_cursor_execute", record)

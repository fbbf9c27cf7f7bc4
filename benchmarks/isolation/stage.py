"""A new node with two workspaces, and what its bystander and its process showed during a row."""

import asyncio
import json
import os
import re
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import aiohttp
from sqlalchemy import text

from benchmarks.harness.machine import resident_bytes
from benchmarks.harness.scratch import scratch_folder
from tests.support.node import Client
from tests.support.receiver import Receiver
from tests.support.redis_server import Redis
from tidegate._server.db.database import Database
from tidegate._server.features.workspaces.service import NewWorkspace

MB = 2**20


class Figures(NamedTuple):
    checks: int
    passed: int
    slowest_ms: float
    p99_ms: float
    cpu: float
    """The node's share of one core."""
    idle_bytes: int
    peak_bytes: int


class Stage(Client):
    """Calls the node as the noisy workspace. Without `postgres`, the node is embedded."""

    def __init__(self, version, postgres):
        self.version, self.postgres = version, postgres
        self.figures = None

    async def __aenter__(self):
        self._stack = stack = AsyncExitStack()
        self.folder = stack.enter_context(scratch_folder())
        self.target = await stack.enter_async_context(Receiver())
        self.redis = self.postgres and stack.enter_context(Redis(self.folder))
        sqlite = f"sqlite:///{self.folder}/tidegate.db"
        self.database_url = self.postgres.new_database() if self.postgres else sqlite
        self.database = await stack.enter_async_context(Database(self.database_url))
        noisy, self._quiet = (
            self.version.create_workspace(self.folder, database_url=self.database_url)
            for _ in range(2)
        )
        self.workspace = NewWorkspace(*(noisy[name] for name in NewWorkspace._fields))
        return self

    async def __aexit__(self, *exc_info):
        await self._stack.aclose()

    async def start(self, *, redis_url=None, open_files=None):
        """Starts the node, and notes its memory once it has answered."""
        settings = {"database_url": self.database_url, "outbound_allow": "127.0.0.1"}
        if self.redis:
            settings["redis_url"] = redis_url or self.redis.url
        self.server = self.version.Tidegate(self.folder, **settings)
        if open_files:
            self.server.command = ["prlimit", f"--nofile={open_files}", *self.server.command]
        self._stack.push(self.server)
        await asyncio.to_thread(self.server.start)
        session = aiohttp.ClientSession(self.server.url, connector=aiohttp.TCPConnector(limit=0))
        self.http = await self._stack.enter_async_context(session)
        await self.ok("GET", "/health/ready")
        self.idle_bytes = resident_bytes(self.server.process.pid)

    @asynccontextmanager
    async def watched(self, *, new_keys=False):
        """Runs the bystander for the length of the block, and then sets `figures`."""
        bystander = await self.python("-m", "benchmarks.isolation.bystander")
        bystander.stdin.write(json.dumps([self.server.url, self._quiet, new_keys]).encode() + b"\n")
        await bystander.stdout.readline()
        began, cpu_before = time.monotonic(), self.cpu_seconds()
        yield
        cpu = (self.cpu_seconds() - cpu_before) / (time.monotonic() - began)
        bystander.stdin.close()
        passed, seconds = json.loads(await bystander.stdout.read())
        slowest, p99 = seconds[-1] * 1000, seconds[len(seconds) * 99 // 100] * 1000
        status = Path(f"/proc/{self.server.process.pid}/status").read_text()
        peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024
        self.figures = Figures(len(seconds), passed, slowest, p99, cpu, self.idle_bytes, peak)

    async def python(self, *arguments, niceness=0):
        """Starts Python with the node's release of Tidegate. It ends with the stage."""
        child = await asyncio.create_subprocess_exec(
            *("nice", f"-n{niceness}", sys.executable, *arguments),
            stdin=PIPE,
            stdout=PIPE,
            env=self.server.popen["env"],
        )

        async def end():
            if child.returncode is None:
                child.kill()
            await child.wait()

        self._stack.push_async_callback(end)
        return child

    def cpu_seconds(self):
        fields = (
            Path(f"/proc/{self.server.process.pid}/stat").read_text().rpartition(")")[2].split()
        )
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    async def database_mb(self):
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        if self.postgres:
            size = "SELECT pg_database_size(current_database())"
        async with self.database.read() as connection:
            return await connection.scalar(text(size)) / MB

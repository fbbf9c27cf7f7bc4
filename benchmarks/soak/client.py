"""Calls the nodes, and records what they answer."""

import asyncio
import json
import time
from contextlib import suppress

import aiohttp

from benchmarks.harness.machine import resident_bytes
from benchmarks.soak.history import Call, History, Listing, Sample

_NO_ANSWER = (aiohttp.ClientError, TimeoutError)


class Client:
    def __init__(self, deployment):
        self.nodes, self.workspace = deployment.nodes, deployment.workspace
        self.history = History()

    async def __aenter__(self):
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self.workspace['secret_key']}"},
            timeout=aiohttp.ClientTimeout(total=60),
        )
        return self

    async def __aexit__(self, *exc_info):
        await self._http.close()

    async def record(self, kind, node, path, body=None, method="POST"):
        call = Call(kind, node, path, body, time.monotonic())
        self.history.calls.append(call)
        try:
            call.status, _, call.reply = await self._send(node, method, path, body)
        except _NO_ANSWER as error:
            call.found_node = not isinstance(error, aiohttp.ClientConnectorError)
        call.done = time.monotonic()
        return call

    async def ok(self, method, path, body=None, node=0):
        """A call that is no part of the history, and must succeed."""
        status, _, reply = await self._send(node, method, path, body)
        assert status < 300, reply
        return reply

    async def listing(self, path, **query):
        rows, cuts, query = [], [], query | {"totalCount": "true", "limit": 100}
        while True:
            status, headers, page = await self._send(0, "GET", path, params=query)
            assert status == 200, page
            rows += page["data"]
            cuts.append((page["meta"]["hasMore"], "X-List-Truncated" in headers))
            if not page["meta"]["hasMore"]:
                return Listing(rows, page["meta"]["totalCount"], cuts)
            query["cursor"] = page["meta"]["nextCursor"]

    async def sample(self):
        await asyncio.gather(*map(self._sample, range(len(self.nodes))))

    async def _sample(self, number):
        node, at = self.nodes[number], time.monotonic()
        born, pid = node.born, node.process.pid
        with suppress(*_NO_ANSWER, FileNotFoundError, ProcessLookupError):
            memory = resident_bytes(pid)
            *_, reply = await self._send(number, "GET", "/health/ready")
            if "signals" in reply and node.born == born and node.process.pid == pid:
                uncounted = reply["signals"]["apiRateLimiter"]["uncountedCalls"]
                self.history.samples.append(Sample(number, born, at, uncounted, memory))

    async def _send(self, node, method, path, body=None, **options):
        url = self.nodes[node].url + path
        async with self._http.request(method, url, json=body, **options) as reply:
            return reply.status, reply.headers, json.loads(await reply.read() or "null")

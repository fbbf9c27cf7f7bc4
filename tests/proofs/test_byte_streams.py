"""Damaged requests, cut anywhere: the fast lane answers as a server without it does."""

import asyncio
import os
import random
import re
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from unittest.mock import patch

import pytest

from tests.server.test_fast_lane import generated_request
from tests.support.node import Node
from tests.support.wire import Wire, request
from tidegate._server.hot.fast_lane import FastLane
from tidegate._server.web.protocol import BoundedProtocol

STREAMS = 50 * int(os.environ.get("PROOF_EXAMPLES", "4"))
HEADERS = ["Connection: close", "Connection: upgrade", "Upgrade: h2c", "Content-Length: 3"]
HEADERS += ["Transfer-Encoding: chunked", "Authorization: Bearer x", " folded", "X: \t", "X : y"]
PATCHES = [b"", b"\r\n", b"\n", b"\r", b"\r\n\r\n", b" ", b"\0", b"\xff", b"0", b"9" * 25, b":"]


def damaged_request(rng, key):
    path, body = generated_request(rng)
    data = request(key, body, path, *rng.sample(HEADERS, rng.choice([0, 0, 0, 0, 1, 2])))
    if rng.random() < 0.4:
        head = len(data) - len(body)
        start = rng.choice([rng.randrange(head), head - rng.randrange(12), len(data)])
        data = data[:start] + rng.choice(PATCHES) + data[start + rng.randrange(3) :]
    elif rng.random() < 0.05:
        data = data[: rng.randrange(1, len(data))]
    return data


def cut(rng, data):
    places = {rng.randrange(len(data)) for _ in range(rng.choice([0, 0, 1, 3]))}
    if rng.random() < 0.3:
        places.add(data.find(b"\r\n\r\n") % len(data) + 4)
    edges = sorted({0, len(data)} | places)
    return [data[start:end] for start, end in pairwise(edges)]


async def until_idle(node):
    """Until the node has read what was sent, and has answered what it can."""
    for _ in range(3):
        await asyncio.sleep(0)
    while any(
        getattr(each, "_answering", None) or each._phase.name == "ANSWERING"
        for each in node.server.server_state.connections
    ):
        await asyncio.sleep(0)
    for _ in range(10):
        await asyncio.sleep(0)


async def replies(node, pieces):
    """All that comes back. A request that never ends is timed out, as it would be in 10 s."""
    async with asyncio.timeout(30), Wire(node.port) as wire:
        reading = asyncio.create_task(read_all(wire))
        for piece in pieces:
            if not wire.writer.is_closing():
                wire.writer.write(piece)
            await until_idle(node)
        for connection in list(node.server.server_state.connections):
            connection._timer.cancel()
            connection._expires = 0
            connection._check_time()
        return re.sub(rb"(?:[a-z-]+: [^\r]+\r\n)+\r\n", in_order, await reading)


def in_order(headers):
    lines = headers[0].splitlines(keepends=True)
    return b"".join(sorted(line for line in lines if not line.startswith(b"date:")))


async def read_all(wire):
    received = b""
    with suppress(ConnectionError):
        while chunk := await wire.reader.read(65_536):
            received += chunk
    return received


@pytest.mark.slow
async def test_the_fast_lane_answers_any_stream_as_the_asgi_route_does(tmp_path, clock):
    settings = {"hot_auth_cache_ms": 300_000, "database_url": f"sqlite:///{tmp_path}/both.db"}
    rng, statuses = random.Random(3), Counter()
    async with Node(tmp_path / "fast", clock.time, **settings) as fast:
        with patch("tidegate._server.running.FastLane", BoundedProtocol):
            plain = await Node(tmp_path, clock.time, fast.workspace, **settings).__aenter__()
        try:
            for node in (fast, plain):
                await node.ok("GET", "/v1/projects")
                await node.http.close()
            answer = FastLane.set_result
            with patch.object(FastLane, "set_result", autospec=True, side_effect=answer) as lane:
                for _ in range(STREAMS):
                    clock.advance(rng.choice([0, 7, 300]) if clock.seconds() < 250 else 0)
                    key = fast.workspace.secret_key
                    requests = [damaged_request(rng, key) for _ in range(rng.randint(1, 3))]
                    if rng.random() < 0.2:
                        requests = [b"".join(requests)]
                    pieces = [piece for each in requests for piece in cut(rng, each)]
                    ours = await replies(fast, pieces)
                    assert ours == await replies(plain, pieces), pieces
                    statuses.update(re.findall(rb"HTTP/1.1 (\d+)", ours))
        finally:
            await plain.__aexit__()
    assert lane.call_count > STREAMS / 8
    assert {b"200", b"400", b"401", b"408"} <= statuses.keys() and b"500" not in statuses

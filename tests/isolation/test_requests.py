"""Requests take turns, hold bounded memory and files, and never ignore a filter."""

import asyncio
import re
import resource
import socket
from contextlib import ExitStack
from operator import length_hint

import pytest
import urllib3
from starlette.requests import Request

from tests.support.checks import check_body
from tests.support.loop_passes import LoopPasses
from tests.support.processes import eventually, wait_until
from tests.support.tidegate_server import Tidegate, create_workspace
from tests.support.wire import Wire, request
from tidegate._server.features.keys import service as keys
from tidegate._server.time_sharing import ITEMS_PER_STEP, LARGE_READ_BYTES
from tidegate._server.web import bodies, protocol, routing
from tidegate._server.web.authentication import Authenticator

CHECK, BUSY = "/v1/ratelimit/check", (503, "SERVER_BUSY")
ON_TRAFFIC = ("/ratelimit/", "/keys/verify", "/authorize", "/forward-auth")
ON_TRAFFIC += ("/feed", "/ingest", "/events/batch")


async def test_a_burst_of_requests_begins_one_in_each_pass(node, monkeypatch):
    path = f"/v1/projects/{node.workspace.project_id}"
    await asyncio.gather(*(node.ok("GET", "/health/live") for _ in range(40)))
    with LoopPasses().watch(monkeypatch, Authenticator, "authenticate") as passes:
        await asyncio.gather(*(node.ok("GET", path) for _ in range(40)))
    assert (passes.total, passes.most) == (40, 1)


async def test_a_long_page_is_built_in_steps(node, monkeypatch):
    tenant = await node.new_tenant(caps={"api_keys": 100})
    for _ in range(ITEMS_PER_STEP + 1):
        await node.new_key(tenant)
    with LoopPasses().watch(monkeypatch, keys, "_shown") as passes:
        await node.ok("GET", "/v1/keys")
    assert (passes.total, passes.most) == (ITEMS_PER_STEP + 1, ITEMS_PER_STEP)


async def test_a_large_body_is_read_off_the_loop_with_the_same_answers(node, monkeypatch):
    padding = b" " * 40_000
    tenant = b'{"project_id": "%b", "name": "Acme"}' % node.workspace.project_id.encode()
    for body in (tenant, b'{"name": 1, "other": 2}', b"[]", b"null", b"{"):
        small = await node.call("POST", "/v1/tenants", data=body)
        with LoopPasses().watch(monkeypatch, routing, "parse_json") as passes:
            large = await node.call("POST", "/v1/tenants", data=body + padding)
        assert (passes.total, passes.most) == (1, 0)
        assert (large.status, large.json.get("details")) == (
            small.status,
            small.json.get("details"),
        )
    crowded = await node.call("POST", "/v1/tenants", {str(n): n for n in range(20_000)})
    assert list(crowded.bad_fields) == ["body"]


async def test_waiting_sync_runs_are_bounded_in_bytes_for_each_tenant(acme, target, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 300_000)
    other = await acme.of(acme.node, target)
    workflow, theirs = await acme.workflow(mode="sync"), await other.workflow("/b", mode="sync")
    released, body = target.hold(), b"x" * 100_000
    waiting = asyncio.gather(*(acme.send(workflow, data=body) for _ in range(3)))
    await target.got(3)
    refused = await acme.send(workflow, data=body)
    assert (refused.error, refused.headers["Retry-After"]) == (BUSY, "1")
    assert (await other.send(theirs, data=body)).status == 200
    released.set()
    assert [answer.status for answer in await waiting] == [200] * 3
    assert len(await acme.runs()) == 3

    async def in_chunks():
        for _ in range(4):
            yield body

    assert (await acme.send(workflow, data=in_chunks())).error == BUSY
    assert (await acme.send(workflow, data=body * 3)).status == 200
    await eventually(lambda: acme.node.app.state.request_memory.total == 0)


async def test_busy_owners_leave_the_node_room_for_small_requests(node, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_NODE_HELD_BYTES", 250_000)
    memory, key = node.app.state.request_memory, node.workspace.secret_key
    async with Wire(node.port) as stalled:
        await stalled.send(request(key, b" " * 200_000, "/v1/ingest")[:-1])
        await eventually(lambda: memory.total == 200_000)
        assert (await node.call("POST", "/v1/events", data=b" " * 100_000)).error == BUSY
        assert (await node.ok("POST", f"{CHECK}?asgi", check_body()))["allowed"]


async def test_a_control_route_refuses_a_parameter_that_it_would_ignore(node):
    operations = [
        (method, re.sub(r"{\w+}", "1", path))
        for path, methods in node.app.openapi()["paths"].items()
        for method in methods
        if path.startswith("/v1/") and not any(name in path for name in ON_TRAFFIC)
    ]
    operations.remove(("post", "/v1/events"))
    assert len(operations) > 40
    for method, path in operations:
        assert list((await node.call(method, f"{path}?tennant=1")).bad_fields) == ["tennant"], path
    refused = await node.call("GET", "/v1/keys?env=live&env=test")
    assert refused.bad_fields == {"env": ["is given twice, with different values"]}
    assert await node.ok("GET", "/v1/keys?env=live&env=live&totalCount=true&limit=1")


@pytest.mark.slow
@pytest.mark.parametrize(("hard", "warns"), [(256, True), (4_096, False)])
def test_idle_connections_cannot_take_every_file(tmp_path, hard, warns):
    headers = {"Authorization": f"Bearer {create_workspace(tmp_path)['secret_key']}"}
    server = Tidegate(tmp_path)
    server.command = ["prlimit", f"--nofile=256:{hard}", *server.command]
    with server, ExitStack() as stack:
        kept, fresh = (
            stack.enter_context(urllib3.HTTPConnectionPool("127.0.0.1", server.port, retries=False))
            for _ in range(2)
        )
        assert kept.request("POST", CHECK, json=check_body(), headers=headers).status == 200
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert fresh.request("POST", CHECK, json=check_body(), headers=headers).status == 200
        (saved := tmp_path / "data/counters.bin").unlink(missing_ok=True)
        assert kept.request("POST", CHECK, json=check_body(), headers=headers).status == 200
        assert kept.num_connections == 1
        wait_until(saved.exists)
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)
        assert ("may open only 256 files" in server.output()) == warns
        assert "can't be saved" not in server.output()


async def test_large_bodies_are_read_one_piece_in_each_pass():
    piece = b"x" * (LARGE_READ_BYTES + 1)

    def upload():
        pieces = iter([0, 1, 1])  # A body's first piece is read as it arrives.

        async def receive():
            passes.count(next(pieces))
            return {"type": "http.request", "body": piece, "more_body": length_hint(pieces) > 0}

        return bodies.read_body(Request({"type": "http", "headers": []}, receive))

    with LoopPasses() as passes:
        assert await asyncio.gather(*(upload() for _ in range(20))) == [piece * 3] * 20
    assert (passes.total, passes.most) == (40, 1)


@pytest.mark.parametrize("in_chunks", [False, True])
async def test_a_refused_body_is_thrown_away_in_turns(node, monkeypatch, in_chunks):
    turns, next_turn = [], protocol.next_turn
    monkeypatch.setattr(protocol, "next_turn", lambda kind: turns.append(kind) or next_turn(kind))
    head, _, body = request("wrong", b" " * 4_000_000, "/v1/tenants").partition(b"\r\n\r\n")
    if in_chunks:
        head = head.replace(b"Content-Length: 4000000", b"Transfer-Encoding: chunked")
        body = (b"1000\r\n" + b" " * 4_096 + b"\r\n") * 1_000 + b"0\r\n\r\n"
    async with Wire(node.port) as wire:
        assert (await wire.exchange(head + b"\r\n\r\n")).status == 401
        after = await wire.exchange(body + request(node.workspace.secret_key, check_body()))
    assert after.json["allowed"]
    assert turns

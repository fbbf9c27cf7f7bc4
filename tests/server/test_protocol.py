"""Clients that are slow, oversized or not speaking HTTP."""

import asyncio

import pytest

from tests.support.checks import check_body
from tests.support.processes import eventually
from tests.support.wire import Wire, request
from tidegate._server.web import protocol

TIMED_OUT = (408, "REQUEST_TIMED_OUT")


@pytest.fixture
async def whole(node):
    await node.call("GET", "/health/ready")
    return request(node.workspace.secret_key, check_body())


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(protocol.BoundedProtocol, "read_timeout", 0.2)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("cuts", [[30], [-30], [30, -30], [-40, -30]])
async def test_a_stalled_request_times_out(node, whole, cuts, caplog):
    async with Wire(node.port) as wire:
        pieces = [whole[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]
        assert (await wire.exchange(*pieces)).error == TIMED_OUT
        assert await wire.reader.read() == b""
    after = await node.call("POST", "/v1/ratelimit/check", check_body())
    assert after.json["limits"][0]["remaining"] == 4
    assert not caplog.messages


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("part", ["headers", "body"])
async def test_a_dripping_request_times_out(node, part):
    start = b"GET / HTTP/1.1\r\nX: "
    if part == "body":
        start = request(node.workspace.secret_key, b" " * 100_000)[:-100_000]
    async with Wire(node.port) as wire:
        answer = asyncio.create_task(wire.exchange(start))
        while not (await asyncio.wait([answer], timeout=0.03))[0]:
            wire.writer.write(b" ")
        assert answer.result().error == TIMED_OUT


@pytest.mark.usefixtures("impatient")
async def test_a_refused_body_earns_no_time_while_it_waits_for_a_turn(node, monkeypatch):
    never = asyncio.get_running_loop().create_future()
    monkeypatch.setattr(protocol, "next_turn", lambda _: never)
    connections = node.server.server_state.connections
    async with Wire(node.port) as wire:
        unfinished = request("wrong", b" " * 1_000_000, "/v1/tenants")[:-1]
        head, _, body = unfinished.partition(b"\r\n\r\n")
        assert (await wire.exchange(head + b"\r\n\r\n")).status == 401
        (connection,) = (each for each in connections if each.headers[1][1] == b"Bearer wrong")
        await wire.send(body)
        await eventually(lambda: connection not in connections)


@pytest.mark.usefixtures("impatient")
async def test_a_slow_answer_is_not_the_clients_fault(node):
    @node.app.get("/slow")
    async def slow():
        await asyncio.sleep(0.5)

    assert (await node.call("GET", "/slow")).status == 200


@pytest.mark.usefixtures("impatient")
async def test_a_silent_connection_is_closed(node, monkeypatch):
    monkeypatch.setattr(protocol, "IDLE_TIMEOUT_SECONDS", 0.1)
    async with Wire(node.port) as wire:
        assert await wire.reader.read() == b""


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"\x16\x03\x01 not http\r\n\r\n", (400, "VALIDATION_FAILED")),
        (b"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", (400, "VALIDATION_FAILED")),
        (b"CONNECT test:1 HTTP/1.1\r\n\r\n", (405, "METHOD_NOT_ALLOWED")),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * 66_000, (431, "REQUEST_HEADERS_TOO_LARGE")),
        (b"GET / HTTP/1.1\r\n" + b"X: y\r\n" * 11_000, (431, "REQUEST_HEADERS_TOO_LARGE")),
    ],
    ids=["tls", "length", "connect", "one header", "many headers"],
)
@pytest.mark.shared_node
async def test_a_malformed_request_gets_the_envelope(node, data, error):
    async with Wire(node.port) as wire:
        assert (await wire.exchange(data)).error == error


@pytest.mark.shared_node
async def test_an_oversized_body_is_refused_before_it_is_sent(node, whole):
    head = whole[: whole.index(b"Content-Length")] + b"Content-Length: 999999999\r\n\r\n"
    async with Wire(node.port) as wire:
        assert (await wire.exchange(head)).error == (413, "REQUEST_BODY_TOO_LARGE")

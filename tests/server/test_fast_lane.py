import asyncio
import json
import random
from unittest.mock import Mock, call

import pytest
from msgspec.structs import replace

from tests.support.checks import KEY, TENANT, check_body, wire_limit
from tests.support.node import Node
from tests.support.processes import eventually
from tests.support.wire import Wire, request
from tidegate._server.hot import fast_lane, lanes, parsing

# The query string keeps a request off the fast lane, and changes nothing else.
FAST, ASGI = "", "?asgi"
CHECK, BATCH = "/v1/ratelimit/check", "/v1/ratelimit/batch"
OPERATIONS, RESET = "/v1/ratelimit/operations", "/v1/ratelimit/reset"


@pytest.fixture(params=["memory", "redis"])
async def node(request, tmp_path, clock):
    url = request.getfixturevalue("redis").url if request.param == "redis" else None
    settings = {"redis_url": url, "store_timeout_ms": 30_000, "hot_auth_cache_ms": 300_000}
    async with Node(tmp_path, clock.time, **settings) as node:
        await node.call("GET", "/health/ready")
        yield node


@pytest.fixture
def asgi_calls(monkeypatch):
    calls, read_body = [], lanes.read_body
    monkeypatch.setattr(
        lanes, "read_body", lambda each, turn: calls.append(each) or read_body(each, turn=turn)
    )
    return calls


def generated_check(rng):
    odd = [None, True, -1, 0, 2.0, 2.5, "1", "", [], {}, KEY.upper(), 10**12, "test", "fixed"]
    limits = [
        wire_limit(
            id=f"n{n}",
            limit=rng.choice([2, 20, 500]),
            window_ms=rng.choice([1_000, 2_500]),
            algorithm=rng.choice(["sliding", "fixed", "bucket"]),
            scope=rng.choice(["key", "tenant"]),
        )
        for n in range(rng.randint(1, 3))
    ]
    for each in limits:
        each |= rng.choice([{}, {}, {"unit": "tokens"}, {"shadow": True}])
        if each["algorithm"] == "bucket":
            each["burst"] = rng.choice([None, 3, 40])
    amounts = rng.choice([{}, {"pages": 1}, *({"tokens": n} for n in (0, 1, 15))])
    body = check_body(
        amounts=amounts,
        key_id=rng.choice([KEY, KEY, None]),
        tenant_id=rng.choice([TENANT, TENANT, None]),
        cost=rng.choice([0, 1, 1, 3, 30]),
        limits=limits,
    )
    if rng.random() < 0.3:
        target = rng.choice([body, amounts, *limits])
        target[rng.choice([*target, "cost", "unknown"])] = rng.choice(odd)
    return body


def generated_request(rng):
    path, body = CHECK, generated_check(rng)
    if rng.random() < 0.2:
        path, body = BATCH, {"checks": [body, generated_check(rng)]}
    elif rng.random() < 0.1:
        kind = {"kind": rng.choice(["check", "reset", "reset", "other"])}
        path, body = OPERATIONS, {"operations": [body | kind, generated_check(rng)]}
    elif rng.random() < 0.05:
        path = RESET
    data = bytearray(json.dumps(body).encode())
    if rng.random() < 0.1:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return path, bytes(data)


async def test_the_fast_lane_equals_the_asgi_route(node, clock, asgi_calls):
    other = await node.new_workspace()
    await node.call("GET", "/health/ready", key=other.secret_key)
    rng, seen = random.Random(1), set()
    async with Wire(node.port) as fast, Wire(node.port) as slow:
        for _ in range(400):
            clock.advance(rng.choice([0, 7, 300]))
            path, body = generated_request(rng)
            asgi_calls.clear()
            ours = await fast.exchange(request(node.workspace.secret_key, body, path + FAST))
            theirs = await slow.exchange(request(other.secret_key, body, path + ASGI))
            assert ours == theirs
            assert len(asgi_calls) == (1 if ours.status == 200 else 2)
            seen.add((ours.status, ours.json.get("allowed")))
    assert seen == {(200, True), (200, False), (200, None), (400, None)}


def test_the_quick_decoder_equals_the_models(monkeypatch):
    def outcome(body):
        try:
            operation = parsing.parse_check("w", body)
        except parsing.TidegateError as error:
            return error.details
        limits = operation.limits
        return (
            [each.source for each in limits.counted],
            limits.skipped,
            replace(operation, limits=0, amounts=dict(operation.amounts)),
        )

    rng = random.Random(2)
    bodies = [generated_request(rng)[1] for _ in range(3_000)]
    quick = [outcome(body) for body in bodies]
    monkeypatch.setattr(parsing, "_decode_check", lambda _: int("never usual"))
    assert quick == [outcome(body) for body in bodies]


async def test_a_request_cut_anywhere_is_charged_once(node, asgi_calls):
    whole = request(node.workspace.secret_key, check_body(limits=[wire_limit(limit=1_000)]))
    head_size = whole.index(b"\r\n\r\n") + 4
    cuts = [(a, b) for a in (1, 40, head_size - 1, head_size, head_size + 9) for b in (-1, None)]
    async with Wire(node.port) as wire:
        for count, (first, second) in enumerate(cuts, 1):
            pieces = [whole[:first], whole[first:second], whole[second:] if second else b""]
            answer = await wire.exchange(*pieces)
            assert answer.json["limits"][0]["remaining"] == 1_000 - count
        asgi_calls.clear()
        assert (await wire.exchange(whole[:head_size], whole[head_size:])).status == 200
        assert not asgi_calls


async def test_unusual_requests_take_the_asgi_route(node, asgi_calls):
    key, body = node.workspace.secret_key, check_body(limits=[wire_limit(limit=100)])
    data = json.dumps(body).encode()
    head = request(key, b"", CHECK, "Transfer-Encoding: chunked")
    h2c = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA"]
    unusual = [
        head.replace(b"Content-Length: 0\r\n", b"") + b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data),
        request(key, body, CHECK, "Expect: 100-continue"),
        request(key, body, CHECK, "Connection: close"),
        request(key, body, CHECK, *h2c),
        request(key, body, version="1.0"),
        request(key, data.ljust(70_000)),
        request(key, body).replace(b"Length: ", b"Length: " + b"0" * 9_000),
    ]
    for count, each in enumerate(unusual, 1):
        async with Wire(node.port) as wire:
            answer = await wire.exchange(each)
            if answer.status == 100:
                answer = await wire.receive()
        assert (answer.json["limits"][0]["remaining"], len(asgi_calls)) == (100 - count, count)


async def test_a_connection_does_not_lend_its_key_to_the_next_request(node):
    key = node.workspace.secret_key
    async with Wire(node.port) as wire:
        assert (await wire.exchange(request(key, check_body()))).status == 200
        assert (await wire.exchange(request("x" * len(key), check_body()))).status == 401
        twice = request(key, check_body(), CHECK, f"Authorization: Bearer {key}")
        assert (await wire.exchange(twice)).status == 401


@pytest.mark.parametrize("node", ["redis"], indirect=True)
@pytest.mark.parametrize("together", [True, False])
async def test_pipelined_requests_are_answered_in_order(node, redis, together):
    check = request(node.workspace.secret_key, check_body())
    pieces = [check, b"GET /health/live HTTP/1.1\r\n\r\n", check, check]
    async with Wire(node.port) as wire:
        redis.freeze()
        await wire.send(*([b"".join(pieces)] if together else pieces))
        redis.thaw()
        answers = [(await wire.receive()).json for _ in pieces]
        answers.append((await wire.exchange(check)).json)
    assert answers.pop(1) == {"status": "ok"}
    assert [answer["limits"][0]["remaining"] for answer in answers] == [4, 3, 2, 1]


@pytest.mark.parametrize("node", ["redis"], indirect=True)
async def test_shutdown_finishes_a_check_that_is_under_way(node, redis):
    async with Wire(node.port) as wire:
        redis.freeze()
        await wire.send(request(node.workspace.secret_key, check_body()))
        await eventually(lambda: any(c._answering for c in node.server.server_state.connections))
        node.server.should_exit = True
        await eventually(lambda: not node.server.servers[0].is_serving())
        redis.thaw()
        answer = await wire.receive()
        assert answer.json["metered"] and answer.headers["connection"] == "close"
        assert await asyncio.wait_for(wire.reader.read(), 10) == b""


def test_a_reply_that_fails_strands_no_other():
    broken, sound = Mock(), Mock()
    broken.reply.side_effect = RuntimeError
    fast_lane._reply_to_all([(broken, b"first"), (sound, b"second")])
    broken.transport.abort.assert_called_once_with()
    assert sound.mock_calls == [call.reply(b"second")]

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from tests.support.checks import KEY, PROJECT, TENANT, check_body, wire_limit
from tests.support.node import Node
from tidegate._counters.clock import Timekeeper

CHECK, BATCH = "/v1/ratelimit/check", "/v1/ratelimit/batch"
MB = 2**20


async def remaining(node):
    return (await node.call("POST", CHECK, check_body(cost=0))).json["limits"][0]["remaining"]


async def test_a_denial_is_a_200_with_the_whole_verdict(node, clock):
    hourly = wire_limit(id="hourly", limit=500, window_ms=3_600_000)
    body = check_body(tenant_id=None, limits=[hourly, wire_limit(scope="tenant")])
    await node.call("POST", CHECK, body | {"cost": 500})
    clock.advance(10_000)
    answer = await node.call("POST", CHECK, body)
    assert (answer.status, answer.headers["Content-Type"]) == (200, "application/json")
    assert answer.json == {
        "allowed": False,
        "metered": True,
        "now_ms": clock(),
        "denied_by": "hourly",
        "shadow_denied_by": [],
        "retry_after_ms": 3_590_000,
        "limits": [
            {
                "id": "hourly",
                "scope": "key",
                "limit": 500,
                "window_ms": 3_600_000,
                "allowed": False,
                "remaining": 0,
                "reset_after_ms": 3_590_000,
            }
        ],
        "skipped": ["a"],
        "headers": {
            "X-RateLimit-Limit": "500",
            "X-RateLimit-Remaining": "0",
            "X-RateLimit-Reset": "4102448400",
            "Retry-After": "3590",
            "RateLimit-Policy": '"hourly";q=500;w=3600',
            "RateLimit": '"hourly";r=0;t=3590',
        },
    }


@pytest.mark.shared_node
async def test_every_spelling_of_a_check_names_one_counter(node):
    upper = {"project_id": PROJECT.upper(), "key_id": KEY.upper(), "tenant_id": TENANT.upper()}
    spellings = [
        json.dumps(check_body(**upper)).encode(),
        json.dumps(check_body(**upper, now_ms=0, note={"any": ["thing"]})).encode(),
        json.dumps(check_body(cost=1.0, limits=[wire_limit(limit=5.0, cost=None)])).encode(),
        json.dumps(check_body(limits=[wire_limit(note="é")]), indent=2).encode("utf-8-sig"),
    ]
    for data in spellings:
        assert (await node.call("POST", CHECK, data=data)).status == 200
    assert await remaining(node) == 1


@pytest.mark.shared_node
async def test_workspaces_projects_and_envs_count_apart(node):
    other = await node.new_workspace()
    await node.call("POST", CHECK, check_body(cost=5))
    assert (await node.call("POST", CHECK, check_body(), key=other.secret_key)).json["allowed"]
    for change in ({"project_id": KEY}, {"env": "test"}):
        assert (await node.call("POST", CHECK, check_body(**change))).json["allowed"]
    assert await remaining(node) == 0


BAD_CHECKS = [
    *((field, value) for field in ("project_id", "key_id", "tenant_id") for value in (
        "", KEY.replace("-", ""), KEY + "\n", f"{{{KEY}}}", 7, {"a": 1})),
    ("project_id", None),
    *(("env", value) for value in ("LIVE", None, ["live"])),
    *(("cost", value) for value in (-1, 1001, 1.5, "1", True, None, 10**30)),
    *(("limits", value) for value in ([], None, {}, "5/minute", [wire_limit()] * 2)),
    ("limits", [wire_limit(id=f"n{n}") for n in range(9)]),
]  # fmt: skip
BAD_LIMITS = [
    *(("id", value) for value in ("", "A", "-a", "a\n", "a" * 65, "é", 1)),
    *(("limit", value) for value in (0, 1_000_000_001, 1.5, "1", True, None)),
    *(("window_ms", value) for value in (999, 2_678_400_001)),
    *(("cost", value) for value in (0, 1001, False)),
    ("algorithm", "leaky"),
    ("scope", "ip"),
]


@pytest.mark.shared_node
async def test_each_bad_field_is_named_and_charges_nothing(node):
    cases = [(field, check_body(**{field: value})) for field, value in BAD_CHECKS]
    cases += [(f"limits.0.{f}", check_body(limits=[wire_limit(**{f: v})])) for f, v in BAD_LIMITS]
    for field in ("project_id", "env", "limits"):
        cases.append((field, {k: v for k, v in check_body().items() if k != field}))
    for field in wire_limit():
        without = {k: v for k, v in wire_limit().items() if k != field}
        cases.append((f"limits.0.{field}", check_body(limits=[without])))
    for place, body in cases:
        assert list((await node.call("POST", CHECK, body)).bad_fields) == [place], body
        batch = await node.call("POST", BATCH, {"checks": [check_body(), body]})
        assert list(batch.bad_fields) == [f"checks.1.{place}"]
    assert await remaining(node) == 5


@pytest.mark.shared_node
async def test_all_bad_fields_are_named_at_once(node):
    body = check_body(env="prod", limits=[wire_limit(), wire_limit(id="b", window_ms=1)])
    assert (await node.call("POST", CHECK, body)).bad_fields == {
        "env": ["must be 'live' or 'test'"],
        "limits.1.window_ms": ["must be an integer from 1,000 to 2,678,400,000"],
    }


@pytest.mark.shared_node
async def test_the_bounds_themselves_are_valid(node):
    largest = {"limit": 1_000_000_000, "window_ms": 2_678_400_000, "cost": 1000}
    limits = [wire_limit(id=f"{n}{'.' * 63}", **largest) for n in range(7)]
    body = check_body(cost=1000, limits=[*limits, wire_limit(limit=1, window_ms=1000, cost=1)])
    for extra in ({}, {"unknown": 1}):
        assert len((await node.call("POST", CHECK, body | extra)).json["limits"]) == 8


@pytest.mark.shared_node
async def test_a_body_that_is_not_json_is_a_400(node):
    good = json.dumps(check_body()).encode()

    def with_note(note):
        return b'{"note":' + note + b"," + good[1:]

    for data, cause in [
        (b"", "not valid JSON"),
        (good[:-9], "not valid JSON"),
        (good + b"x", "not valid JSON"),
        (with_note(b"NaN"), "not valid JSON"),
        (with_note(b"1e999"), "not valid JSON"),
        (with_note(b"9" * 5_000), "not valid JSON"),
        (with_note(b'"\\ud800"'), "not valid JSON"),
        (with_note(b'"\xff"'), "not UTF-8"),
        (good.replace(b"live", b"l\xe9ve"), "not UTF-8"),
        (good.replace(b'"a"', b'"a","n":"\xff"'), "not UTF-8"),
        (good.decode().encode("utf-16"), "not UTF-8"),
        (with_note(b"[" * 64 + b"]" * 64), "more than 64 levels"),
        (b'{"limits":' + b"[" * 1_000_000, "more than 64 levels"),
        (with_note(b"[" + b"[]," * 250_000 + b"0]"), "more than 250,000 arrays"),
        (b'{"limits":"\xff",' + good[1:], "not UTF-8"),
        (b"[]", "must be an object"),
        (b"null", "must be an object"),
    ]:
        for path in (CHECK, BATCH):
            assert cause in (await node.call("POST", path, data=data)).bad_fields["body"][0]
    assert await remaining(node) == 5
    for note in (b"[" * 63 + b"]" * 63, json.dumps(["\\", '"', "[{" * 99, "", "]"]).encode()):
        assert (await node.call("POST", CHECK, data=with_note(note))).status == 200


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.shared_node
async def test_the_5_mb_cap_holds_with_and_without_a_length(node):
    async def chunks(data):
        for start in range(0, len(data), MB):
            yield data[start : start + MB]

    largest = json.dumps(check_body()).encode().ljust(5 * MB)
    for wrap in (bytes, chunks):
        assert (await node.call("POST", CHECK, data=wrap(largest))).status == 200
        too_large = await node.call("POST", CHECK, data=wrap(largest + b" "))
        assert too_large.error == (413, "REQUEST_BODY_TOO_LARGE")
    assert await remaining(node) == 3


@pytest.mark.parametrize("store", ["memory", "redis"])
async def test_a_batch_is_decided_in_order(tmp_path, clock, redis, store):
    url = redis.url if store == "redis" else None
    async with Node(tmp_path, clock.time, redis_url=url, store_timeout_ms=10_000) as node:
        check = check_body(limits=[wire_limit(limit=900)])
        verdicts = (await node.call("POST", BATCH, {"checks": [check] * 1000})).json["verdicts"]
        assert [v["limits"][0]["remaining"] for v in verdicts] == [*range(899, -1, -1), *[0] * 100]
        single = (await node.call("POST", CHECK, check)).json
        assert single.pop("headers") and verdicts[-1] == single
        for count in (0, 1001):
            answer = await node.call("POST", BATCH, {"checks": [check] * count})
            assert list(answer.bad_fields) == ["checks"]


@pytest.mark.parametrize("on_failure", ["open", "closed"])
async def test_a_lost_store_is_an_unmetered_200(tmp_path, clock, redis, on_failure):
    async with Node(tmp_path, clock.time, redis_url=redis.url, on_failure=on_failure) as node:
        redis.kill()
        verdict = (await node.call("POST", CHECK, check_body())).json
        await node.call("POST", BATCH, {"checks": [check_body()] * 3})
        signals = (await node.call("GET", "/health/ready")).json["signals"]
    assert verdict == {
        "allowed": on_failure == "open",
        "metered": False,
        "now_ms": clock(),
        "denied_by": None,
        "shadow_denied_by": [],
        "retry_after_ms": None,
        "limits": [],
        "skipped": [],
        "headers": {},
    }
    assert signals["apiRateLimiter"]["uncountedCalls"] == 4


async def test_two_nodes_whose_clocks_differ_admit_exactly_the_limit(tmp_path, redis, postgres):
    shared = {"redis_url": redis.url, "database_url": postgres.new_database()}
    body = check_body(limits=[wire_limit(limit=50, window_ms=3_600_000)])

    async def connection(node):
        return [(await node.call("POST", CHECK, body)).json for _ in range(10)]

    async with AsyncExitStack() as stack:
        nodes = []
        for offset in (0, 2 * 3_600_000):
            skewed = Timekeeper(lambda ms=1_800_000_000_000 + offset: ms, lambda: 0, None)
            workspace = nodes[0].workspace if nodes else None
            node = Node(tmp_path, skewed, workspace, store_timeout_ms=10_000, **shared)
            nodes.append(await stack.enter_async_context(node))
        replies = await asyncio.gather(*(connection(node) for node in nodes * 10))
    assert sum(verdict["allowed"] for verdicts in replies for verdict in verdicts) == 50


async def test_the_frameworks_own_errors_have_the_envelope(node):
    @node.app.get("/broken")
    async def broken():
        raise RuntimeError("a secret")

    for path, error in [
        ("/nowhere", (404, "NOT_FOUND")),
        ("/docs/assets/nothing.js", (404, "NOT_FOUND")),
        (CHECK, (405, "METHOD_NOT_ALLOWED")),
        ("/broken", (500, "INTERNAL")),
    ]:
        answer = await node.call("GET", path)
        assert (answer.error, list(answer.json)) == (error, ["code", "message", "details"])
        assert b"a secret" not in answer.body


@pytest.mark.shared_node
async def test_reset_forgets_usage_whatever_the_unit(node):
    limits = [wire_limit(), wire_limit(id="b", limit=90, unit="tokens", algorithm="bucket")]
    body = check_body(limits=limits)

    async def remaining():
        verdict = await node.ok("POST", "/v1/ratelimit/check", body | {"amounts": {"tokens": 40}})
        return [state["remaining"] for state in verdict["limits"]]

    assert [await remaining(), await remaining()] == [[4, 50], [3, 10]]
    stranger = (await node.new_workspace()).secret_key
    await node.ok("POST", "/v1/ratelimit/reset", body, key=stranger)
    assert await remaining() == [3, 10]
    assert await node.ok("POST", "/v1/ratelimit/reset", body) == {"applied": True, "metered": True}
    assert await remaining() == [4, 50]


@pytest.mark.shared_node
async def test_a_bad_amount_or_burst_is_named_and_its_batch_charges_nothing(node):
    for fields, place in [
        *(({"amounts": {"tokens": bad}}, "amounts.tokens") for bad in (-1, 0.5, True, 10**15)),
        ({"amounts": {"Tokens": 1}}, "amounts.Tokens"),
        ({"amounts": [1]}, "amounts"),
        ({"amounts": {f"u{n}": 1 for n in range(33)}}, "amounts"),
        ({"limits": [wire_limit(burst=5)]}, "limits.0.burst"),
    ]:
        checks = {"checks": [check_body(), check_body(**fields)]}
        answer = await node.call("POST", "/v1/ratelimit/batch", checks)
        assert list(answer.bad_fields) == [f"checks.1.{place}"]
    assert (await node.ok("POST", "/v1/ratelimit/check", check_body()))["limits"][0][
        "remaining"
    ] == 4

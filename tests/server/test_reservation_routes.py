import asyncio
import json

import pytest

from tests.support.checks import check_body, wire_limit
from tests.support.node import Node
from tidegate._server.hot import lanes

SLOTS = {"id": "slots", "limit": 2, "algorithm": "concurrent", "scope": "key"}
LIMITS = [wire_limit(), wire_limit(id="tokens", limit=100, unit="tokens"), SLOTS]
BODY = check_body(limits=LIMITS, amounts={"tokens": 60})
APPLIED, IGNORED = ({"applied": each, "metered": True} for each in (True, False))


def post(node, name, body, **options):
    return node.ok("POST", f"/v1/ratelimit/{name}", body, **options)


async def reserve(node, **fields):
    return {"reservation": (await post(node, "reserve", BODY | fields))["reservation"]}


async def remaining(node):
    verdict = await post(node, "check", BODY | {"cost": 0})
    return [state["remaining"] for state in verdict["limits"]]


async def test_a_reservation_from_start_to_end_runs_no_sql(node, clock, monkeypatch):
    assert await remaining(node) == [5, 100, 2]
    monkeypatch.setattr(lanes, "read_body", None)  # Only the ASGI routes call it.
    with node.recording_sql() as statements:
        held = await reserve(node, lease_ms=2_000)
        assert await reserve(node) == {"reservation": None}
        for amount, applied, left in ((101, False, 40), (80, True, 20)):
            amended = await post(node, "amend", held | {"amounts": {"tokens": amount}})
            assert (amended["allowed"], amended["applied"]) == (applied, applied)
            assert amended["limits"][1]["remaining"] == left
        for answer in (APPLIED, APPLIED):
            clock.advance(1_000)
            assert await post(node, "renew", held) == answer
        clock.advance(2_000)
        assert await post(node, "renew", held | {"lease_ms": 5_000}) == IGNORED
        assert await remaining(node) == [4, 20, 2]
        assert await post(node, "settle", held | {"amounts": {"tokens": 7}}) == APPLIED
        assert await post(node, "cancel", held) == IGNORED
        assert not (await post(node, "amend", held | {"amounts": {"tokens": 1}}))["applied"]
        assert await post(node, "cancel", await reserve(node)) == APPLIED
        assert await remaining(node) == [4, 93, 2]
    assert statements == []


@pytest.mark.shared_node
async def test_a_string_that_was_altered_or_is_anothers_changes_nothing(node):
    held = await reserve(node)
    stranger = (await node.new_workspace()).secret_key
    assert await post(node, "cancel", held, key=stranger) == IGNORED
    text, answers = held["reservation"], set()
    for at in [*range(0, len(text), 7), len(text) - 1]:
        altered = text[:at] + ("1" if text[at] == "0" else "0") + text[at + 1 :]
        answer = await node.call("POST", "/v1/ratelimit/cancel", {"reservation": altered})
        answers.add(answer.json == IGNORED or next(iter(answer.bad_fields)))
    assert answers == {True, "reservation"}
    assert await remaining(node) == [4, 40, 1]


@pytest.mark.shared_node
async def test_bad_input_is_named_and_changes_nothing(node):
    held = await reserve(node, amounts={"tokens": 1})
    for name, body, place in [
        ("check", BODY, "limits.2"),
        ("batch", {"checks": [check_body(), BODY]}, "checks.1.limits.2"),
        ("reserve", BODY | {"cost": 0}, "cost"),
        *(("reserve", BODY | {"lease_ms": n}, "lease_ms") for n in (999, 3_600_001, True, "5000")),
        ("reserve", BODY | {"limits": [SLOTS | {"window_ms": 1_000}]}, "limits.0.window_ms"),
        ("renew", held | {"lease_ms": 0}, "lease_ms"),
        ("amend", held, "amounts"),
        *(("settle", held | {"amounts": {"tokens": n}}, "amounts.tokens") for n in (-1, 0.5, True)),
        *(("settle", {"reservation": t}, "reservation") for t in ("", None, 5, "é", "r1." * 9_999)),
        ("settle", {"reservation": held["reservation"][:-9]}, "reservation"),
        ("operations", {"operations": [BODY | {"kind": "settle"}]}, "operations.0.reservation_id"),
    ]:
        answer = await node.call("POST", f"/v1/ratelimit/{name}", body)
        assert list(answer.bad_fields) == [place], name
    assert await remaining(node) == [4, 99, 1]


@pytest.mark.shared_node
async def test_verify_skips_a_concurrent_limit_and_lists_it(node):
    key = await node.new_key(limits="1 concurrent; 9/hour")
    verdicts = [(await node.verify(key))["verdict"] for _ in range(2)]
    assert [(each["allowed"], each["skipped"]) for each in verdicts] == [
        (True, ["key.concurrent"])
    ] * 2


async def test_two_nodes_admit_one_of_five_and_apply_one_of_two_settles(tmp_path, clock, redis):
    settings = {"redis_url": redis.url, "store_timeout_ms": 30_000}
    async with (
        Node(tmp_path, clock.time, **settings) as first,
        Node(tmp_path, clock.time, first.workspace, **settings) as second,
    ):
        answers = await asyncio.gather(*map(reserve, [first, second] * 2 + [first]))
        (held,) = [each for each in answers if each["reservation"]]
        body = held | {"amounts": {"tokens": 10}}
        settles = await asyncio.gather(*(post(node, "settle", body) for node in (first, second)))
        assert sorted(each["applied"] for each in settles) == [False, True]
        assert await remaining(second) == [4, 90, 2]
        redis.kill()
        assert await reserve(first) == {"reservation": None}
        assert await post(first, "cancel", held) == {"applied": False, "metered": False}


async def test_a_server_that_counts_locally_holds_no_slot_that_nobody_can_end(
    tmp_path, clock, redis
):
    async with Node(tmp_path, clock.time, redis_url=redis.url, on_failure="local") as node:
        redis.kill()
        replies = [
            await post(node, "reserve", BODY | {"amounts": {"tokens": 30}}) for _ in range(4)
        ]
        assert [each["denied_by"] for each in replies] == [None, None, None, "tokens"]
        assert {each["reservation"] for each in replies} == {None}


async def test_a_settle_whose_client_has_hung_up_still_counts(tmp_path, clock, redis):
    async with Node(tmp_path, clock.time, redis_url=redis.url, store_timeout_ms=30_000) as node:
        body = json.dumps(await reserve(node) | {"amounts": {"tokens": 1}}).encode()
        gone = asyncio.get_running_loop().create_future()
        gone.cancel()
        lane = node.server.lifespan.state["lanes"].by_path[b"/v1/ratelimit/settle"]
        lane.start(node.workspace.workspace_id, body, gone)
        assert await remaining(node) == [4, 99, 2]


async def test_the_embedded_server_keeps_open_reservations_over_a_restart(tmp_path, clock):
    async with Node(tmp_path, clock.time) as node:
        held = await reserve(node)
    async with Node(tmp_path, clock.time, node.workspace) as node:
        assert await remaining(node) == [4, 40, 1]
        assert await post(node, "settle", held | {"amounts": {"tokens": 5}}) == APPLIED
        assert await remaining(node) == [4, 95, 2]


async def test_metrics_count_open_expired_and_underestimated_reservations(tmp_path, clock):
    async with Node(tmp_path, clock.time, metrics_token="t" * 32) as node:
        fields = {"amounts": {"tokens": 1}, "limits": LIMITS[:2]}
        low, renewed, _ = [await reserve(node, lease_ms=5_000, **fields) for _ in range(3)]
        await post(node, "settle", low | {"amounts": {"tokens": 2}})
        await post(node, "renew", renewed | {"lease_ms": 9_000})
        clock.advance(5_000)
        scrape = (await node.call("GET", "/metrics", key="t" * 32)).body.decode()
    for name in ("open_reservations", "expired_leases", "settled_above_estimate_total"):
        assert f"tidegate_{name} 1.0" in scrape

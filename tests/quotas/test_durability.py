"""What was sold survives the counter store, on two nodes with PostgreSQL and Redis."""

import asyncio

from tests.quotas.conftest import forget_unposted, new_customer, post, saved, stop_rounds
from tests.support.checks import DAY
from tidegate import TidegateError
from tidegate._core.periods import time_text
from tidegate._server.features.quotas import bookkeeper


async def test_a_wipe_at_90_percent_comes_back_with_no_second_event(pair, redis):
    customer = await new_customer(pair[0], "small")
    assert await customer.calls(9) == 9
    await post(*pair)
    redis.call("FLUSHALL")
    for node in pair:
        await customer.calls(1, node, cost=0)
    await asyncio.gather(*map(post, pair))
    assert await customer.calls(2, pair[1]) == 1
    await post(*pair)
    assert await customer.splits() == [(10, 0, 0)]
    assert sorted(e["percent"] for e in await customer.events("quota.threshold")) == [80, 100]


async def test_what_passes_before_a_restore_is_paid_from_credits_and_then_overage(
    pair, redis, monkeypatch
):
    stop_rounds(monkeypatch)
    customer, prepaid = [await new_customer(pair[0], plan) for plan in ("small", "prepaid")]
    for each, count in ((customer, 11), (prepaid, 2)):
        await each.grant(3)
        await each.calls(count)
    await post(*pair)
    redis.call("FLUSHALL")
    assert await customer.status("used", "credits") == (11, 2)
    for node in pair:
        assert await customer.calls(3, node) == 3
    assert await prepaid.calls(4) == 3
    await asyncio.gather(*map(post, pair))
    await post(*pair)
    assert await customer.splits() == [(10, 3, 4)]
    assert await prepaid.splits() == [(0, 3, 2)]
    assert await customer.calls(1) == await prepaid.calls(1) == 0


async def test_a_failover_to_a_stale_replica_loses_nothing(pair, redis):
    customer = await new_customer(pair[0], "large")
    await customer.calls(1, cost=20)
    stale = saved(redis)
    await customer.calls(1, pair[1], cost=70)
    await post(*pair)
    for name, value in stale.items():
        redis.call("RESTORE", name, 0, value, "REPLACE")
    await customer.calls(1)
    await post(*pair)
    verdict = (await pair[1].verify(customer.key, cost=0))["verdict"]
    assert verdict["limits"][0]["remaining"] == 9
    assert await customer.splits() == [(91, 0, 0)]


async def test_what_a_killed_node_did_not_post_is_found_in_the_store(pair, clock, monkeypatch):
    stop_rounds(monkeypatch)
    customer = await new_customer(pair[0], "large")
    await customer.calls(1, pair[1], cost=30)
    forget_unposted(pair[1])
    await customer.calls(1)
    assert await customer.splits() == [(31, 0, 0)]
    await customer.ingest("new", time_text(clock()), 5)
    assert await customer.splits() == [(36, 0, 0)]
    await customer.calls(1, pair[1], cost=4)
    forget_unposted(pair[1])
    await post(*pair)
    clock.advance(31 * DAY + 3_000)
    await pair[0].app.state.quotas.upkeep.review_ended()
    await post(*pair)
    assert await customer.splits() == [(40, 0, 0)]


async def test_a_posting_whose_commit_was_not_confirmed_counts_once(pair, monkeypatch):
    stop_rounds(monkeypatch)
    customer, real = await new_customer(pair[0], "large"), bookkeeper.Bookkeeper._commit

    async def lose_the_answer(*arguments):
        await real(*arguments)
        monkeypatch.setattr(bookkeeper.Bookkeeper, "_commit", real)
        raise TidegateError("DATABASE_UNAVAILABLE")

    monkeypatch.setattr(bookkeeper.Bookkeeper, "_commit", lose_the_answer)
    await customer.calls(1, cost=7)
    await post(*pair)
    assert await customer.splits() == [(7, 0, 0)]


async def test_calls_that_passed_in_an_outage_count_when_it_is_over(pair, redis, clock):
    node = pair[0]
    customer = await new_customer(node, "small")
    await customer.calls(8)
    redis.call("CONFIG", "SET", "min-replicas-to-write", 1)
    assert await customer.calls(5) == 5
    status = await node.ok("GET", f"{customer.path}/status")
    assert not status["metered"]
    await node.ok("GET", f"/v1/usage?project_id={node.workspace.project_id}")
    redis.call("CONFIG", "SET", "min-replicas-to-write", 0)
    await asyncio.to_thread(node.app.state.quotas.bookkeeper._store.probe)
    await post(node)
    assert await customer.calls(1) == 0
    assert await customer.splits() == [(10, 0, 3)]


async def test_a_race_at_the_edge_admits_exactly_what_was_sold(pair):
    customer = await new_customer(pair[0], "large")
    await customer.grant(35)
    passed = await asyncio.gather(*(customer.calls(10, node) for node in pair * 10))
    await post(*pair)
    assert sum(passed) == 135
    assert await customer.splits() == [(100, 35, 0)]
    assert await customer.events("credits.exhausted") == [{"unit": None}]

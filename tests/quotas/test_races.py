"""Two nodes whose rounds interleave with each other, with changes and with the store's failures."""

import asyncio
import random
import time
from functools import partial

import pytest
from sqlalchemy import select

from tests.quotas.conftest import new_customer, one_round, post, stop_rounds
from tests.support.loop_passes import LoopPasses
from tests.support.node import Node
from tests.support.processes import eventually
from tests.support.redis_groups import cluster
from tidegate._core.periods import time_text
from tidegate._core.quotas import DEFAULT_BILLING, decode_quota
from tidegate._server.features.quotas import bookkeeper, postings
from tidegate._server.features.quotas.books import Payer
from tidegate._server.features.quotas.figures import UNUSED, billed
from tidegate._server.features.quotas.tables import quota_periods


@pytest.fixture(autouse=True)
def rounds_only_when_asked(monkeypatch):
    stop_rounds(monkeypatch)


async def settle_books(*nodes):
    for _ in range(2):
        await post(*nodes)


async def has_left(node, customer, amount):
    verdict = (await node.verify(customer.key, cost=0))["verdict"]
    return verdict and verdict["limits"][0]["remaining"] == amount


async def test_one_round_restores_all_of_its_postings_and_the_next_follows_at_once(
    pair, redis, monkeypatch
):
    monkeypatch.setattr(bookkeeper, "ROWS_PER_STEP", 1)
    node = pair[0]
    customers = [await new_customer(node, "small") for _ in range(5)]
    for cost, customer in enumerate(customers, 1):
        await customer.calls(1, cost=cost)
    await one_round(node)
    rounds = node.app.state.quotas.bookkeeper._workspaces[node.workspace.workspace_id]
    redis.call("FLUSHALL")
    for customer in customers:
        await customer.calls(1)
    await one_round(node)
    assert rounds.due_at <= time.monotonic()
    for cost, customer in enumerate(customers, 1):
        assert await has_left(node, customer, 10 - cost - 1)


async def test_two_nodes_that_repair_in_turn_move_the_same_calls_once(pair, redis):
    customer = await new_customer(pair[0], "small")
    await customer.grant(20)
    await customer.calls(1, cost=10)
    await post(*pair)
    await customer.calls(1, pair[1], cost=5)
    redis.call("FLUSHALL")
    await customer.calls(1, cost=3)
    for node in pair:
        await one_round(node)
    await settle_books(*pair)
    assert await customer.splits() == [(10, 8, 0)]
    assert await customer.status("credits") == (12,)


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.slow)], ids=["few", "many"]
)
async def test_no_order_of_rounds_and_wipes_changes_the_split(pair, redis, clock, seeds):
    for seed in seeds:
        rng, used, copy = random.Random(seed), 0, {}
        size, granted = rng.choice([0, 20, 60]), rng.choice([15, 40, 500])
        quota = {"limit": size, "period": "month", "overage": "allow"}
        customer = await new_customer(pair[0], "large", quotas=[quota])
        await customer.grant(granted)
        await eventually(partial(has_left, pair[1], customer, size + granted))
        for step in range(40):
            node, amount = rng.choice(pair), rng.randint(1, 9)
            match rng.choices(["call", "round", "ingest", "wipe", "copy"], [8, 6, 1, 3, 1])[0]:
                case "call":
                    used += amount * await customer.calls(1, node, cost=amount)
                case "round":
                    await one_round(node)
                case "ingest":
                    await customer.ingest(f"{seed}.{step}", time_text(clock()), amount)
                    used += amount
                case "copy":
                    copy = {name: redis.call("DUMP", name) for name in redis.call("KEYS", "*q64")}
                case "wipe":  # What is left is nothing, or what a stale replica had.
                    redis.call("FLUSHALL")
                    for name, value in copy.items() if rng.random() < 0.5 else ():
                        redis.call("RESTORE", name, 0, value)
        await customer.calls(1, cost=0)
        await settle_books(*pair)
        included = min(used, size)
        credits = min(used - included, granted)
        assert await customer.splits() == [(included, credits, used - included - credits)], seed
        assert await customer.status("used", "credits") == (used, granted - credits), seed
        assert len(await customer.events("credits.exhausted")) == (credits == granted), seed


async def test_a_node_that_has_not_seen_an_upgrade_charges_and_announces_nothing(pair, redis):
    customer = await new_customer(pair[0], "small")
    await customer.calls(1, pair[1], cost=7)
    await customer.edit(plan="large")
    await customer.calls(1, cost=50)
    redis.call("FLUSHALL")
    await customer.ingest("unmetered", "2100-01-01T00:00:00Z", 20, metered=False)
    await settle_books(*reversed(pair))
    assert await customer.splits() == [(77, 0, 0)]
    assert await customer.events("quota.threshold") == []


async def test_what_a_larger_plan_included_stays_included_after_a_wipe(pair, redis):
    customer = await new_customer(pair[0], "large")
    await customer.grant(30)
    await customer.calls(1, cost=60)
    redis.call("FLUSHALL")
    await customer.edit(plan="small")
    await settle_books(*pair)
    assert await customer.splits() == [(60, 0, 0)]


async def test_credits_that_only_the_store_saw_are_not_spent_again(pair, redis, clock):
    customer = await new_customer(pair[0], "prepaid")
    await customer.grant(10)
    await customer.calls(1, pair[1], cost=6)
    for workspace in pair[1].app.state.quotas.bookkeeper._workspaces.values():
        workspace.unposted.clear()  # As if it had been killed.
    await customer.calls(1, cost=0)
    await post(*pair)
    clock.advance(31 * 86_400_000)
    redis.call("FLUSHALL")
    assert await customer.calls(1, cost=7) == 1
    await settle_books(*pair)
    assert await customer.splits() == [(0, 6, 0), (0, 4, 3)]


async def test_a_grant_that_only_covers_a_correction_does_not_run_out(pair):
    customer = await new_customer(pair[0], "prepaid")
    await customer.grant(10)
    await customer.calls(1, cost=10)
    for number, (amount, events) in enumerate([(-5, 1), (3, 1), (4, 2)]):
        await post(*pair)
        await customer.grant(amount, f"change {number}")
        await customer.calls(3)
        await post(*pair)
        assert len(await customer.events("credits.exhausted")) == events


async def test_a_new_anchor_locks_the_periods_of_both_envs_in_a_postings_order(pair, clock):
    node, orders = pair[0], set()
    while len(orders) < 2:  # Either env's row can come first.
        customer = await new_customer(node, "large")
        await customer.calls(1)
        await node.verify(await node.new_key({"id": customer.id}, env="test"), env="test")
        await post(node)
        clock.advance(60_000)
        own = select(*quota_periods.c["id", "env"]).filter_by(tenant_id=customer.id).order_by("id")
        async with pair[1].database.write() as posting:
            first = (await posting.execute(own.limit(1).with_for_update())).one()
            change = asyncio.create_task(customer.edit(billing_anchor="2100-01-20T00:00:00Z"))
            waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
            await eventually(lambda: _scalar(posting, waiting))  # noqa: B023
            await posting.execute(own.with_for_update(nowait=True))
        await change
        orders.add(first.env)


async def _scalar(connection, statement):
    return (await connection.exec_driver_sql(statement)).scalar()


async def test_a_statement_includes_a_call_made_during_another_statements_round(pair, monkeypatch):
    customer, real = await new_customer(pair[0], "large"), bookkeeper.Bookkeeper._commit
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def held_up(*arguments):
        has_begun.set()
        await may_end.wait()
        await real(*arguments)

    monkeypatch.setattr(bookkeeper.Bookkeeper, "_commit", held_up)
    await customer.calls(1)
    earlier = asyncio.create_task(one_round(pair[0]))
    await has_begun.wait()
    await customer.calls(1)
    later = asyncio.create_task(one_round(pair[0]))
    await asyncio.sleep(0)
    may_end.set()
    await asyncio.gather(earlier, later)
    async with pair[0].database.read() as connection:
        assert await connection.scalar(select(quota_periods.c.used)) == 2


async def test_a_round_shares_the_loop_while_the_store_is_down(pair, redis, monkeypatch):
    node, quota = pair[0], decode_quota({"limit": 5, "period": "day"})
    keeper = node.app.state.quotas.bookkeeper
    redis.kill()
    await asyncio.to_thread(keeper._store.probe)
    for number in range(3_000):
        payer = Payer(node.workspace.workspace_id, node.workspace.project_id, "live", f"{number}")
        keeper.watch(payer, quota, DEFAULT_BILLING)
    with LoopPasses().watch(monkeypatch, postings, "_line") as passes:
        await one_round(node)
    assert passes.total == 3_000 and passes.most <= 250


async def test_a_full_redis_counts_each_call_once_and_is_repaired_when_it_has_room(pair, redis):
    known, new = [await new_customer(pair[0], "small") for _ in range(2)]
    await known.calls(4)
    redis.call("CONFIG", "SET", "maxmemory", 1)
    assert await known.calls(8) == 6
    assert await new.calls(12) == 12
    await pair[0].ok("GET", f"/v1/usage?project_id={pair[0].workspace.project_id}")
    await post(*pair)
    redis.call("CONFIG", "SET", "maxmemory", 0)
    await post(*pair)
    assert await new.calls(1) == 0
    assert (await known.splits(), await new.splits()) == ([(10, 0, 0)], [(10, 0, 2)])


@pytest.mark.slow
async def test_a_cluster_is_restored_on_every_shard(tmp_path, clock):
    with cluster(tmp_path) as shards:
        settings = {"redis_url": shards.url, "store_timeout_ms": 5_000}
        async with Node(tmp_path, clock.time, **settings) as node:
            customers = [await new_customer(node, "small") for _ in range(30)]
            for customer in customers:
                await customer.grant(5)
                await customer.calls(1, cost=12)
            await post(node)
            assert all(shards.call("DBSIZE"))
            shards.call("FLUSHALL")
            for customer in customers:
                await customer.calls(1)
            await post(node)
            for customer in customers:
                assert await customer.calls(3) == 2
                assert await customer.splits() == [(10, 5, 0)]


def test_refunds_seen_before_and_after_a_wipe_include_nothing_in_an_empty_quota():
    # Each reading holds a refund of 3: the first of credits, and the second of overage.
    readings = [(22, 3, 2, 3, 20, 0), (0, 3, 0, 0, 0, 3)]
    sources = UNUSED.updated(None, readings[0]).updated(None, readings[1])
    assert billed(sources, sources.known(), 0) == (22, 2, 20)

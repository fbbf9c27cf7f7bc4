"""The short way of posting a routine account leaves the books as the long way does."""

import random

import pytest
from sqlalchemy import select

from tests.quotas.conftest import forget_unposted, new_customer, one_round, post, saved, stop_rounds
from tests.support.checks import DAY
from tidegate import TidegateError
from tidegate._core.limits import encode_limit
from tidegate._core.periods import time_text
from tidegate._core.quotas import decode_quota
from tidegate._server.features.quotas import bookkeeper, routine
from tidegate._server.features.quotas.tables import credit_balances, quota_periods

PERIOD = "period_start", "generation", "sources", "size", "used", "credits_used", "overage"


async def books_of(customer):
    periods = select(*quota_periods.c[(*PERIOD, "notified_percent")]).order_by(*PERIOD[:2])
    balances = select(*credit_balances.c["sources", "exhausted_at"])
    async with customer.node.database.read() as connection:
        queries = (each.filter_by(tenant_id=customer.id) for each in (periods, balances))
        return [(await connection.execute(each)).all() for each in queries]


@pytest.mark.parametrize(("seed", "plan", "scale"), [(0, "small", 1), (1, "large", 10)])
async def test_twin_tenants_have_the_same_books_by_either_way(
    pair, redis, clock, monkeypatch, seed, plan, scale
):
    stop_rounds(monkeypatch)
    rng, granted, stale, were_routine = random.Random(seed), 0, {}, []
    short, long = twins = [await new_customer(pair[0], plan) for _ in range(2)]
    real_candidate, real_commit = routine._candidate, routine.RoutinePosting.commit

    async def commit(posting, *arguments):
        await real_commit(posting, *arguments)
        were_routine.append(not posting._declined)

    monkeypatch.setattr(routine.RoutinePosting, "commit", commit)
    monkeypatch.setattr(
        routine, "_candidate", lambda n, it: None if long.id in it.name else real_candidate(n, it)
    )
    for step in range(60):
        node, amount = rng.choice(pair), rng.randint(0, 3 * scale)
        event = rng.choice(
            [*["none"] * 10, "grant", "grant", "ingest", "copy", "fail over", "wipe", "end", "kill"]
        )
        pack = max(amount * 3 - 2, -granted) or 1
        for twin in twins:
            await twin.calls(1, node, cost=amount)
            if event == "grant":
                await twin.grant(pack, f"{step}")
                # A node sees its own change at once, so the twins hear of their grants together.
                await pair[1].ok("PATCH", twin.path, {"external_id": f"{twin.id} {step}"})
            elif event == "ingest":
                await twin.ingest(f"{twin.id} {step}", time_text(clock()), amount + 1)
        if event == "grant":
            granted += pack
        elif event == "copy":
            stale = saved(redis)
        elif event in ("fail over", "wipe"):
            redis.call("FLUSHALL")
            for name, value in stale.items() if event == "fail over" else ():
                redis.call("RESTORE", name, 0, value)
        elif event == "end":
            clock.advance(31 * DAY)
        elif event == "kill":
            forget_unposted(node)
        await one_round(rng.choice([node, node, *pair]))
        assert await books_of(short) == await books_of(long), (step, event)
    for kind in ("quota.threshold", "credits.exhausted"):
        assert await short.events(kind) == await long.events(kind)
    assert were_routine.count(True) >= 10 and were_routine.count(False) >= 5


async def test_lost_credits_come_back_although_the_period_is_in_step(
    pair, redis, clock, monkeypatch
):
    stop_rounds(monkeypatch)
    node, customer = pair[0], await new_customer(pair[0], "large")
    await customer.grant(30)
    await customer.calls(1, cost=120)
    await post(node)
    clock.advance(31 * DAY)
    await customer.calls(1)
    await post(node)
    redis.call("FLUSHALL")
    await customer.calls(1)
    forget_unposted(node)
    await customer.calls(1, cost=0)
    await post(node)
    assert (await node.verify(customer.key, cost=0))["verdict"]["limits"][0]["remaining"] == 99 + 10


async def test_credits_that_move_to_another_quota_are_not_spent_twice(pair, monkeypatch):
    stop_rounds(monkeypatch)
    customer = await new_customer(pair[0], "large", quotas=["10/month", "20/day"])
    await customer.grant(5)
    await customer.calls(1, cost=10)
    await post(pair[0])
    await customer.calls(1, cost=5)
    await customer.edit(quotas=["20/day"])
    await post(pair[0])
    assert await customer.events("credits.exhausted") == [{"unit": None}]
    assert await customer.calls(1, cost=6) == 0


async def test_a_settle_with_two_refunds_of_one_quota_still_posts_the_other(node, monkeypatch):
    stop_rounds(monkeypatch)
    quotas = [{"limit": 100, "period": "month", "unit": unit} for unit in ("tokens", "images")]
    operation = {"project_id": node.workspace.project_id, "env": "live", "reservation_id": "a" * 24}
    operation |= {"tenant_id": (await node.new_tenant())["id"]}
    operation |= {"limits": [encode_limit(decode_quota(each)) for each in quotas]}
    for kind, tokens, more in (
        ("reserve", 5, {"lease_ms": 60_000}),
        ("amend", 9, {}),
        ("settle", 2, {}),
    ):
        await post(node)
        fields = {"kind": kind, "amounts": {"tokens": tokens, "images": 1}} | more
        await node.ok("POST", "/v1/ratelimit/operations", {"operations": [operation | fields]})
    (workspace,) = node.app.state.quotas.bookkeeper._workspaces.values()
    assert {name[2] for name in workspace.unposted} == {"quota-tokens.month", "quota-images.month"}


@pytest.mark.parametrize("was_committed", [True, False])
async def test_a_routine_posting_that_fails_counts_once_and_keeps_what_it_declined(
    pair, monkeypatch, was_committed
):
    stop_rounds(monkeypatch)
    node, real = pair[0], bookkeeper.Bookkeeper._commit
    known, new, warned = [await new_customer(node, plan) for plan in ("large", "large", "small")]
    for customer in (known, warned):
        await customer.calls(1)
    await post(node)

    async def fail_once(keeper, posting):
        assert isinstance(posting, routine.RoutinePosting)
        monkeypatch.setattr(bookkeeper.Bookkeeper, "_commit", real)
        if was_committed:
            await real(keeper, posting)
        raise TidegateError("DATABASE_UNAVAILABLE")

    monkeypatch.setattr(bookkeeper.Bookkeeper, "_commit", fail_once)
    for customer in (known, new, warned):
        await customer.calls(1, cost=7)
    await post(node)
    assert [await each.splits() for each in (known, new, warned)] == [
        [(used, 0, 0)] for used in (8, 7, 8)
    ]
    assert [event["percent"] for event in await warned.events("quota.threshold")] == [80]


async def test_a_round_after_a_wipe_tries_the_short_way_only_once(pair, redis, monkeypatch):
    stop_rounds(monkeypatch)
    monkeypatch.setattr(bookkeeper, "ROWS_PER_STEP", 1)
    node, customers = pair[0], [await new_customer(pair[0], "large") for _ in range(3)]

    async def transactions_in_a_round():
        for customer in customers:
            await customer.calls(1)
        with node.recording_sql() as statements:
            await one_round(node)
        return sum("INTO quota_postings" in each for each in statements)

    await transactions_in_a_round()
    redis.call("FLUSHALL")
    assert await transactions_in_a_round() == 1 + 3
    assert await transactions_in_a_round() == 3
    assert [await each.status("used") for each in customers] == 3 * [(3,)]


async def test_a_routine_round_reads_each_table_once_and_adds_no_row(node, monkeypatch):
    stop_rounds(monkeypatch)
    customer = await new_customer(node, "prepaid")
    await customer.grant(9)
    await customer.calls(1)
    await post(node)
    await customer.calls(2)
    with node.recording_sql() as statements:
        await one_round(node)
    for table in ("quota_periods", "credit_balances"):
        assert [each.split()[0] for each in statements if table in each] == ["SELECT", "UPDATE"]
    assert await customer.splits() == [(0, 3, 0)]

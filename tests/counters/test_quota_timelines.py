"""Generated histories of quotas and credits, through Python, Lua and a naive list of charges."""

import asyncio
import random
from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from tests.support.checks import DAY, limit, operation
from tests.support.periods import reference_period
from tidegate._core.accounts import Repair
from tidegate._core.operations import LimitSet, Operation
from tidegate._core.periods import time_text
from tidegate._core.policy import tenant_overrides
from tidegate._core.quotas import Billing, decode_quota
from tidegate._core.reservations import prior_check
from tidegate._core.verdict import verdict_fields, verdict_of
from tidegate._counters.store import run_soon
from tidegate._server.hot.rendering import render_verdict


class Model:
    """Keeps each unit that was admitted, with its period and what paid for it."""

    def __init__(self):
        self.units, self.held = [], {}

    def period(self, billing, now):
        start, _ = reference_period("day", time_text(billing.anchor_ms), now)
        return max(start, billing.anchored_at_ms), billing.generation

    def left(self, quota, billing, now):
        included = self.units.count([self.period(billing, now), "included"])
        spent = sum(paid_by == "credits" for _, paid_by in self.units)
        return max(quota.limit - included, 0), max(billing.granted["tokens"] - spent, 0)

    def fits(self, quota, billing, amount, now):
        return quota.overage == "allow" or amount <= sum(self.left(quota, billing, now))

    def hold(self, holder, target, quota, billing, now):
        own = self.held.setdefault(holder, [])
        while len(own) < target:
            of_quota, balance = self.left(quota, billing, now)
            paid_by = "included" if of_quota else "credits" if balance else "overage"
            own.append([self.period(billing, now), paid_by])
            self.units.append(own[-1])
        while len(own) > target:
            own.pop()[1] = None

    def totals(self):
        return Counter((period, paid_by) for period, paid_by in self.units if paid_by)


def generated_quota(rng):
    table = {"limit": rng.choice([0, 5, 30]), "unit": "tokens", "period": "day"}
    overage = rng.choice(["refuse", "refuse", "allow"])
    return tenant_overrides({"quotas": [table | {"overage": overage}]}).quotas[0]


def changed_billing(rng, billing, now):
    match rng.choices(["grant", "reset", "anchor", None], [5, 1, 1, 60])[0]:
        case "grant":
            granted = max(billing.granted["tokens"] + rng.choice([3, 10, -4]), 0)
            return replace(billing, granted={"tokens": granted})
        case "reset":
            return replace(billing, generation=now)
        case "anchor":
            anchor = rng.randrange(1_440) * 60_000
            return replace(billing, anchor_ms=anchor, anchored_at_ms=now, generation=now)
    return billing


async def on_both(stores, *operations):
    results = await asyncio.gather(*(run_soon(s, each) for each in operations for s in stores))
    for ours, theirs in zip(results[::2], results[1::2], strict=True):
        assert theirs.metered and list(ours.quota_uses) == list(theirs.quota_uses)
        assert (ours.account, ours.adjustment) == (theirs.account, theirs.adjustment)
        fields = verdict_fields(verdict_of(ours))
        assert fields == verdict_fields(verdict_of(theirs))
        assert render_verdict(theirs) == msgspec.json.encode(fields)
    return results[::2]


def sync(quota, namespace, billing, repair=None):
    limits = LimitSet([quota], has_key=False, has_tenant=True, units=None)
    return Operation("sync", limits, namespace, "t", None, 0, billing=billing, repair=repair)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 80))]
)
async def test_python_and_lua_agree_and_split_as_the_model(seed, opener, shared_redis, clock):
    stores, rng = (opener("memory://"), opener(shared_redis.url)), random.Random(seed)
    model, reported, namespace = Model(), Counter(), f"quota{seed}"
    quota, billing, open_holds = generated_quota(rng), Billing(granted={"tokens": 0}), {}
    # The first period ends within the time that a reservation lasts.
    clock.advance(DAY - 600_000)
    for number in range(200):
        clock.advance(rng.choice([1, 9_000]))
        now, amount = clock(), rng.choice([0, 1, 2, 7, 40])
        quota = generated_quota(rng) if rng.random() < 0.03 else quota
        billing = changed_billing(rng, billing, now)
        kind = rng.choice(["check", "reserve", *["amend", "settle", "cancel"] * bool(open_holds)])
        holder = f"r{number}" if kind in ("check", "reserve") else rng.choice(list(open_holds))
        hold = {"id": holder, "lease_ms": 1_000, "prior": open_holds.get(holder)}
        options = {"amounts": {"tokens": amount}} | ({} if kind == "check" else hold)
        asked = operation(limit(10**6), quota, kind=kind, namespace=namespace, **options)
        result, _ = await on_both(
            stores, replace(asked, billing=billing), sync(quota, namespace, billing)
        )
        more = amount - len(model.held[holder]) if holder in model.held else amount or 1
        fits = more <= 0 or model.fits(quota, billing, more, now)
        assert result.allowed == (fits or kind in ("settle", "cancel"))
        if result.allowed:
            model.hold(holder, 0 if kind == "cancel" else amount, quota, billing, now)
            if kind in ("settle", "cancel"):
                del open_holds[holder]
            elif kind != "amend":
                open_holds[holder] = prior_check(result) if kind == "check" else None
        if result.readings:
            assert verdict_of(result).limits[-1].remaining == sum(model.left(quota, billing, now))
        for _, use in result.quota_uses:
            period = use.period_start, use.generation
            reported[period, "included"] += use.used - use.credits - use.overage
            reported[period, "credits"] += use.credits
            reported[period, "overage"] += use.overage
        assert reported == model.totals()
    await stores[1].aclose()


@pytest.mark.parametrize("seed", range(6))
async def test_python_and_lua_agree_when_one_call_charges_an_account_often(
    seed, opener, shared_redis, clock
):
    stores, rng = (opener("memory://"), opener(shared_redis.url)), random.Random(seed)
    namespace, billing = f"often{seed}", Billing(granted={"tokens": 20})
    calls = decode_quota({"limit": 25, "period": "day"})
    for number in range(150):
        clock.advance(rng.choice([1, DAY // 8]))
        asked, stale = [], billing
        if number % 40 == 39:  # With no server, a new anchor comes without a new generation.
            billing = replace(billing, anchor_ms=number * 60_000)
        for position in range(rng.randint(1, 6)):
            tokens, billing = generated_quota(rng), changed_billing(rng, billing, clock())
            # The script's short cut takes quotas only after all other limits.
            limits = rng.choice([[tokens], [limit(9), calls, tokens], [tokens, limit(9), calls]])
            options = rng.choice(
                [*[{}] * 6, {"cost": 0}, {"kind": "reserve", "id": f"r{number}.{position}"}]
            )
            options |= {"amounts": {"tokens": rng.choice([0, 1, 1, 2, 7])}, "namespace": namespace}
            heard = rng.choice([billing, billing, stale])
            asked.append(replace(operation(*limits, **options), billing=heard))
            asked += [sync(tokens, namespace, billing)] * (rng.random() < 0.2)
        await on_both(stores, *asked)
        await on_both(stores, sync(tokens, namespace, billing), sync(calls, namespace, billing))
    await stores[1].aclose()


async def test_a_peek_with_another_anchor_does_not_undo_a_charge_in_its_call(opener, shared_redis):
    stores = opener("memory://"), opener(shared_redis.url)
    quota = decode_quota({"limit": 10, "period": "day"})

    def asked(cost, anchor_ms):
        return replace(operation(quota, cost=cost, namespace="undo"), billing=Billing(anchor_ms))

    await on_both(stores, asked(9, 60_000), asked(0, 120_000))
    (result,) = await on_both(stores, asked(2, 60_000))
    assert not result.allowed
    await stores[1].aclose()


async def test_an_account_lives_longer_once_credits_are_spent(opener, shared_redis):
    store, billing = opener(shared_redis.url), Billing(granted={"": 5})
    (quota,) = tenant_overrides({"quotas": ["2/day"]}).quotas
    days_left = []
    for _ in range(4):
        assert store.run(replace(operation(quota, namespace="lives"), billing=billing)).allowed
        (name,) = shared_redis.call("KEYS", "tg:{lives:*")
        days_left.append(shared_redis.call("PEXPIRETIME", name) // DAY)
    assert [days - days_left[0] for days in days_left] == [0, 0, 399, 399]


@pytest.mark.parametrize("seed", range(5))
async def test_python_and_lua_repair_alike_and_only_once(seed, opener, shared_redis):
    stores, rng = (opener("memory://"), opener(shared_redis.url)), random.Random(seed)
    for number in range(30):
        quota, namespace = generated_quota(rng), f"repair{seed}.{number}"
        billing = Billing(granted={"tokens": rng.choice([0, 8, 50])})
        quota = replace(quota, overage="allow")
        spend = operation(quota, amounts={"tokens": rng.randint(1, 40)}, namespace=namespace)
        _, read = await on_both(
            stores, replace(spend, billing=billing), sync(quota, namespace, billing)
        )
        included, credits, overage = (rng.choice([0, 6, 30]) for _ in range(3))
        missed = (included + credits + overage, 9, credits, 2, overage, 1, credits, 2)
        repair = Repair(read.account.period_start, 0, 0, 77, missed, included, credits)
        first, second = await on_both(stores, *[sync(quota, namespace, billing, repair)] * 2)
        assert first.account == second.account and not second.quota_uses
        assert first.account.used == read.account.used + missed[0]
        assert first.account.included <= max(quota.limit, included)
        assert first.account.spent <= max(billing.granted["tokens"], credits)
    await stores[1].aclose()

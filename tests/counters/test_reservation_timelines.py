"""Generated histories of reservations, through Python, Lua and a naive model of each charge."""

import asyncio
import random

import pytest

from tests.counters.test_timelines import LARGEST, ExactModel, generated_shape, sized
from tests.support.checks import limit, operation
from tidegate._core.reservations import prior_check
from tidegate._core.verdict import verdict_fields, verdict_of
from tidegate._counters.store import run_soon

HOUR = 3_600_000


class Reservation:
    def __init__(self, key, lease_end):
        self.key, self.lease_end = key, lease_end
        self.estimates, self.admissions, self.refused = {}, {}, set()


class ReservingModel(ExactModel):
    """A refund rewrites the reservation's own admissions, as if it had asked for less."""

    def __init__(self, limits):
        super().__init__()
        self.limits, self.open = limits, {}

    def slots(self, rule, key, now):
        return sum(
            each.lease_end > now
            and rule.id in each.estimates
            and (rule.scope != "key" or each.key == key)
            for each in self.open.values()
        )

    def follow(self, options, result, now):
        kind, key, holder = options["kind"], options["key"], options.get("id")
        if kind == "reset":
            for rule in self.limits:
                self.admissions[name_of(rule, key)] = []
            return
        if kind == "reserve" and result.allowed:
            self.open[holder] = Reservation(key, now + options["lease_ms"])
        held = self.open.get(holder)
        is_live = held is not None and now < held.lease_end + (0 if kind == "renew" else HOUR)
        assert (result.adjustment is not None) == (is_live and result.allowed)
        assert is_live or not result.allowed or kind == "peek"
        assert result.allowed or not is_live or kind == "amend"
        states = {state.id: state for state in verdict_of(result).limits}
        if result.adjustment is not None:
            for rule in self.limits:
                self.correct(held, rule, options, states.get(rule.id), now)
            if kind == "renew":
                held.lease_end = now + options["lease_ms"]
            elif kind in ("settle", "cancel"):
                del self.open[holder]
        for rule in self.limits:
            if rule.id in states:
                self.judge_state(states[rule.id], rule, key, now)

    def correct(self, held, rule, options, state, now):
        kind, before = options["kind"], held.estimates.get(rule.id)
        if kind == "cancel":
            target = 0
        elif rule.unit:
            target = options["amounts"].get(rule.unit)
        else:
            target = (rule.cost or options["cost"]) if kind == "reserve" else None
        if target is None or rule.id in held.refused:
            return
        if state is not None and not state.allowed:
            assert rule.shadow
            held.refused |= {rule.id} if before is None else set()
            return
        held.estimates[rule.id], more = target, target - (before or 0)
        if rule.algorithm == "concurrent":
            assert self.slots(rule, held.key, now) <= rule.limit
            return
        name, own = name_of(rule, held.key), held.admissions.setdefault(rule.id, [])
        if more > 0:
            own.append([now, more, rule.limit])
            self.admissions[name].append(own[-1])
            assert kind == "settle" or self.used(name, rule, now) <= (rule.burst or rule.limit)
        for admission in reversed(own if more < 0 else ()):
            refund = min(admission[1], -more)
            more += refund
            # Past its window a sliding charge is not refunded, though its slot may briefly hold it.
            if rule.algorithm != "sliding" or now < admission[0] + rule.window_ms:
                admission[1] -= refund

    def judge_state(self, state, rule, key, now):
        name, size = name_of(rule, key), rule.burst or rule.limit
        if rule.algorithm == "concurrent":
            assert state.remaining == size - self.slots(rule, key, now)
        elif rule.algorithm == "bucket":  # Its refund is less by what has refilled, so it may lag.
            assert 0 <= state.remaining <= max(size - self.used(name, rule, now), 0)
        else:
            least = self.used(name, rule, now)
            most = self.used(name, rule, now, rule.window_ms // 30)
            assert size - most <= state.remaining <= max(size - least, 0)


def name_of(rule, key):
    return rule.id, key if rule.scope == "key" else None


def generated_limits(rng, window):
    limits = [sized(rng, generated_shape(rng, f"n{n}", window)) for n in range(rng.randint(1, 3))]
    for scope in rng.sample(["key", "tenant"], rng.randint(0, 2)):
        fields = {"algorithm": "concurrent", "scope": scope, "shadow": rng.random() < 0.2}
        limits.append(limit(rng.choice([1, 3, 20]), 0, f"slots-{scope}", **fields))
    return limits


def generated_options(rng, limits, made):
    kinds = {
        "reserve": 8,
        "amend": 3,
        "settle": 5,
        "cancel": 3,
        "renew": 2,
        "peek": 3,
        "reset": 0.4,
    }
    kind = rng.choices(list(kinds), kinds.values())[0] if made else "reserve"
    amounts = {}
    for each in limits:
        if each.unit and kind not in ("cancel", "renew", "reset") and rng.random() < 0.8:
            most = each.burst or each.limit
            sizes = [0, min(most + 1, LARGEST // 9), *(rng.randint(0, most // n) for n in (3, 40))]
            amounts[each.unit] = rng.choices(sizes, [1, 0.3, 4, 6])[0]
    options = {"kind": kind, "amounts": amounts, "cost": 0, "key": rng.choice("aab")}
    if kind == "reserve":
        made.append({"id": f"r{len(made)}", "key": options["key"]})
        options |= made[-1] | {"cost": rng.choice([1, 1, 3])}
    elif kind not in ("peek", "reset"):
        options |= rng.choice(made[-6:])
    return options | ({"lease_ms": rng.choice([1_000, 7_000, HOUR])} if "id" in options else {})


async def run_on_both(stores, operations):
    """Runs the operations as one batch in each store, and returns the results, which must agree."""
    results = await asyncio.gather(
        *(run_soon(store, each) for each in operations for store in stores)
    )
    for ours, theirs in zip(results[::2], results[1::2], strict=True):
        assert theirs.metered and ours.adjustment == theirs.adjustment
        assert verdict_fields(verdict_of(ours)) == verdict_fields(verdict_of(theirs))
    return results[::2]


SEEDS = [*range(40), *(pytest.param(n, marks=pytest.mark.slow) for n in range(40, 160))]


@pytest.mark.parametrize("seed", SEEDS)
async def test_python_and_lua_agree_and_obey_the_model(seed, opener, shared_redis, clock):
    stores, rng, made = (opener("memory://"), opener(shared_redis.url)), random.Random(seed), []
    window = rng.choice([1_000, 7_777, 60_000])
    limits = generated_limits(rng, window)
    model, pace = ReservingModel(limits), window // rng.choice([3, 40])
    for _ in range(150):
        to_boundary = -clock() % window
        steps = [0, 1, rng.randint(0, pace), max(to_boundary - 1, 0), to_boundary, window, HOUR]
        clock.advance(rng.choices(steps, [4, 3, 12, 1, 1, 0.5, 0.1])[0])
        batch = [generated_options(rng, limits, made) for _ in range(rng.choice([1, 1, 5]))]
        operations = [operation(*limits, namespace=f"holds{seed}", **each) for each in batch]
        for options, result in zip(batch, await run_on_both(stores, operations), strict=True):
            model.follow(options, result, clock())
    await stores[1].aclose()


@pytest.mark.parametrize("seed", range(15))
async def test_a_plain_check_is_corrected_as_a_reservation_is(seed, opener, shared_redis, clock):
    stores, rng = (opener("memory://"), opener(shared_redis.url)), random.Random(seed)
    limits = [sized(rng, generated_shape(rng, f"n{n}", 60_000)) for n in range(3)]
    for number in range(40):
        first, *later = [generated_options(rng, limits, [])["amounts"] for _ in range(3)]
        plain, held = ({"namespace": f"{name}{seed}"} for name in ("plain", "held"))
        held |= {"id": f"r{number}", "lease_ms": 30_000}
        starts = [
            operation(*limits, amounts=first, **plain),
            operation(*limits, kind="reserve", amounts=first, **held),
        ]
        checked, _ = await run_on_both(stores, starts)
        plain |= {"id": f"r{number}", "lease_ms": 30_000, "prior": prior_check(checked)}
        kinds = rng.choice([["amend", "settle"], ["amend", "cancel"], ["settle"], ["cancel"]])
        for kind, amounts in zip(kinds if checked.allowed else (), later, strict=False):
            clock.advance(rng.choice([0, 700]))
            both = [
                operation(*limits, kind=kind, cost=0, amounts=amounts, **e) for e in (plain, held)
            ]
            await run_on_both(stores, both)
        amounts = {"tokens": 0, "pages": 0}
        peeks = [
            operation(*limits, cost=0, amounts=amounts, namespace=e["namespace"])
            for e in (plain, held)
        ]
        ours, theirs = await run_on_both(stores, peeks)
        assert verdict_of(ours).limits == verdict_of(theirs).limits
    await stores[1].aclose()

"""Generated timelines through Python, Lua and a naive model that keeps every admission."""

import asyncio
import math
import random
from collections import defaultdict
from fractions import Fraction

import msgspec
import pytest

from tests.support.checks import COUNTING_ALGORITHMS, limit, submit
from tests.support.periods import reference_period
from tidegate._core.verdict import verdict_fields
from tidegate._server.hot.rendering import render_verdict

LARGEST = 10**15 - 1
SIZES = [1, 2, 5, 59, 60, 61, 100, 700, 1_000_000_000]
LARGE_SIZES = [7, 700, 2**32 + 1, 10**14 + 3, LARGEST]
WINDOWS = [1_000, 1_001, 7_777, 60_000, 2_678_400_000]


class ExactModel:
    """Works out each counter's usage from all of its admissions, in exact fractions."""

    def __init__(self):
        self.admissions = defaultdict(list)

    def used(self, name, rule, now, late_ms=0):
        admissions = self.admissions[name]
        match rule.algorithm:
            case "fixed":
                start = now - now % rule.window_ms
            case "sliding":
                start = now - rule.window_ms - late_ms + 1
            case "calendar":
                start, _ = reference_period(rule.period, rule.anchor, now)
            case "bucket":
                return self.lacking(admissions, rule, now)
        return sum(amount for at, amount, _ in admissions if at >= start)

    def lacking(self, admissions, rule, now):
        """A bucket refills at the rate of the next look, and is full by the time it last said."""
        level, since, full_at = Fraction(0), 0, 0
        for at, amount, size in [*admissions, (now, 0, rule.limit)]:
            rate = Fraction(size, rule.window_ms)
            level = amount + (0 if at >= full_at else max(level - (at - since) * rate, 0))
            since, full_at = at, at + level / rate
        return level

    def judge_remaining(self, state, name, rule, now):
        least, most = (self.used(name, rule, now, late) for late in (0, rule.window_ms // 60))
        size = rule.burst or rule.limit
        assert size - math.ceil(most) <= state.remaining <= max(size - least, 0)

    def judge(self, verdict, limits, options, now):
        cost, amounts = options["cost"], options["amounts"]
        states = {state.id: state for state in verdict.limits}
        for rule in limits:
            name = (rule.id, options["key"] if rule.scope == "key" else None)
            if options["kind"] == "reset":
                self.admissions[name].clear()
                continue
            if rule.unit and rule.unit not in amounts:
                assert rule.id in verdict.skipped
                continue
            amount = amounts[rule.unit] if rule.unit else cost and (rule.cost or cost)
            room, state = (rule.burst or rule.limit) - max(amount, 1), states[rule.id]
            if state.allowed:
                assert self.used(name, rule, now) <= room, "over the limit"
            else:
                held = self.used(name, rule, now, late_ms=rule.window_ms // 60)
                assert held > room, "a unit came back too late"
                assert rule.id in verdict.shadow_denied_by if rule.shadow else not verdict
            if verdict.allowed and state.allowed and cost and amount:
                self.admissions[name].append((now, amount, rule.limit))
            self.judge_remaining(state, name, rule, now)
        assert verdict.allowed == all(state.allowed or state.shadow for state in verdict.limits)


def sized(rng, shape):
    sizes = LARGE_SIZES if shape["unit"] else SIZES
    burst = rng.choice([None, *sizes]) if shape["algorithm"] == "bucket" else None
    anchor = "2099-10-01T00:01:00Z" if shape["algorithm"] == "calendar" else None
    return limit(rng.choice(sizes), burst=burst, anchor=anchor, **shape)


def generated_shape(rng, name, window):
    unit = rng.choice([None, None, "tokens", "pages"])
    return {
        "id": name,
        "window_ms": rng.choice([window, rng.choice(WINDOWS)]),
        "algorithm": rng.choice(["sliding", *COUNTING_ALGORITHMS]),
        "scope": rng.choice(["key", "tenant"]),
        "cost": None if unit else rng.choice([None, None, None, 2]),
        "unit": unit,
        "shadow": rng.random() < 0.2,
    }


def generated_operation(rng, limits):
    some = rng.sample(limits, rng.randint(1, len(limits)))
    amounts = {}
    for each in some:
        if each.unit and rng.random() < 0.95:
            most = each.burst or each.limit
            sizes = [
                0,
                1,
                most,
                min(most + 1, LARGEST),
                *(rng.randint(0, most // n) for n in (2, 90)),
            ]
            amounts[each.unit] = rng.choices(sizes, [1, 1, 1, 1, 4, 12])[0]
    cost = rng.choices([0, 1, 3, 70], [1, 12, 3, 1])[0]
    key, kind = rng.choice("aab"), "reset" if rng.random() < 0.02 else None
    return some, {"cost": cost, "amounts": amounts, "key": key, "kind": kind}


def timeline(seed, steps_back):
    """Rounds of (time step, concurrent operations). Sizes change along the way, as plans do."""
    rng = random.Random(seed)
    window = rng.choice(WINDOWS)
    shapes = [generated_shape(rng, f"n{n}", window) for n in range(rng.randint(1, 4))]
    pace = window // rng.choice([3, 40, 200])
    for round_number in range(200):
        step = rng.choice([0, 1, rng.randint(0, pace), rng.randint(0, pace), window // 60])
        if rng.random() < 0.01:
            step = rng.choice([window - 1, window, -window // 2 if steps_back else 0])
        operations = []
        for number in range(rng.choice([1, 1, 1, 6])):
            if (round_number == number == 0) or rng.random() < 0.01:
                limits = [sized(rng, shape) for shape in shapes]
            operations.append(generated_operation(rng, limits))
        yield step, operations


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(n, marks=pytest.mark.slow) for n in range(40, 160))]
)
async def test_python_and_lua_agree_and_obey_the_exact_model(seed, opener, shared_redis, clock):
    python, lua, exact = opener("memory://"), opener(shared_redis.url), ExactModel()
    # Memory frees what has expired and this Redis, years behind the test's clock, does not.
    python._sweep = lambda now, budget: None
    steps_back = seed % 4 == 0
    for step, operations in timeline(seed, steps_back):
        clock.advance(step)
        futures = [
            submit(store, *limits, namespace=f"seed{seed}", **options)
            for limits, options in operations
            for store in (python, lua)
        ]
        verdicts = await asyncio.gather(*futures)
        for each, ours, theirs in zip(operations, verdicts[::2], verdicts[1::2], strict=True):
            assert theirs.metered
            assert verdict_fields(ours) == verdict_fields(theirs)
            for headers in (True, False):
                general = msgspec.json.encode(verdict_fields(ours, with_headers=headers))
                assert render_verdict(theirs._result, headers) == general
            if not steps_back:
                exact.judge(ours, *each, clock())
    await lua.aclose()


@pytest.mark.parametrize(
    ("unit", "name", "entry_bytes", "most_bytes"),
    [(None, "a:60000:s", 12, 615), ("tokens", "a/tokens:60000:s64", 16, 863)],
)
async def test_a_raised_limit_keeps_the_log_bounded_in_both(
    opener, shared_redis, clock, unit, name, entry_bytes, most_bytes
):
    python, lua = opener("memory://"), opener(shared_redis.url)
    for size, step in [(60, 1)] * 60 + [(1_000, 1_000)] * 125:
        clock.advance(step)
        ours, theirs = [
            await submit(each, limit(size, unit=unit), amounts={"tokens": 1}, namespace="raised")
            for each in (python, lua)
        ]
        assert ours and verdict_fields(ours) == verdict_fields(theirs)
        assert all(len(log.older) <= 60 * entry_bytes for log in python.snapshot().values())
        assert 0 < shared_redis.call("STRLEN", f"tg:{{raised:t:t}}:k:k:{name}") <= most_bytes
    await lua.aclose()

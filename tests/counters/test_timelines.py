"""Generated timelines through Python, Lua and a naive log that keeps every admission."""

import asyncio
import random
from collections import defaultdict

import msgspec
import pytest

from tests.support.checks import limit, submit
from tidegate._core.verdict import verdict_fields
from tidegate._server.hot.rendering import render_verdict

SIZES = [1, 2, 5, 59, 60, 61, 100, 700, 1_000_000_000]
WINDOWS = [1_000, 1_001, 7_777, 60_000, 2_678_400_000]


class ExactLog:
    def __init__(self):
        self.admissions = defaultdict(list)

    def used(self, name, rule, now, late_ms=0):
        if rule.algorithm == "fixed":
            start = now - now % rule.window_ms
        else:
            start = now - rule.window_ms - late_ms + 1
        return sum(units for at, units in self.admissions[name] if at >= start)

    def judge(self, verdict, limits, cost, key, now):
        for rule, state in zip(limits, verdict.limits, strict=True):
            name = (rule.id, key if rule.scope == "key" else None)
            units = (rule.cost or cost) if cost else 1
            if state.allowed:
                assert self.used(name, rule, now) + units <= rule.limit, "over the limit"
            else:
                held = self.used(name, rule, now, late_ms=rule.window_ms // 60)
                assert held + units > rule.limit, "a unit came back too late"
            if verdict.allowed and cost:
                self.admissions[name].append((now, units))


def timeline(seed, steps_back):
    """Rounds of (time step, concurrent checks). Sizes change along the way, as plans do."""
    rng = random.Random(seed)
    window = rng.choice(WINDOWS)
    shapes = [
        {
            "id": f"n{n}",
            "window_ms": rng.choice([window, rng.choice(WINDOWS)]),
            "algorithm": rng.choice(["sliding", "sliding", "fixed"]),
            "scope": rng.choice(["key", "tenant"]),
            "cost": rng.choice([None, None, None, 2]),
        }
        for n in range(rng.randint(1, 3))
    ]
    pace = window // rng.choice([3, 40, 200])
    for round_number in range(300):
        if round_number % 75 == 0:
            limits = [limit(rng.choice(SIZES), **shape) for shape in shapes]
        step = rng.choice([0, 1, rng.randint(0, pace), rng.randint(0, pace), window // 60])
        if rng.random() < 0.01:
            step = rng.choice([window - 1, window, -window // 2 if steps_back else 0])
        checks = [
            (rng.sample(limits, rng.randint(1, len(limits))), cost, rng.choice("aab"))
            for cost in rng.choices([0, 1, 3, 70], [1, 12, 3, 1], k=rng.choice([1, 1, 1, 6]))
        ]
        yield step, checks


@pytest.mark.parametrize("seed", range(60))
async def test_python_and_lua_agree_and_obey_the_exact_log(seed, opener, shared_redis, clock):
    python, lua, exact = opener("memory://"), opener(shared_redis.url), ExactLog()
    # Memory frees what has expired and this Redis, years behind the test's clock, does not.
    python._sweep = lambda now, budget: None
    steps_back = seed % 4 == 0
    for step, checks in timeline(seed, steps_back):
        clock.advance(step)
        futures = [
            submit(store, *limits, cost=cost, key=key, namespace=f"seed{seed}")
            for limits, cost, key in checks
            for store in (python, lua)
        ]
        verdicts = await asyncio.gather(*futures)
        for each, ours, theirs in zip(checks, verdicts[::2], verdicts[1::2], strict=True):
            assert theirs.metered
            assert verdict_fields(ours) == verdict_fields(theirs)
            for headers in (True, False):
                general = msgspec.json.encode(verdict_fields(ours, with_headers=headers))
                assert render_verdict(theirs._result, headers) == general
            if not steps_back:
                exact.judge(ours, *each, clock())
    await lua.aclose()


async def test_a_raised_limit_keeps_the_log_bounded_in_both(opener, shared_redis, clock):
    python, lua = opener("memory://"), opener(shared_redis.url)
    for size, step in [(60, 1)] * 60 + [(1_000, 1_000)] * 125:
        clock.advance(step)
        ours, theirs = [
            await submit(each, limit(size), namespace="raised") for each in (python, lua)
        ]
        assert ours and verdict_fields(ours) == verdict_fields(theirs)
        assert all(len(log.older) <= 60 * 12 for log in python.snapshot().values())
        assert shared_redis.call("STRLEN", "tg:{raised:t:t}:k:k:a:60000:s") in range(15, 616)
    await lua.aclose()

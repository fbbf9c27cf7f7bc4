"""The checks that the benchmarks make through a gate, in the form that `harness.calls` takes.

Release 0.1 imports this module too, so it uses only the public API, and builds no newer kind of
limit until one is asked for.
"""

import random
from contextlib import contextmanager
from itertools import cycle, product

from benchmarks.harness.rounds import InvalidRun
from benchmarks.workload import (
    BUCKET_BURST,
    BUCKET_PER_MINUTE,
    LIMITS,
    SIZE,
    TOKENS_SIZE,
    token_amounts,
)
from tidegate import AsyncGate, Gate, Limit

LIMIT_SETS = 20

_AMOUNTS, _USUAL_AMOUNT = 100_000, 50_000
_COSTS, _USUAL_COST = range(1, 1_001), 500


@contextmanager
def gate_check(url):
    with Gate(url) as gate:

        def check(key, tenant):
            verdict = gate.check(LIMITS, key=key, tenant=tenant)
            return verdict.allowed and verdict.metered

        yield check


@contextmanager
def async_gate_check(url, runner):
    gate = AsyncGate(url)

    async def check(key, tenant):
        verdict = await gate.check(LIMITS, key=key, tenant=tenant)
        return verdict.allowed and verdict.metered

    yield check
    runner.run(gate.aclose())


@contextmanager
def bucket_check(url):
    limits = [Limit.parse(f"{BUCKET_PER_MINUTE}/minute burst {BUCKET_BURST}")]
    with Gate(url) as gate:
        _expect_remaining(gate.check(limits, key="first"), BUCKET_BURST - 1)

        def check(key, _tenant):
            verdict = gate.check(limits, key=key)
            return verdict.allowed and verdict.metered

        yield check


@contextmanager
def amount_check(url, *, varying):
    """Check one limit on tokens. Drawing the next amount takes as long whether or not it varies."""
    rate = f"{TOKENS_SIZE:,} tokens/minute"
    amounts = cycle([n if varying else _USUAL_AMOUNT for n in token_amounts(_AMOUNTS)])
    with Gate(url) as gate:
        first = gate.check(rate, key="first", amounts={"tokens": _USUAL_AMOUNT})
        _expect_remaining(first, TOKENS_SIZE - _USUAL_AMOUNT)

        def check(key, _tenant):
            verdict = gate.check(rate, key=key, amounts={"tokens": next(amounts)})
            return verdict.allowed and verdict.metered

        yield check


@contextmanager
def cost_check(url, *, varying):
    """Check one of several limits, as a service with several plans does, with a cost."""
    rates = [f"{SIZE - number}/minute" for number in range(LIMIT_SETS)]
    calls = [(rate, cost if varying else _USUAL_COST) for rate, cost in product(rates, _COSTS)]
    random.Random(0).shuffle(calls)
    endless = cycle(calls)
    with Gate(url) as gate:
        _expect_remaining(gate.check(rates[0], key="first", cost=_USUAL_COST), SIZE - _USUAL_COST)

        def check(key, _tenant):
            rate, cost = next(endless)
            verdict = gate.check(rate, key=key, cost=cost)
            return verdict.allowed and verdict.metered

        yield check


def _expect_remaining(verdict, remaining):
    """A limit that was skipped, or charged only 1, would allow every check too."""
    if [state.remaining for state in verdict.limits] != [remaining]:
        raise InvalidRun(f"the first check should have left {remaining:,}: {verdict}")

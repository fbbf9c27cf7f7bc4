"""Load on a library, from one thread or from many tasks.

`check(key, tenant)` returns whether the call was counted and allowed. `subjects` never ends.
"""

import asyncio
from itertools import islice
from time import perf_counter

from benchmarks.harness.rounds import RATE, InvalidRun

TASKS = 64
EACH = "µs a check"

_CALLS_PER_CLOCK_READING = 100
_NOT_COUNTED = "a check was refused or not metered"


def call_each(check, subjects):
    for key, tenant in subjects:
        if not check(key, tenant):
            raise InvalidRun(_NOT_COUNTED)


def call_for(seconds, check, subjects):
    calls, start = 0, perf_counter()
    while (elapsed := perf_counter() - start) < seconds:
        call_each(check, islice(subjects, _CALLS_PER_CLOCK_READING))
        calls += _CALLS_PER_CLOCK_READING
    return {RATE: calls / elapsed, EACH: elapsed / calls * 1e6}


async def await_each(check, subjects):
    shared = iter(subjects)

    async def call_the_rest():
        for key, tenant in shared:
            if not await check(key, tenant):
                raise InvalidRun(_NOT_COUNTED)

    await asyncio.gather(*(call_the_rest() for _ in range(TASKS)))


async def await_for(seconds, check, subjects):
    start = perf_counter()

    async def call_until(deadline):
        calls = 0
        while perf_counter() < deadline:
            key, tenant = next(subjects)
            if not await check(key, tenant):
                raise InvalidRun(_NOT_COUNTED)
            calls += 1
        return calls

    counts = await asyncio.gather(*(call_until(start + seconds) for _ in range(TASKS)))
    return {RATE: sum(counts) / (perf_counter() - start)}

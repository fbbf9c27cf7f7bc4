"""Reserves and settles through a gate, in the form that `harness.calls` takes."""

import asyncio
from contextlib import contextmanager

from benchmarks.workload import KEY_LIMIT, SIZE, TOKENS_SIZE
from tidegate import AsyncGate, Limit

LIMITS = [
    KEY_LIMIT,
    Limit(
        id="tenant-tokens.1h", limit=TOKENS_SIZE, window_ms=3_600_000, scope="tenant", unit="tokens"
    ),
    Limit(id="key.concurrent", limit=SIZE, algorithm="concurrent"),
]
ESTIMATE, USED = {"tokens": 8_000}, {"tokens": 300}


@contextmanager
def pair_check(url, runner, *, already_open=0):
    """With `already_open`, every pair is on one key that holds so many slots."""
    gate = AsyncGate(url, timeout=30)

    async def hold():
        return await asyncio.gather(
            *(
                gate.reserve(LIMITS[2], key="busy", tenant="t", lease=3_600)
                for _ in range(already_open)
            )
        )

    held = runner.run(hold())

    async def reserve_and_settle(key, tenant):
        who = {"key": "busy", "tenant": "t"} if held else {"key": key, "tenant": tenant}
        reservation = await gate.reserve(LIMITS, amounts=ESTIMATE, **who)
        return await reservation.settle(USED)

    yield reserve_and_settle
    runner.run(gate.aclose())

"""The gates beside `limits` and throttled-py, with two sliding limits a check."""

import asyncio
from contextlib import contextmanager
from itertools import cycle

import limits
import limits.aio
import throttled
import uvloop

from benchmarks.harness.calls import TASKS, await_each, await_for, call_each, call_for
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_redis
from benchmarks.workload import KEYS, LIMITS, SIZE, subjects
from tidegate import AsyncGate, Gate

_KEY_ITEM, _TENANT_ITEM = limits.RateLimitItemPerMinute(SIZE), limits.RateLimitItemPerHour(SIZE)


@contextmanager
def gate_check(url):
    with Gate(url) as gate:

        def check(key, tenant):
            verdict = gate.check(LIMITS, key=key, tenant=tenant)
            return verdict.allowed and verdict.metered

        yield check


@contextmanager
def limits_check(url):
    storage = limits.storage.storage_from_string(url)
    hit = limits.strategies.SlidingWindowCounterRateLimiter(storage).hit
    yield lambda key, tenant: hit(_KEY_ITEM, key) and hit(_TENANT_ITEM, tenant)


@contextmanager
def throttled_check(_url):
    # Its default size of 1,024 would have it evict on every call.
    store = throttled.MemoryStore(options={"MAX_SIZE": 100 * KEYS})
    by_key, by_tenant = (
        throttled.Throttled(using="sliding_window", quota=quota, store=store).limit
        for quota in (throttled.per_min(SIZE), throttled.per_hour(SIZE))
    )
    yield lambda key, tenant: not (by_key(key).limited or by_tenant(tenant).limited)


@contextmanager
def async_gate_check(url, runner):
    gate = AsyncGate(url)

    async def check(key, tenant):
        verdict = await gate.check(LIMITS, key=key, tenant=tenant)
        return verdict.allowed and verdict.metered

    yield check
    runner.run(gate.aclose())


@contextmanager
def limits_aio_check(url, _runner):
    # It is faster on redis-py than on coredis, its default.
    storage = limits.storage.storage_from_string(f"async+{url}", implementation="redispy")
    hit = limits.aio.strategies.SlidingWindowCounterRateLimiter(storage).hit

    async def check(key, tenant):
        return await hit(_KEY_ITEM, key) and await hit(_TENANT_ITEM, tenant)

    yield check


@contextmanager
def in_memory(open_check, keys=KEYS):
    pairs = subjects(keys)
    endless = cycle(pairs)
    with open_check("memory://") as check:
        call_each(check, pairs)
        yield lambda seconds: call_for(seconds, check, endless)


@contextmanager
def in_one_thread(open_check):
    pairs = subjects(KEYS)
    endless = cycle(pairs)
    with scratch_redis() as redis, open_check(redis.url) as check:
        call_each(check, pairs)
        yield lambda seconds: call_for(seconds, check, endless)


@contextmanager
def in_tasks(open_check, keys=KEYS):
    pairs = subjects(keys)
    endless = cycle(pairs)
    with (
        scratch_redis() as redis,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
        open_check(redis.url, runner) as check,
    ):
        runner.run(await_each(check, pairs))
        yield lambda seconds: runner.run(await_for(seconds, check, endless))


def async_contenders(keys):
    return {
        "AsyncGate": in_tasks(async_gate_check, keys),
        "limits.aio": in_tasks(limits_aio_check, keys),
    }


def memory_contenders(keys):
    return {
        "Gate": in_memory(gate_check, keys),
        "limits": in_memory(limits_check, keys),
        "throttled-py": in_memory(throttled_check, keys),
    }


ROWS = [
    Row(
        "async",
        f"AsyncGate on Redis, {TASKS} tasks on uvloop, {KEYS:,} keys",
        lambda: async_contenders(KEYS),
        [Target("AsyncGate", "limits.aio", floor=5, goal=15)],
    ),
    Row(
        "sync",
        f"Gate on Redis, one thread, {KEYS:,} keys",
        lambda: {"Gate": in_one_thread(gate_check), "limits": in_one_thread(limits_check)},
        [Target("Gate", "limits", floor=1.5, goal=2)],
    ),
    Row(
        "in-memory",
        f"Gate in memory, one thread, {KEYS:,} keys",
        lambda: memory_contenders(KEYS),
        [Target("Gate", "limits", floor=2), Target("Gate", "throttled-py", floor=1.5, goal=5)],
    ),
    Row(
        "async-hot",
        f"AsyncGate on Redis, {TASKS} tasks on uvloop, one key",
        lambda: async_contenders(1),
        [Target("AsyncGate", "limits.aio")],
    ),
    Row(
        "in-memory-hot",
        "Gate in memory, one thread, one key",
        lambda: memory_contenders(1),
        [Target("Gate", "limits"), Target("Gate", "throttled-py")],
    ),
]

if __name__ == "__main__":
    packages = ("tidegate", "limits", "throttled-py", "redis", "hiredis", "uvloop")
    run(__doc__, ROWS, package_versions(*packages) + program_versions("redis-server"))

"""Reservations beside plain checks: two limits and a concurrent one, on Redis."""

import asyncio
import json
import random
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from limits import parse
from limits.aio.storage import RedisStorage
from limits.aio.strategies import FixedWindowRateLimiter

from benchmarks.callers import many_tasks
from benchmarks.check_route import tidegate
from benchmarks.gate_checks import async_gate_check
from benchmarks.gate_pairs import ESTIMATE, LIMITS, pair_check
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions
from benchmarks.harness.rounds import RATE, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_redis, scratch_tidegate
from benchmarks.harness.wrk import Load, http_request
from benchmarks.library import on_redis
from benchmarks.memory import used_memory
from benchmarks.workload import KEYS, subjects
from tests.support.checks import check
from tidegate import AsyncGate
from tidegate._core.limits import encode_limits
from tidegate._core.subjects import project_namespace
from tidegate._counters.opening import open_store

PAIRS, CHECKS, MANY, FEW = "reserve and settle", "plain checks", "10,000 open", "10 open"
TIDEGATE, COUNTS_AFTERWARDS = "Tidegate", "limits, counting afterwards"
BYTES, ADMITTED = "bytes", "tokens admitted / the limit"

WORKERS, STREAMS_PER_WORKER = 2, 100
TOKEN_LIMIT, MAX_TOKENS = 100_000, 2_000


@contextmanager
def pairs_over_http():
    with (
        scratch_redis() as redis,
        scratch_tidegate(redis_url=redis.url) as (server, workspace),
        scratch_folder() as folder,
    ):
        headers = {"Authorization": f"Bearer {workspace['secret_key']}"}
        fields = {"project_id": workspace["project_id"], "env": "live", "amounts": ESTIMATE}
        fields["limits"] = encode_limits(LIMITS)
        bodies = (fields | {"key_id": key, "tenant_id": tenant} for key, tenant in subjects(KEYS))
        requests = [
            http_request(
                "POST", "/v1/ratelimit/reserve", headers, json.dumps(body, separators=(",", ":"))
            )
            for body in bodies
        ]
        script = Path(__file__).with_name("reserve_and_settle.lua")
        load = Load(server.port, requests, folder, text="", script=script)
        load.warm()
        yield lambda seconds: {RATE: load.measure(seconds)[RATE] / 2}


@contextmanager
def open_reservations():
    """Measure what one more open reservation adds to Redis, under a server's names."""
    with scratch_redis() as redis:
        store, pairs = open_store(redis.url, "closed", 30), subjects(KEYS)
        namespace = project_namespace(*pairs[0], "live")
        options = {"amounts": ESTIMATE, "namespace": namespace}
        for key, tenant in pairs:
            check(store, *LIMITS[:2], key=key, tenant=tenant, **options)
        before = used_memory(redis)
        for number, (key, tenant) in enumerate(pairs):
            hold = {"kind": "reserve", "id": f"{number:024x}", "lease_ms": 3_600_000}
            if not check(store, *LIMITS, key=key, tenant=tenant, **options, **hold):
                raise InvalidRun("a reserve was refused")
        size = (used_memory(redis) - before) / KEYS
        store.close()
    yield lambda _seconds: {BYTES: size}


async def stream_with_tidegate(url, generate):
    async with AsyncGate(url, on_failure="closed", timeout=30) as gate:

        async def call():
            rate, estimate = f"{TOKEN_LIMIT} tokens/hour", {"tokens": MAX_TOKENS}
            async with gate.reserve(rate, key="k", amounts=estimate) as reservation:
                used = await generate() if reservation else 0
                await reservation.settle({"tokens": used})
                return used

        return await keep_streaming(call)


async def stream_counting_afterwards(url, generate):
    storage = RedisStorage(
        f"async+{url}", implementation="redispy", max_connections=STREAMS_PER_WORKER
    )
    limiter, rate = FixedWindowRateLimiter(storage), parse(f"{TOKEN_LIMIT}/hour")

    async def call():
        used = await generate() if await limiter.test(rate, "k") else 0
        if used:
            await limiter.hit(rate, "k", cost=used)
        return used

    return await keep_streaming(call)


async def keep_streaming(call):
    """Each client calls again as soon as it has an answer, until it is refused ten times."""

    async def client():
        total, refusals = 0, 0
        while refusals < 10:
            used = await call()
            total, refusals = total + used, 0 if used else refusals + 1
            await asyncio.sleep(0 if used else 0.2)
        return total

    return sum(await asyncio.gather(*(client() for _ in range(STREAMS_PER_WORKER))))


def worker(stream, url, start_at, seed):
    chance = random.Random(seed)

    async def generate():
        await asyncio.sleep(chance.uniform(0.2, 0.6))
        return chance.randint(MAX_TOKENS // 2, MAX_TOKENS)

    time.sleep(max(start_at - time.time(), 0))
    return asyncio.run(stream(url, generate))


@contextmanager
def admitted(stream):
    with scratch_redis() as redis, ProcessPoolExecutor(WORKERS) as workers:
        work = partial(worker, stream, redis.url, time.time() + 1)
        total = sum(workers.map(work, range(WORKERS)))
    yield lambda _seconds: {ADMITTED: total / TOKEN_LIMIT}


ROWS = [
    Row(
        "async",
        f"pairs a second and plain checks, through AsyncGate, {KEYS:,} keys",
        lambda: {
            PAIRS: on_redis(many_tasks, pair_check),
            CHECKS: on_redis(many_tasks, async_gate_check),
        },
        [Target(PAIRS, CHECKS, floor=0.25, goal=0.4)],
    ),
    Row(
        "http",
        "the same over HTTP",
        lambda: {PAIRS: pairs_over_http(), CHECKS: tidegate()},
        [Target(PAIRS, CHECKS, floor=0.3, goal=0.45)],
    ),
    Row(
        "crowded",
        "pairs on one concurrent limit that has many slots open, and few",
        lambda: {
            name: on_redis(many_tasks, partial(pair_check, already_open=count), 1_000)
            for name, count in ((MANY, 10_000), (FEW, 10))
        },
        [Target(MANY, FEW, floor=0.5, goal=0.9)],
    ),
    Row(
        "bytes",
        "Redis's memory for each open reservation, each with the only slot of its key",
        lambda: {TIDEGATE: open_reservations()},
        [Target(TIDEGATE, figure=BYTES, floor=1_000, goal=400, lower_is_better=True)],
        timed=False,
    ),
    Row(
        "streams",
        f"{WORKERS * STREAMS_PER_WORKER} streams at once on {WORKERS} workers, on one token limit",
        lambda: {
            TIDEGATE: admitted(stream_with_tidegate),
            COUNTS_AFTERWARDS: admitted(stream_counting_afterwards),
        },
        [
            Target(TIDEGATE, figure=ADMITTED, floor=1, lower_is_better=True),
            Target(TIDEGATE, figure=ADMITTED, floor=0.95),
            Target(COUNTS_AFTERWARDS, figure=ADMITTED),
        ],
        timed=False,
    ),
]

if __name__ == "__main__":
    versions = package_versions("tidegate", "limits", "redis", "hiredis", "uvloop")
    run(__doc__, ROWS, versions + program_versions("redis-server", "wrk"), fractional_seconds=True)

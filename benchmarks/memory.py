"""What a counter takes, and what ten times the keys do to memory and speed."""

import asyncio
import tracemalloc
import uuid
from contextlib import closing, contextmanager
from functools import partial
from itertools import product

from benchmarks.callers import many_tasks
from benchmarks.check_route import under_load
from benchmarks.gate_checks import async_gate_check, gate_check
from benchmarks.harness.calls import await_each, call_each
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions, resident_bytes
from benchmarks.harness.rounds import InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_redis, scratch_tidegate
from benchmarks.library import in_memory, on_redis
from benchmarks.workload import KEYS, TOKENS_SIZE, check_requests, subjects
from tests.support.checks import check
from tests.support.clock import Clock
from tidegate import Limit
from tidegate._core.bounds import CHECK_COST, LIMIT_SIZE, MB, WINDOW_MS
from tidegate._core.subjects import project_namespace
from tidegate._counters.opening import open_store

BYTES, BYTES_PER_KEY = "bytes", "bytes a key"
FEW, MANY = f"{KEYS:,} keys", f"{10 * KEYS:,} keys"
SLOTS = 60
LONGEST_UNIT = "u" * 24
MOST_BYTES = {"sliding": 1_250, "fixed": 1_250, "bucket": 300}


@contextmanager
def fullest_counter(algorithm, size, **fields):
    """Measure the largest counter that such a limit can have, under the server's longest name."""
    window, clock = WINDOW_MS.most, Clock()
    limit = Limit(id="x" * 64, limit=size, window_ms=window, algorithm=algorithm, **fields)
    workspace, project, tenant, key = (str(uuid.uuid4()) for _ in range(4))
    subject = {
        "namespace": project_namespace(workspace, project, "live"),
        "tenant": tenant,
        "key": key,
    }
    if algorithm == "sliding":
        # The end of one slot, then the start of each of the next sixty: all within one window.
        steps = [window - clock.ms % window - 1, 1, *[window // SLOTS] * (SLOTS - 1)][:size]
    else:
        steps = [0, 1]  # In a bucket, the second charge leaves a fraction of a unit.
    # Each charge is as large as it can be, in case larger numbers take more bytes.
    unit, share = fields.get("unit"), size // len(steps)
    amount = share if unit else min(share, CHECK_COST.most)
    charge = {"amounts": {unit: amount}} if unit else {"cost": amount}
    with (
        scratch_redis() as redis,
        closing(open_store(redis.url, "closed", 10, clock.time)) as store,
    ):
        for step in steps:
            clock.advance(step)
            verdict = check(store, limit, **charge, **subject)
        refilled = size // window if algorithm == "bucket" else 0
        expected = [(True, size - amount * len(steps) + refilled)]
        if [(state.allowed, state.remaining) for state in verdict.limits] != expected:
            raise InvalidRun(f"the counter did not fill: {verdict}")
        (name,) = redis.call("KEYS", "*")
        figures = {
            BYTES: redis.call("MEMORY USAGE", name),
            "of which name": len(name),
            "of which value": redis.call("STRLEN", name),
        }
    yield lambda _seconds: figures


def counter_kinds():
    """Yield a name and the arguments of `fullest_counter` for each kind of counter."""
    for size in (10, SLOTS, SLOTS + 1, 10_000):
        yield f"sliding, limit {size:,}", {"algorithm": "sliding", "size": size}
    sizes = {
        f"limit {LIMIT_SIZE.most:,}": {"size": LIMIT_SIZE.most},
        "the largest with a unit": {"size": TOKENS_SIZE, "unit": LONGEST_UNIT},
    }
    for algorithm, size in product(MOST_BYTES, sizes):
        kind = {"algorithm": algorithm, **sizes[size]}
        yield f"{algorithm}, {size}", kind
        yield f"{algorithm}, {size}, shadow", kind | {"shadow": True}


@contextmanager
def held_in_redis(keys):
    with (
        scratch_redis() as redis,
        asyncio.Runner() as runner,
        async_gate_check(redis.url, runner) as check,
    ):
        # The script and the connection are there at any number of keys.
        runner.run(await_each(check, [("first", "first")]))
        before = used_memory(redis)
        runner.run(await_each(check, subjects(keys)))
        figures = footprint(used_memory(redis) - before, keys)
    yield lambda _seconds: figures


@contextmanager
def held_in_process(keys):
    with gate_check("memory://") as check:
        tracemalloc.start()
        call_each(check, subjects(keys))
        held, _peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    yield lambda _seconds: footprint(held, keys)


@contextmanager
def served(keys):
    with scratch_redis() as redis, scratch_tidegate(redis_url=redis.url) as (server, workspace):
        requests = check_requests(keys, workspace)
        with under_load(server.port, requests, warm_requests=keys) as measure:
            yield lambda seconds: {
                **measure(seconds),
                "server MB": resident_bytes(server.process.pid) / MB,
                "Redis MB": used_memory(redis) / MB,
            }


def used_memory(redis):
    return redis.call("INFO", "memory")["used_memory"]


def footprint(size, keys):
    return {"MB": size / MB, BYTES_PER_KEY: size / keys}


def few_and_many(contender):
    return lambda: {FEW: contender(KEYS), MANY: contender(10 * KEYS)}


# Hash tables grow by doubling, so linear growth still moves the bytes a key a little.
_LINEAR = [Target(MANY, FEW, BYTES_PER_KEY, floor=1.25, lower_is_better=True)]
_KEEPS_ITS_RATE = [Target(MANY, FEW, floor=0.8)]

ROWS = [
    Row(
        "counter",
        "MEMORY USAGE of the fullest counter of each kind, under the longest name",
        lambda: {name: fullest_counter(**kind) for name, kind in counter_kinds()},
        [
            Target(name, figure=BYTES, floor=MOST_BYTES[kind["algorithm"]], lower_is_better=True)
            for name, kind in counter_kinds()
        ],
        timed=False,
    ),
    Row(
        "redis-bytes",
        "Redis's memory after one check of each key",
        few_and_many(held_in_redis),
        _LINEAR,
        timed=False,
    ),
    Row(
        "process-bytes",
        "a memory gate's heap after one check of each key",
        few_and_many(held_in_process),
        _LINEAR,
        timed=False,
    ),
    Row("http-rate", "the check route on Redis", few_and_many(served), _KEEPS_ITS_RATE),
    Row(
        "async-rate",
        "AsyncGate on Redis",
        few_and_many(partial(on_redis, many_tasks, async_gate_check)),
        _KEEPS_ITS_RATE,
    ),
    Row(
        "in-memory-rate",
        "Gate in memory",
        few_and_many(partial(in_memory, gate_check)),
        _KEEPS_ITS_RATE,
    ),
]

if __name__ == "__main__":
    versions = package_versions("tidegate", "uvicorn", "uvloop", "redis", "hiredis")
    run(__doc__, ROWS, versions + program_versions("redis-server", "wrk"), fractional_seconds=True)

"""What a counter takes, and what ten times the keys do to memory and speed."""

import asyncio
import tracemalloc
import uuid
from contextlib import closing, contextmanager
from functools import partial

from benchmarks.check_route import under_load
from benchmarks.harness.calls import await_each, call_each
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions, resident_bytes
from benchmarks.harness.rounds import InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_redis, scratch_tidegate
from benchmarks.library import async_gate_check, gate_check, in_memory, in_tasks
from benchmarks.workload import KEYS, check_requests, subjects
from tests.support.clock import Clock
from tidegate import Limit
from tidegate._core.bounds import LIMIT_SIZE, MB, WINDOW_MS
from tidegate._core.subjects import project_space
from tidegate._core.terms import Terms
from tidegate._core.windows import SLOTS
from tidegate._counters.opening import open_store

BYTES, BYTES_PER_KEY = "bytes", "bytes a key"
FEW, MANY = f"{KEYS:,} keys", f"{10 * KEYS:,} keys"
COUNTERS = {f"limit {size:,}": size for size in (10, SLOTS, SLOTS + 1, 10_000, LIMIT_SIZE.most)}


@contextmanager
def fullest_counter(size):
    """The longest log that a limit of this size can have, under the server's longest name."""
    window = WINDOW_MS.most
    limit = Limit(id="x" * 64, limit=size, window_ms=window)
    terms = Terms([limit], 1, has_key=True, has_tenant=True)
    workspace, project, tenant, key = (str(uuid.uuid4()) for _ in range(4))
    space, clock = project_space(workspace, project, "live"), Clock()
    # The end of one slot, then the start of each of the next sixty: all within one window.
    steps = [window - clock.ms % window - 1, 1, *[window // SLOTS] * (SLOTS - 1)]
    with (
        scratch_redis() as redis,
        closing(open_store(redis.url, "closed", 10, clock.time)) as store,
    ):
        for step in steps[:size]:
            clock.advance(step)
            verdict = store.check(terms, space, tenant, key)
        if not verdict or verdict.limits[0].remaining != max(0, size - len(steps)):
            raise InvalidRun(f"the log did not fill: {verdict}")
        (name,) = redis.call("KEYS", "*")
        yield lambda _seconds: {
            BYTES: redis.call("MEMORY USAGE", name),
            "of which name": len(name),
            "of which value": redis.call("STRLEN", name),
        }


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
        "MEMORY USAGE of the fullest counter, under the longest name",
        lambda: {name: fullest_counter(size) for name, size in COUNTERS.items()},
        [Target(name, figure=BYTES, floor=1023, lower_is_better=True) for name in COUNTERS],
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
        few_and_many(partial(in_tasks, async_gate_check)),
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
    run(__doc__, ROWS, versions + program_versions("redis-server", "wrk"))

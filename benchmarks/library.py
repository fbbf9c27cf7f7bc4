"""The gates beside release 0.1, `limits` and throttled-py, each in a process of its own.

A check has two sliding limits, unless its row says otherwise.
"""

from contextlib import contextmanager
from functools import partial

from benchmarks.callers import many_tasks, one_thread
from benchmarks.gate_checks import (
    LIMIT_SETS,
    amount_check,
    async_gate_check,
    bucket_check,
    cost_check,
    gate_check,
)
from benchmarks.harness.baseline import RELEASED, RELEASED_VERSION, keeps_its_speed
from benchmarks.harness.calls import EACH, TASKS
from benchmarks.harness.children import in_child
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_redis
from benchmarks.peers import libraries
from benchmarks.workload import KEYS
from tests.support import released

GATE, ASYNC_GATE = "Gate", "AsyncGate"
LIMITS, LIMITS_AIO, THROTTLED = "limits", "limits.aio", "throttled-py"
VARYING, CONSTANT = "varying", "constant"
RELEASED_VARYING, RELEASED_CONSTANT = f"{RELEASED}, varying", f"{RELEASED}, constant"


def in_memory(open_check, keys=KEYS, env=None):
    return in_child(one_thread, open_check, keys, "memory://", env=env)


@contextmanager
def on_redis(caller, open_check, keys=KEYS, env=None):
    with (
        scratch_redis() as redis,
        in_child(caller, open_check, keys, redis.url, env=env) as measure,
    ):
        yield measure


def async_contenders(keys):
    return {
        ASYNC_GATE: on_redis(many_tasks, async_gate_check, keys),
        RELEASED: on_redis(many_tasks, async_gate_check, keys, released.environment()),
        LIMITS_AIO: on_redis(many_tasks, libraries.limits_aio_check, keys),
    }


def sync_contenders():
    return {
        GATE: on_redis(one_thread, gate_check),
        RELEASED: on_redis(one_thread, gate_check, env=released.environment()),
        LIMITS: on_redis(one_thread, libraries.limits_check),
    }


def memory_contenders(keys):
    return {
        GATE: in_memory(gate_check, keys),
        RELEASED: in_memory(gate_check, keys, released.environment()),
        LIMITS: in_memory(libraries.limits_check, keys),
        THROTTLED: in_memory(libraries.throttled_check, keys),
    }


def varying_and_constant(open_check, names=(VARYING, CONSTANT), env=None):
    return {
        name: in_memory(partial(open_check, varying=varying), env=env)
        for name, varying in zip(names, (True, False), strict=True)
    }


def cost_contenders():
    names, env = (RELEASED_VARYING, RELEASED_CONSTANT), released.environment()
    return varying_and_constant(cost_check) | varying_and_constant(cost_check, names, env)


_VARYING_IS_FREE = Target(VARYING, CONSTANT, EACH, floor=1.2, goal=1, lower_is_better=True)

ROWS = [
    Row(
        "async",
        f"AsyncGate on Redis, {TASKS} tasks on uvloop, {KEYS:,} keys",
        lambda: async_contenders(KEYS),
        [
            keeps_its_speed(ASYNC_GATE),
            Target(ASYNC_GATE, LIMITS_AIO, floor=5, goal=15),
            Target(RELEASED, LIMITS_AIO),
        ],
    ),
    Row(
        "sync",
        f"Gate on Redis, one thread, {KEYS:,} keys",
        sync_contenders,
        [keeps_its_speed(GATE), Target(GATE, LIMITS, floor=1.5, goal=3), Target(RELEASED, LIMITS)],
    ),
    Row(
        "in-memory",
        f"Gate in memory, one thread, {KEYS:,} keys",
        lambda: memory_contenders(KEYS),
        [
            keeps_its_speed(GATE),
            Target(GATE, LIMITS, floor=2),
            Target(GATE, THROTTLED, floor=1.5, goal=5),
            Target(RELEASED, THROTTLED),
        ],
    ),
    Row(
        "async-hot",
        f"AsyncGate on Redis, {TASKS} tasks on uvloop, one key",
        lambda: async_contenders(1),
        [Target(ASYNC_GATE, RELEASED), Target(ASYNC_GATE, LIMITS_AIO)],
    ),
    Row(
        "in-memory-hot",
        "Gate in memory, one thread, one key",
        lambda: memory_contenders(1),
        [Target(GATE, RELEASED), Target(GATE, LIMITS), Target(GATE, THROTTLED)],
    ),
    Row(
        "bucket",
        f"one token bucket in memory, one thread, {KEYS:,} keys",
        lambda: {
            GATE: in_memory(bucket_check),
            THROTTLED: in_memory(libraries.throttled_bucket_check),
        },
        [Target(GATE, THROTTLED, floor=1.5, goal=3)],
    ),
    Row(
        "amounts",
        "a different amount in each check, and always the same: one token limit in memory",
        lambda: varying_and_constant(amount_check),
        [_VARYING_IS_FREE],
    ),
    Row(
        "costs",
        f"a different cost in each check, and always the same: {LIMIT_SETS} limit sets in memory",
        cost_contenders,
        [_VARYING_IS_FREE, Target(RELEASED_VARYING, RELEASED_CONSTANT, EACH)],
    ),
]

if __name__ == "__main__":
    packages = ("tidegate", "limits", "throttled-py", "redis", "hiredis", "uvloop")
    versions = [*package_versions(*packages), RELEASED_VERSION]
    run(__doc__, ROWS, versions + program_versions("redis-server"), fractional_seconds=True)

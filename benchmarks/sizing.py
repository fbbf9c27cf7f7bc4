"""The CPU time that a check costs a node and Redis, for sizing a deployment."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_tidegate
from benchmarks.harness.wrk import CONNECTIONS, Load
from benchmarks.workload import KEYS, METERED_AND_ALLOWED, check_requests
from tests.support.redis_groups import cluster
from tests.support.redis_server import Redis

NODE, REDIS = "node µs", "Redis µs"


def cpu_seconds(services):
    """User and system time, which includes the kernel's work for loopback."""
    stats = (Path(f"/proc/{each.process.pid}/stat").read_text().split() for each in services)
    return sum(int(fields[13]) + int(fields[14]) for fields in stats) / os.sysconf("SC_CLK_TCK")


@contextmanager
def cost_per_check(in_cluster):
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        store = stack.enter_context(cluster(folder) if in_cluster else Redis(folder))
        server, workspace = stack.enter_context(scratch_tidegate(redis_url=store.url))
        load = Load(server.port, check_requests(KEYS, workspace), folder, text=METERED_AND_ALLOWED)
        load.warm()
        parts = {NODE: [server], REDIS: store.nodes if in_cluster else [store]}

        def measure(seconds):
            before, answered = {name: cpu_seconds(parts[name]) for name in parts}, load.answered
            figures = load.measure(seconds)
            checks = load.answered - answered
            return figures | {n: (cpu_seconds(parts[n]) - before[n]) / checks * 1e6 for n in parts}

        yield measure


ROWS = [
    Row(
        "cpu",
        f"CPU time for each check, one worker, {CONNECTIONS} connections, {KEYS:,} keys",
        lambda: {"one Redis": cost_per_check(False), "three shards": cost_per_check(True)},
        [
            Target(name, figure=part)
            for name in ("one Redis", "three shards")
            for part in (NODE, REDIS)
        ],
    )
]

if __name__ == "__main__":
    run(__doc__, ROWS, package_versions("tidegate") + program_versions("redis-server", "wrk"))

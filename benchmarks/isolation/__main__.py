"""Disturbs a node in each known way, while a bystander in another workspace checks a spent limit.

The exit status is 1 if a floor is missed.
"""

import argparse
import asyncio
import signal
import sys
from contextlib import nullcontext
from itertools import pairwise

import uvloop

from benchmarks.harness.machine import describe_machine, program_versions
from benchmarks.harness.tables import print_table
from benchmarks.harness.wrk import Load
from benchmarks.isolation.cases import CASES, POSTGRES, SQLITE
from benchmarks.isolation.stage import Stage
from benchmarks.workload import KEYS, METERED_AND_ALLOWED, check_requests
from tests.support import released, tidegate_server
from tests.support.postgres_server import Postgres
from tidegate._counters.opening import DEFAULT_TIMEOUT_SECONDS
from tidegate._server.open_files import raise_file_limit

TIMEOUT_MS = DEFAULT_TIMEOUT_SECONDS * 1000
# The floor and the goal of: checks that passed, the slowest, the ratio of p99s, and that of memory.
TARGETS = ((0, 0), (TIMEOUT_MS / 2, TIMEOUT_MS / 10), (3, 1.5), (3, 2))
OWN_TARGETS = {
    # The excess may pass, and every check waits for Redis. Each must still be in time.
    "slow-redis": (None, (TIMEOUT_MS, TIMEOUT_MS), None, TARGETS[3]),
    # Decoding 5 MB of JSON is one call, which holds the interpreter even from a thread.
    "large-bodies": (*TARGETS[:2], None, TARGETS[3]),
}
PAUSES_MS = (1_000, 40, 12, 4, 0)
PLAIN_SECONDS = 3


async def plain_checks(version, postgres):
    """Returns the node's CPU and the bystander's p99 under plain checks, from few to the most."""
    points = []
    async with Stage(version, postgres) as stage:
        await stage.start()
        requests = check_requests(KEYS, stage.workspace._asdict())
        load = Load(stage.server.port, requests, stage.folder, text=METERED_AND_ALLOWED)
        for pause_ms in PAUSES_MS:
            async with stage.watched():
                await asyncio.to_thread(load.measure, PLAIN_SECONDS, pause_ms)
            points.append((stage.figures.cpu, stage.figures.p99_ms))
    return sorted(points)


def p99_at(points, cpu):
    """Interpolates between the two nearest points."""
    for (low_cpu, low), (high_cpu, high) in pairwise(points):
        if cpu < high_cpu:
            return low + (high - low) * max(cpu - low_cpu, 0) / (high_cpu - low_cpu)
    return points[-1][1]


async def run_case(case, version, postgres):
    async with Stage(version, postgres) as stage:
        note = await case.run(stage)
    return stage.figures, note


def judged(case, figures, points):
    """Returns a row's cells, and whether it missed a floor."""
    values = (
        figures.passed,
        figures.slowest_ms,
        figures.p99_ms / p99_at(points, figures.cpu),
        figures.peak_bytes / figures.idle_bytes,
    )
    targets = OWN_TARGETS.get(case.name, TARGETS)
    floor, goal = (
        all(value <= bounds[level] for value, bounds in zip(values, targets, strict=True) if bounds)
        for level in (0, 1)
    )
    cells = [f"{figures.passed:,} of {figures.checks:,}", f"{figures.slowest_ms:,.0f}"]
    cells += [f"{figures.p99_ms:,.1f}", f"{figures.cpu:.0%}", *(f"{v:.2f}x" for v in values[2:])]
    return [*cells, "goal met" if goal else "floor met" if floor else "FLOOR MISSED"], not floor


def read_options():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.isolation",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {each.name:18}{each.run.__doc__}" for each in CASES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="rows to run (default: all)")
    parser.add_argument("--stack", choices=(SQLITE, POSTGRES), help="default: both")
    parser.add_argument("--released", action="store_true", help="run release 0.1 instead")
    options = parser.parse_intermixed_args()
    if unknown := set(options.rows) - {each.name for each in CASES}:
        parser.error(f"no row is named {min(unknown)}; see --help")
    return options


def main():
    options, missed = read_options(), False
    version = released if options.released else tidegate_server
    # Servers run in process groups of their own, so only unwinding stops them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raise_file_limit()
    print(f"Machine: {describe_machine()}\nVersions: {', '.join(program_versions('redis-server'))}")
    for stack in [options.stack] if options.stack else [SQLITE, POSTGRES]:
        cases = [each for each in CASES if stack in each.stacks]
        if not (cases := [each for each in cases if each.name in (options.rows or [each.name])]):
            continue
        with Postgres(durable=True) if stack == POSTGRES else nullcontext() as postgres:
            points, lines = uvloop.run(plain_checks(version, postgres)), []
            plain = ", ".join(f"{p99:.1f} ms at {cpu:.0%} of a core" for cpu, p99 in points)
            print(f"\n{stack}. The bystander's p99 under plain checks: {plain}", flush=True)
            for case in cases:
                figures, note = uvloop.run(run_case(case, version, postgres))
                cells, has_missed = judged(case, figures, points)
                missed |= has_missed
                lines.append([case.name, *cells, note])
                print(" ", *lines[-1], file=sys.stderr, flush=True)
        head = ["row", "passed", "slowest ms", "p99 ms", "CPU", "p99 / plain", "peak / idle"]
        print_table([*head, "standing", "seen"], lines)
    sys.exit(missed)


main()

"""`tidegate policy replay` beside the middleware, with address, key and tenant limits."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from itertools import cycle
from time import perf_counter

from benchmarks.asgi_calls import REQUESTS_PER_TURN, scopes, time_turn
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions
from benchmarks.harness.rounds import RATE, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder
from benchmarks.peers import limited_apps
from benchmarks.workload import KEYS, subjects
from tests.support.cli import run as run_in_process

LINES, LINES_PER_SECOND, START = 50_000, 200, 1_790_000_000
MIDDLEWARE, COMBINED, CADDY, MEGABYTES = "middleware", "combined", "Caddy's JSON", "peak MB"
FIELDS = {
    COMBINED: "--key-field extra.1 --tenant-field extra.2",
    CADDY: "--key-field request.headers.X-Key-Id --tenant-field request.headers.X-Tenant-Id",
}
# A child's own figure is needed, since the kernel's account of it starts at its parent's size.
_REPORT_PEAK = """
import atexit, sys, tidegate._cli
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
tidegate._cli.main()
"""


@contextmanager
def middleware():
    """The application inside does no work, so this is the middleware's own rate."""
    app, requests = limited_apps.trivial_with_tidegate(limited_apps.PER_HOUR), scopes()

    async def measure(seconds):
        calls, elapsed = 0, 0.0
        while elapsed < seconds:
            elapsed += await time_turn(app, requests)
            calls += REQUESTS_PER_TURN
        return {RATE: calls / elapsed}

    with asyncio.Runner() as runner:
        for _ in range(KEYS // REQUESTS_PER_TURN):
            runner.run(time_turn(app, requests))
        yield lambda seconds: runner.run(measure(seconds))


@lru_cache(maxsize=1)
def _local_time(second):
    return datetime.fromtimestamp(second, UTC).strftime("%d/%b/%Y:%H:%M:%S %z")


def _line(form, number, key, tenant):
    at, path, agent = START + number / LINES_PER_SECOND, f"/r0/{number}?page=1", "curl/8.5.0"
    if form == COMBINED:
        start = f'127.0.0.1 - - [{_local_time(int(at))}] "GET {path} HTTP/1.1" 200 2'
        return f'{start} "-" "{agent}" "{key}" "{tenant}"\n'
    headers = {"User-Agent": [agent], "X-Key-Id": [key], "X-Tenant-Id": [tenant]}
    request = {"remote_ip": "127.0.0.1", "method": "GET", "uri": path, "headers": headers}
    return (
        json.dumps({"logger": "http.log.access", "ts": at, "request": request, "status": 200})
        + "\n"
    )


@contextmanager
def _command(form, lines, caller_limit):
    with scratch_folder() as folder:
        policy = {"default": {"ip": limited_apps.PER_MINUTE, "limits": caller_limit}}
        (folder / "policy.json").write_text(json.dumps(policy))
        with (folder / "log").open("w") as log:
            numbered = zip(range(lines), cycle(subjects(KEYS)))
            log.writelines(_line(form, number, *caller) for number, caller in numbered)
        yield f"policy replay {folder}/policy.json {folder}/log {FIELDS[form]} --json"


def _check(report, lines):
    if (report["allowed"], report["warnings"]) != (lines, []):
        raise InvalidRun(f"not every line was counted and allowed: {report}")


@contextmanager
def replay_rate(form):
    """A round is one whole run of the command, in this process, however long that takes."""

    def measure(_):
        start = perf_counter()
        _check(run_in_process(command), LINES)
        return {RATE: LINES / (perf_counter() - start)}

    with _command(form, LINES, limited_apps.PER_HOUR) as command:
        yield measure


@contextmanager
def replay_memory(lines):
    """The limit is by the minute, so that both logs are long enough for counters to expire."""

    def measure(_):
        words = [sys.executable, "-c", _REPORT_PEAK, *command.split()]
        done = subprocess.run(words, capture_output=True, text=True, check=True)
        _check(json.loads(done.stdout), lines)
        return {MEGABYTES: int(re.search(r"VmHWM:\s*(\d+)", done.stderr)[1]) / 1024}

    with _command(COMBINED, lines, limited_apps.PER_MINUTE) as command:
        yield measure


SHORT, LONG = f"{LINES:,} lines", f"{LINES * 10:,} lines"
ROWS = [
    Row(
        "rate",
        f"lines a second, and the middleware's requests a second in memory, over {KEYS:,} keys",
        lambda: {MIDDLEWARE: middleware()} | {form: replay_rate(form) for form in FIELDS},
        [Target(form, MIDDLEWARE, floor=0.5) for form in FIELDS],
    ),
    Row(
        "memory",
        "the command's peak memory, for the same live subjects",
        lambda: {SHORT: replay_memory(LINES), LONG: replay_memory(LINES * 10)},
        [Target(LONG, SHORT, MEGABYTES, floor=1.1, goal=1, lower_is_better=True)],
        timed=False,
    ),
]

if __name__ == "__main__":
    run(__doc__, ROWS, package_versions("tidegate", "msgspec"), fractional_seconds=True)

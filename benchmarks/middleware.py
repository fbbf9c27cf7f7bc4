"""The ASGI middleware beside release 0.1's and slowapi's, with address, key and tenant limits."""

import asyncio
import os
import sys
from contextlib import contextmanager
from functools import partial

from benchmarks.asgi_calls import (
    ADDED,
    REFUSAL_CPU,
    REFUSAL_TO_PASS,
    REQUESTS_PER_TURN,
    added_time,
    refusals_and_passes,
    scopes,
    time_turn,
)
from benchmarks.harness.baseline import RELEASED, RELEASED_VERSION, keeps_its_speed
from benchmarks.harness.children import in_child
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_redis
from benchmarks.harness.wrk import CONNECTIONS, Load, http_request
from benchmarks.peers import limited_apps
from benchmarks.peers.servers import PEERS
from benchmarks.workload import KEYS, subjects
from tests.support import released
from tests.support.processes import Service, free_port

TIDEGATE, SLOWAPI, BARE = "Tidegate", "slowapi", "no limiter"
TOKEN_PLAN = "Tidegate, token plan"
TRIPS = "round trips"


@contextmanager
def served(factory, env=os.environ):
    requests = (
        http_request("GET", f"/r0/{number}", {"X-Key-Id": key, "X-Tenant-Id": tenant})
        for number, (key, tenant) in enumerate(subjects(KEYS))
    )
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", f"limited_apps:{factory}", "--factory"]
    command += ["--app-dir", PEERS, "--port", port, "--loop", "uvloop", "--http", "httptools"]
    command += ["--no-access-log", "--no-proxy-headers"]
    with (
        scratch_redis() as redis,
        scratch_folder() as folder,
        Service(command, port, folder / "log", env=env | {"REDIS_URL": redis.url}),
    ):
        load = Load(port, requests, folder, text='"ok":true')
        load.warm()
        yield load.measure


@contextmanager
def round_trips(make_app):
    """One request at a time, so that none shares a call. Redis counts what it reads."""
    with scratch_redis() as redis, asyncio.Runner() as runner:
        app, requests = make_app(redis.url), scopes()
        runner.run(time_turn(app, requests))

        def measure(_):
            before = redis.call("INFO", "stats")["total_reads_processed"]
            runner.run(time_turn(app, requests))
            reads = redis.call("INFO", "stats")["total_reads_processed"] - before
            return {TRIPS: reads // REQUESTS_PER_TURN}  # The remainder is INFO's own.

        yield measure


ROWS = [
    Row(
        "added",
        "the time that the middleware adds to a FastAPI route, in memory, called in process",
        lambda: {
            TIDEGATE: in_child(added_time, limited_apps.with_tidegate),
            RELEASED: in_child(added_time, limited_apps.with_tidegate, env=released.environment()),
            SLOWAPI: in_child(added_time, limited_apps.with_slowapi),
        },
        [
            keeps_its_speed(TIDEGATE, ADDED),
            Target(TIDEGATE, SLOWAPI, ADDED, floor=0.5, goal=0.1, lower_is_better=True),
            Target(RELEASED, SLOWAPI, ADDED),
        ],
    ),
    Row(
        "uncorrected",
        "a request with nothing to correct, on a plan with a token limit and on one without",
        lambda: {
            TOKEN_PLAN: in_child(added_time, partial(limited_apps.with_tidegate, tokens=True)),
            TIDEGATE: in_child(added_time, limited_apps.with_tidegate),
        },
        [Target(TOKEN_PLAN, TIDEGATE, floor=0.95, goal=1), Target(TOKEN_PLAN, TIDEGATE, ADDED)],
    ),
    Row(
        "refusal",
        f"CPU time of a 429 and of a pass, around a trivial application, in memory, {KEYS:,} keys",
        lambda: {
            TIDEGATE: in_child(refusals_and_passes),
            RELEASED: in_child(refusals_and_passes, env=released.environment()),
        },
        [
            Target(TIDEGATE, figure=REFUSAL_TO_PASS, floor=1.3, goal=1, lower_is_better=True),
            Target(RELEASED, figure=REFUSAL_TO_PASS),
            Target(TIDEGATE, RELEASED, REFUSAL_CPU),
        ],
    ),
    Row(
        "redis",
        f"on Redis, one uvicorn worker, {CONNECTIONS} connections",
        lambda: {
            TIDEGATE: served("with_tidegate"),
            RELEASED: served("with_tidegate", released.environment()),
            SLOWAPI: served("with_slowapi"),
            BARE: served("bare"),
        },
        [
            keeps_its_speed(TIDEGATE),
            Target(TIDEGATE, SLOWAPI, floor=3, goal=10),
            Target(RELEASED, SLOWAPI),
            Target(TIDEGATE, BARE),
        ],
    ),
    Row(
        "round-trips",
        "round trips to Redis for one request",
        lambda: {
            TIDEGATE: round_trips(limited_apps.with_tidegate),
            SLOWAPI: round_trips(limited_apps.with_slowapi),
        },
        [Target(TIDEGATE, figure=TRIPS, floor=2, lower_is_better=True)],
        timed=False,
    ),
    Row(
        "routes",
        "requests spread over all of a policy's routes, in memory, called in process",
        lambda: {
            f"{routes} routes": in_child(
                added_time, partial(limited_apps.with_tidegate, routes=routes), routes
            )
            for routes in (500, 50)
        },
        [Target("500 routes", "50 routes", floor=0.8)],
    ),
]

if __name__ == "__main__":
    versions = package_versions("tidegate", "slowapi", "limits", "fastapi", "uvicorn", "redis")
    versions += [RELEASED_VERSION, *program_versions("redis-server", "wrk")]
    run(__doc__, ROWS, versions, fractional_seconds=True)

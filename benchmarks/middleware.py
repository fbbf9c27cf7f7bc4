"""The ASGI middleware beside slowapi's, on one FastAPI route: address, key and tenant limits."""

import asyncio
import os
import sys
from contextlib import contextmanager
from itertools import count, cycle
from time import perf_counter

from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions
from benchmarks.harness.rounds import RATE, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_redis
from benchmarks.harness.wrk import CONNECTIONS, Load, http_request
from benchmarks.peers import limited_apps
from benchmarks.peers.servers import PEERS
from benchmarks.workload import KEYS, subjects
from tests.support.processes import Service, free_port

TIDEGATE, SLOWAPI, BARE = "Tidegate", "slowapi", "no limiter"
ADDED, TRIPS = "µs added", "round trips"
REQUESTS_PER_TURN = 200


def scopes(routes=1):
    """No path repeats, so remembering a path's route is no help."""
    for number, (key, tenant) in zip(count(), cycle(subjects(KEYS))):
        yield {
            "type": "http",
            "method": "GET",
            "path": f"/r{number % routes}/{number}",
            "query_string": b"",
            "client": ("127.0.0.1", 4711),
            "headers": [
                (b"host", b"127.0.0.1"),
                (b"x-key-id", key.encode()),
                (b"x-tenant-id", tenant.encode()),
            ],
        }


async def time_turn(app, requests, *, limited=True):
    """The seconds that one turn of requests takes, called in this process."""
    turn, sent = [next(requests) for _ in range(REQUESTS_PER_TURN)], []

    async def send(message):
        sent.append(message)

    start = perf_counter()
    for scope in turn:
        await app(scope, None, send)
    elapsed = perf_counter() - start
    for head in sent[::2]:
        if head["status"] != 200 or (b"x-ratelimit-limit" in dict(head["headers"])) != limited:
            raise InvalidRun(f"a request was refused or not limited: {head}")
    return elapsed


@contextmanager
def in_process(app, routes=1):
    bare, requests, bare_requests = limited_apps.bare(), scopes(routes), scopes(routes)

    async def measure(seconds):
        calls, limited, unlimited = 0, 0.0, 0.0
        while limited + unlimited < seconds:
            limited += await time_turn(app, requests)
            unlimited += await time_turn(bare, bare_requests, limited=False)
            calls += REQUESTS_PER_TURN
        return {RATE: calls / limited, ADDED: (limited - unlimited) / calls * 1e6}

    with asyncio.Runner() as runner:
        for _ in range(KEYS // REQUESTS_PER_TURN):
            runner.run(time_turn(app, requests))
        yield lambda seconds: runner.run(measure(seconds))


@contextmanager
def served(factory):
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
        Service(command, port, folder / "log", env=os.environ | {"REDIS_URL": redis.url}),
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
        "the time that the middleware adds, in memory, called in process",
        lambda: {
            TIDEGATE: in_process(limited_apps.with_tidegate("memory://")),
            SLOWAPI: in_process(limited_apps.with_slowapi("memory://")),
        },
        [Target(TIDEGATE, SLOWAPI, ADDED, floor=0.5, goal=0.1, lower_is_better=True)],
    ),
    Row(
        "redis",
        f"on Redis, one uvicorn worker, {CONNECTIONS} connections",
        lambda: {
            TIDEGATE: served("with_tidegate"),
            SLOWAPI: served("with_slowapi"),
            BARE: served("bare"),
        },
        [Target(TIDEGATE, SLOWAPI, floor=3, goal=5), Target(TIDEGATE, BARE)],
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
            f"{routes} routes": in_process(limited_apps.with_tidegate("memory://", routes), routes)
            for routes in (500, 50)
        },
        [Target("500 routes", "50 routes", floor=0.8)],
    ),
]

if __name__ == "__main__":
    versions = package_versions("tidegate", "slowapi", "limits", "fastapi", "uvicorn", "redis")
    run(__doc__, ROWS, versions + program_versions("redis-server", "wrk"))

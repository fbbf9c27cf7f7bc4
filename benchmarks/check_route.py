"""The check route beside release 0.1 and other limiters: one worker, two sliding limits."""

import json
import socket
from contextlib import contextmanager
from functools import partial
from http.client import HTTPResponse

from benchmarks.harness.baseline import RELEASED, RELEASED_VERSION, keeps_its_speed
from benchmarks.harness.command import run
from benchmarks.harness.machine import npm_versions, package_versions, program_versions
from benchmarks.harness.rounds import P50, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_redis, scratch_tidegate
from benchmarks.harness.wrk import CONNECTIONS, Load
from benchmarks.peers import servers
from benchmarks.workload import KEYS, METERED_AND_ALLOWED, TOKENS_SIZE, check_requests
from tests.support import released, tidegate_server

TIDEGATE, EMBEDDED, NGINX = "Tidegate", "Tidegate, embedded", "nginx limit_req"
NODE, FASTAPI, FASTAPI_HIT_ONLY = "Fastify + RLF", "FastAPI + limits", "FastAPI + limits, hit only"
WITH_TOKENS, REQUESTS_ONLY = "requests and tokens", "two request limits"


@contextmanager
def under_load(port, requests, connections=CONNECTIONS, warm_requests=0):
    with scratch_folder() as folder:
        load = Load(port, requests, folder, text=METERED_AND_ALLOWED, connections=connections)
        load.warm(warm_requests)
        yield load.measure


@contextmanager
def tidegate(version=tidegate_server, keys=KEYS, connections=CONNECTIONS, tokens=False):
    with (
        scratch_redis() as redis,
        scratch_tidegate(version, redis_url=redis.url) as (server, workspace),
    ):
        requests = list(check_requests(keys, workspace, tokens=tokens))
        if tokens:
            expect_tokens_charged(server.port, requests[0])
        with under_load(server.port, requests, connections) as measure:
            yield measure


def expect_tokens_charged(port, request):
    """A server that skipped the token limit would allow every check too, and with less work."""
    amount = json.loads(request.partition(b"\r\n\r\n")[2])["amounts"]["tokens"]
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(request)
        with HTTPResponse(connection) as response:
            response.begin()
            verdict = json.load(response)
    if TOKENS_SIZE - amount not in [state["remaining"] for state in verdict.get("limits", ())]:
        raise InvalidRun(f"{amount:,} tokens were not charged: {verdict}")


@contextmanager
def embedded():
    with scratch_tidegate() as (server, workspace):
        requests = check_requests(KEYS, workspace)
        with under_load(server.port, requests) as measure:
            yield measure


@contextmanager
def peer(start, keys=KEYS, connections=CONNECTIONS):
    requests = check_requests(keys, servers.WORKSPACE)
    with (
        scratch_redis() as redis,
        scratch_folder() as folder,
        start(folder, redis.url) as server,
        under_load(server.port, requests, connections) as measure,
    ):
        yield measure


@contextmanager
def nginx():
    requests = check_requests(KEYS, servers.WORKSPACE, subjects_in_headers=True)
    with (
        scratch_folder() as folder,
        servers.nginx(folder) as server,
        under_load(server.port, requests) as measure,
    ):
        yield measure


def beside_node(**load):
    return {
        TIDEGATE: tidegate(**load),
        RELEASED: tidegate(released, **load),
        NODE: peer(servers.fastify, **load),
    }


ROWS = [
    Row(
        "node",
        f"beside Fastify + rate-limiter-flexible (RLF) on Redis, {CONNECTIONS} connections",
        beside_node,
        [
            keeps_its_speed(TIDEGATE),
            Target(TIDEGATE, NODE, floor=1.5, goal=3),
            Target(RELEASED, NODE),
        ],
    ),
    Row(
        "fastapi",
        f"beside FastAPI + limits on Redis, {CONNECTIONS} connections",
        lambda: {
            TIDEGATE: tidegate(),
            FASTAPI: peer(servers.fastapi),
            FASTAPI_HIT_ONLY: peer(partial(servers.fastapi, HIT_ONLY="1")),
        },
        [Target(TIDEGATE, FASTAPI, floor=10), Target(TIDEGATE, FASTAPI_HIT_ONLY, floor=10)],
    ),
    Row(
        "latency",
        "one connection, on Redis",
        lambda: beside_node(connections=1),
        [
            keeps_its_speed(TIDEGATE, P50),
            Target(TIDEGATE, NODE, P50, floor=1.2, goal=0.5, lower_is_better=True),
            Target(RELEASED, NODE, P50),
        ],
    ),
    Row(
        "hot-key",
        f"one key instead of {KEYS:,}, on Redis, {CONNECTIONS} connections",
        lambda: beside_node(keys=1),
        [Target(TIDEGATE, RELEASED), Target(TIDEGATE, NODE)],
    ),
    Row(
        "tokens",
        f"a token limit with varying amounts as the second limit, {CONNECTIONS} connections",
        lambda: {WITH_TOKENS: tidegate(tokens=True), REQUESTS_ONLY: tidegate()},
        [Target(WITH_TOKENS, REQUESTS_ONLY, floor=0.85, goal=1)],
    ),
    Row(
        "ceiling",
        f"beside nginx, which counts locally and reads no body, {CONNECTIONS} connections",
        lambda: {TIDEGATE: tidegate(), EMBEDDED: embedded(), NGINX: nginx()},
        [Target(TIDEGATE, NGINX), Target(EMBEDDED, NGINX)],
    ),
]

if __name__ == "__main__":
    versions = package_versions("tidegate", "uvicorn", "uvloop", "httptools", "fastapi", "limits")
    versions += [*package_versions("redis", "hiredis"), RELEASED_VERSION]
    versions += npm_versions(servers.NODE_PEER)
    run(__doc__, ROWS, versions + program_versions("node", "redis-server", "nginx", "wrk"))

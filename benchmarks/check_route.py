"""The check route beside the same route on other limiters: one worker, two sliding limits."""

from contextlib import contextmanager
from functools import partial

from benchmarks.harness.command import run
from benchmarks.harness.machine import npm_versions, package_versions, program_versions
from benchmarks.harness.rounds import P50
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_redis, scratch_tidegate
from benchmarks.harness.wrk import CONNECTIONS, Load
from benchmarks.peers import servers
from benchmarks.workload import KEYS, METERED_AND_ALLOWED, check_requests

TIDEGATE, EMBEDDED, NGINX = "Tidegate", "Tidegate, embedded", "nginx limit_req"
NODE, FASTAPI, FASTAPI_HIT_ONLY = "Fastify + RLF", "FastAPI + limits", "FastAPI + limits, hit only"


@contextmanager
def under_load(port, requests, connections=CONNECTIONS, warm_requests=0):
    with scratch_folder() as folder:
        load = Load(port, requests, folder, text=METERED_AND_ALLOWED, connections=connections)
        load.warm(warm_requests)
        yield load.measure


@contextmanager
def tidegate(keys=KEYS, connections=CONNECTIONS):
    with scratch_redis() as redis, scratch_tidegate(redis_url=redis.url) as (server, workspace):
        requests = check_requests(keys, workspace)
        with under_load(server.port, requests, connections) as measure:
            yield measure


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
    return {TIDEGATE: tidegate(**load), NODE: peer(servers.fastify, **load)}


ROWS = [
    Row(
        "node",
        f"beside Fastify + rate-limiter-flexible (RLF) on Redis, {CONNECTIONS} connections",
        beside_node,
        [Target(TIDEGATE, NODE, floor=1.5, goal=3)],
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
        [Target(TIDEGATE, NODE, P50, floor=1.2, goal=1, lower_is_better=True)],
    ),
    Row(
        "hot-key",
        f"one key instead of {KEYS:,}, on Redis, {CONNECTIONS} connections",
        lambda: beside_node(keys=1),
        [Target(TIDEGATE, NODE)],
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
    versions += package_versions("redis", "hiredis") + npm_versions(servers.NODE_PEER)
    run(__doc__, ROWS, versions + program_versions("node", "redis-server", "nginx", "wrk"))

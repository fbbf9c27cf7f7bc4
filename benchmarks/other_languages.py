"""Authorize and the TypeScript SDK: one Node process and one server worker, on Redis."""

import json
import os
import subprocess
from contextlib import contextmanager
from hashlib import sha256

from benchmarks.harness.command import run
from benchmarks.harness.machine import npm_versions, package_versions, program_versions
from benchmarks.harness.rounds import RATE, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_redis
from benchmarks.harness.wrk import CONNECTIONS, WARM_SECONDS, Load, http_request
from benchmarks.peers.servers import NODE_PEER
from benchmarks.workload import KEYS_PER_TENANT, METERED_AND_ALLOWED, SIZE
from tests.support import typescript
from tests.support.processes import Service, free_port, program
from tests.support.project import Project, Server
from tidegate._core.api_keys import API_KEY_PREFIXES
from tidegate._core.credentials import new_key

KEYS = 1_000
AUTHORIZE, FORWARD_AUTH = "authorize", "forward-auth"
SDK, FETCH = "the SDK", "one fetch for each"
TIDEGATE, FLEXIBLE, BARE = "Tidegate", "rate-limiter-flexible", "no limiter"
POLICY = {
    "default": {
        "ip": f"{SIZE}/minute",
        "limits": [
            {"rate": f"{SIZE}/minute"},
            {"rate": f"{SIZE}/minute", "scope": "tenant"},
        ],
    }
}


@contextmanager
def project_on_redis():
    with (
        scratch_redis() as redis,
        scratch_folder() as folder,
        Server(folder, redis_url=redis.url, trusted_proxies="127.0.0.1") as server,
    ):
        yield Project(server, POLICY)


def callers(project=None):
    """Returns an address, a key and a tenant for each caller. A project gets them as its own."""
    tenants = [f"tenant-{number}" for number in range(KEYS // KEYS_PER_TENANT)]
    keys = [new_key(API_KEY_PREFIXES["live"]) for _ in range(KEYS)]
    if project is not None:  # One import is much quicker than issuing them one by one.
        ids = [project.new_tenant()["id"] for _ in tenants]
        rows = [
            {"hash": sha256(key.encode()).hexdigest(), "tenant_id": ids[number % len(ids)]}
            for number, key in enumerate(keys)
        ]
        project.ok("POST", "/v1/keys/import", {"project_id": project.id, "keys": rows})
    return [
        (f"198.18.{number // 250}.{number % 250}", key, tenants[number % len(tenants)])
        for number, key in enumerate(keys)
    ]


def settings_of(project):
    return {
        "TIDEGATE_URL": project.server.url,
        "TIDEGATE_SECRET_KEY": project.secret_key,
        "TIDEGATE_PROJECT_ID": project.id,
    }


@contextmanager
def under_load(port, requests, text):
    with scratch_folder() as folder:
        load = Load(port, requests, folder, text=text)
        load.warm(KEYS)
        yield load.measure


@contextmanager
def authorize():
    with project_on_redis() as project:
        headers = {"Authorization": f"Bearer {project.secret_key}"}
        asked = {"project_id": project.id, "method": "GET", "path": "/items"}
        bodies = [
            json.dumps(asked | {"client_ip": ip, "key": key}) for ip, key, _ in callers(project)
        ]
        requests = [http_request("POST", "/v1/authorize", headers, body) for body in bodies]
        with under_load(project.server.port, requests, METERED_AND_ALLOWED) as measure:
            yield measure


@contextmanager
def forward_auth():
    with project_on_redis() as project:
        path = f"/v1/forward-auth/{project.id}"
        asked = {"X-Tidegate-Secret": project.secret_key, "X-Forwarded-Uri": "/items"}
        requests = [
            http_request("GET", path, asked | {"X-Forwarded-For": ip, "X-API-Key": key})
            for ip, key, _ in callers(project)
        ]
        with under_load(project.server.port, requests, "") as measure:
            yield measure


@contextmanager
def checks_from_node(way):
    command = [program("node"), NODE_PEER / "checks.js", way, str(CONNECTIONS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        project_on_redis() as project,
        subprocess.Popen(command, env=os.environ | settings_of(project), **pipes) as child,
    ):

        def measure(seconds):
            print(seconds, file=child.stdin, flush=True)
            if not (rate := child.stdout.readline()):
                raise InvalidRun("a check was refused or unmetered, or the Node process failed")
            return {RATE: float(rate)}

        measure(WARM_SECONDS)
        yield measure


@contextmanager
def express(limiter, people, **settings):
    port = free_port()
    env = os.environ | settings | {"PORT": str(port), "NODE_ENV": "production"}
    requests = [
        http_request("GET", "/items", {"X-Forwarded-For": ip, "X-API-Key": key, "X-Tenant": tenant})
        for ip, key, tenant in people
    ]
    command = [program("node"), NODE_PEER / "express.js", limiter]
    with (
        scratch_folder() as folder,
        Service(command, port, folder / "log", env=env),
        under_load(port, requests, '"metered":true') as measure,
    ):
        yield measure


@contextmanager
def express_with_tidegate():
    with (
        project_on_redis() as project,
        express("tidegate", callers(project), **settings_of(project)) as measure,
    ):
        yield measure


@contextmanager
def express_with_flexible():
    with scratch_redis() as redis, express("flexible", callers(), REDIS_URL=redis.url) as measure:
        yield measure


ROWS = [
    Row(
        "authorize",
        f"address, key and tenant limits, {KEYS:,} keys, {CONNECTIONS} connections",
        lambda: {AUTHORIZE: authorize(), FORWARD_AUTH: forward_auth()},
        [Target(AUTHORIZE, FORWARD_AUTH, floor=0.9, goal=1.2)],
    ),
    Row(
        "checks",
        f"{CONNECTIONS} callers, each check with two key limits and a tenant limit",
        lambda: {SDK: checks_from_node("sdk"), FETCH: checks_from_node("fetch")},
        [Target(SDK, FETCH, floor=3, goal=6)],
    ),
    Row(
        "express",
        "an Express route with three limits. The peer verifies no key, and has one hop fewer",
        lambda: {
            TIDEGATE: express_with_tidegate(),
            FLEXIBLE: express_with_flexible(),
            BARE: express("none", callers()),
        },
        [Target(TIDEGATE, FLEXIBLE, floor=0.5, goal=1), Target(TIDEGATE, BARE)],
    ),
]

if __name__ == "__main__":
    typescript.build()
    versions = [*package_versions("tidegate"), *npm_versions(NODE_PEER)]
    run(__doc__, ROWS, versions + program_versions("node", "redis-server", "wrk"))

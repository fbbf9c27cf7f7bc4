"""Importing keys, and requests with an imported key, permissions or an external id. One worker."""

import asyncio
import hashlib
import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from itertools import count, cycle
from time import perf_counter

from benchmarks.control_plane import insert, key_rows
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions
from benchmarks.harness.rounds import RATE, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder
from benchmarks.harness.wrk import Load, http_request
from benchmarks.workload import KEYS, METERED_AND_ALLOWED
from tests.support.project import Project, Server
from tests.support.tidegate_server import TIDEGATE, environment
from tidegate import AsyncGate, Caller, asgi
from tidegate._server.features.keys.digests import stored_digest
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.policies.tables import policies
from tidegate._server.features.tenants.tables import tenants

SECONDS = "seconds"
PLAIN, IMPORTED, RESTRICTED, EXTERNAL = "0.1 key", "imported", "permissions", "external id"
CALLERS = 2_000
AT_ONCE = 64


@contextmanager
def importing(keys, tenant_count):
    """Times the whole command, with its dry run, on a new server each time."""
    rows = (f"{secrets.token_urlsafe(30)},cus_{n * tenant_count // keys}\n" for n in range(keys))
    text = "key,external_id\n" + "".join(rows)

    def measure(_):
        with scratch_folder() as folder, Server(folder) as server:
            project = Project(server, {"default": {"caps": {"api_keys": keys}}})
            secret = server.workspace["secret_key"]
            env = environment(folder, url=server.url, secret_key=secret, project_id=project.id)
            command = [TIDEGATE, "key", "import", "-", "--create-tenants", "--json"]
            start = perf_counter()
            done = subprocess.run(command, input=text, env=env, text=True, capture_output=True)
            seconds = perf_counter() - start
        if done.returncode or json.loads(done.stdout)["imported"] != keys:
            raise InvalidRun(done.stdout + done.stderr)
        return {SECONDS: seconds, RATE: keys / seconds}

    yield measure


@contextmanager
def project_with(kind):
    """Yields a project on a server of its own, its folder, and what each of its callers sends."""
    with scratch_folder() as folder:
        url = f"sqlite:///{folder}/tidegate.db"
        with Server(folder, database_url=url) as server:
            project = Project(server)
            keys, rows = key_rows(server.workspace | {"project_id": project.id}, CALLERS)
            policy = json.loads(rows.pop(policies)[0]["document"])
            policy["default"] |= {"ip": "1,000,000,000/hour", "caps": {"api_keys": CALLERS}}
            route = {"requires": ["orders:read"]} if kind == RESTRICTED else {}
            project.set_policy(policy | {"routes": {"GET /orders/{id}": route}})
            owners = [row["tenant_id"] for row in rows[api_keys]]
            if kind == RESTRICTED:
                for row in rows[api_keys]:
                    row["digest"] = stored_digest(row["digest"], project.id, restricted=True)
                    row["permissions"] = ["orders:read", "orders:write"]
            elif kind != PLAIN:
                del rows[api_keys]
            for row in rows[tenants]:
                row["external_id"] = f"cus_{row['id']}"
            asyncio.run(insert(url, rows))
            if kind == IMPORTED:
                keys = import_keys(project, owners)
            elif kind == EXTERNAL:
                keys = [f"cus_{owner} {number}" for number, owner in enumerate(owners)]
            yield project, folder, keys


def import_keys(project, owners):
    keys = [secrets.token_urlsafe(30) for _ in owners]
    hashes = [hashlib.sha512(key.encode()).hexdigest() for key in keys]
    rows = [{"hash": each, "tenant_id": owner} for each, owner in zip(hashes, owners, strict=True)]
    for start in range(0, len(rows), 1_000):
        batch = {"project_id": project.id, "keys": rows[start : start + 1_000]}
        project.ok("POST", "/v1/keys/import", batch)
    return keys


@contextmanager
def verifying(kind):
    with project_with(kind) as (project, folder, keys):
        headers = {"Authorization": f"Bearer {project.secret_key}"}
        bodies = (json.dumps({"project_id": project.id, "key": key}) for key in keys)
        requests = (http_request("POST", "/v1/keys/verify", headers, body) for body in bodies)
        load = Load(project.server.port, requests, folder, text=METERED_AND_ALLOWED)
        load.warm(CALLERS)
        yield load.measure


def by_external_id(request):
    external_id, key = request.headers["x-api-key"].split()
    return Caller(external_id=external_id, key=key)


async def answer(scope, receive, send):
    if scope["state"]["tidegate"].caller.tenant is None:
        raise InvalidRun("a caller was not recognised")
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})


async def require_a_counted_pass(message):
    is_counted = b"x-ratelimit-limit" in dict(message.get("headers", ()))
    if "status" in message and not (message["status"] == 200 and is_counted):
        raise InvalidRun(f"a request was refused or not limited: {message}")


@contextmanager
def through_middleware(kind):
    """Calls a bare ASGI application in this process. No path repeats."""

    async def keep_calling(until):
        calls = 0
        while perf_counter() < until:
            number, key = next(requests)
            scope = {"type": "http", "method": "GET", "path": f"/orders/{number}"}
            scope |= {"client": ("127.0.0.1", 4711), "headers": [(b"x-api-key", key.encode())]}
            await app(scope, None, require_a_counted_pass)
            calls += 1
        return calls

    async def measure(seconds):
        start = perf_counter()
        calls = await asyncio.gather(*(keep_calling(start + seconds) for _ in range(AT_ONCE)))
        return {RATE: sum(calls) / (perf_counter() - start)}

    with ExitStack() as stack:
        project, _, keys = stack.enter_context(project_with(kind))
        runner, requests = stack.enter_context(asyncio.Runner()), zip(count(), cycle(keys))
        gate = AsyncGate(project.server.url, **project.options)
        stack.callback(lambda: runner.run(gate.aclose()))
        options = {"identify": by_external_id} if kind == EXTERNAL else {"api_keys": True}
        app = asgi.RateLimitMiddleware(answer, gate=gate, **options)
        runner.run(measure(1))
        yield lambda seconds: runner.run(measure(seconds))


def import_row(name, title, tenants_of):
    def contenders():
        return {f"{keys:,}": importing(keys, tenants_of(keys)) for keys in (10 * KEYS, KEYS)}

    target = Target("100,000", "10,000", SECONDS, floor=12, lower_is_better=True)
    return Row(name, title, contenders, [target], timed=False)


def request_row(name, title, start, *kinds):
    def contenders():
        return {kind: start(kind) for kind in (*kinds, PLAIN)}

    return Row(name, title, contenders, [Target(kind, PLAIN, floor=0.9) for kind in kinds])


ROWS = [
    import_row("import", "tidegate key import, ten keys to a new tenant", lambda keys: keys // 10),
    import_row("import-one", "tidegate key import, all for one tenant", lambda _: 1),
    request_row("verify", "the verify route", verifying, IMPORTED, RESTRICTED),
    request_row(
        "middleware", "middleware on a server", through_middleware, IMPORTED, RESTRICTED, EXTERNAL
    ),
]

if __name__ == "__main__":
    run(
        __doc__,
        ROWS,
        package_versions("tidegate", "uvicorn", "sqlalchemy") + program_versions("wrk"),
    )

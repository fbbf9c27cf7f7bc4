"""The control plane: verify, lists, a held lock and the audit chain. One worker."""

import asyncio
import json
import tracemalloc
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime
from time import perf_counter

import msgspec
import urllib3

from benchmarks.harness.baseline import RELEASED, RELEASED_VERSION
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions
from benchmarks.harness.rounds import P99, RATE, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_redis, scratch_tidegate
from benchmarks.harness.wrk import Load, http_request
from benchmarks.workload import KEYS, LIMITS, METERED_AND_ALLOWED, check_requests, subjects
from tests.support import released, tidegate_server
from tests.support.postgres_server import Postgres
from tidegate._core.api_keys import api_key_digest
from tidegate._core.audit_chain import AuditEntry, entry_hash
from tidegate._core.credentials import new_key
from tidegate._core.limits import encode_limits
from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_workspace
from tidegate._server.db.migrate import migrate
from tidegate._server.db.pages import write_cursor
from tidegate._server.features.audit.service import Audit
from tidegate._server.features.audit.tables import audit_entries
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.policies.tables import policies
from tidegate._server.features.tenants.tables import tenants

PEAK = "peak KB"


async def insert(url, rows_by_table):
    async with Database(url) as database:
        await migrate(database)
        async with database.write() as connection:
            for table, rows in rows_by_table.items():
                await connection.execute(table.insert(), rows)


def issue_keys(url, workspace, count):
    """Straight into the database, under the check benchmark's two limits. Returns the secrets."""
    secrets, rows = key_rows(workspace, count)
    asyncio.run(insert(url, rows))
    return secrets


def key_rows(workspace, count):
    """Returns the secrets of new keys, and the rows of their policy, tenants and keys by table."""
    pairs, secrets = subjects(count), [new_key("tg_live_") for _ in range(count)]
    own = {name: workspace[name] for name in ("workspace_id", "project_id")}
    own["created_at"] = datetime.now(UTC)
    policy = {"default": {"limits": encode_limits(LIMITS), "tenant_multiplier": 0}}
    rows = {
        policies: [{"project_id": own["project_id"], "document": json.dumps(policy)}],
        tenants: [own | {"id": t, "name": t, "disabled": False} for t in {t for _, t in pairs}],
        api_keys: [
            own
            | {"id": key, "tenant_id": tenant, "position": n, "env": "live", "kind": "standard"}
            | {"digest": api_key_digest(secrets[n], "live"), "hint": ""}
            for n, (key, tenant) in enumerate(pairs)
        ],
    }
    return secrets, rows


@contextmanager
def serving(work, keys=KEYS):
    with scratch_folder() as folder, scratch_redis() as redis:
        url = f"sqlite:///{folder}/tidegate.db"
        with scratch_tidegate(redis_url=redis.url, database_url=url) as (server, workspace):
            headers = {"Authorization": f"Bearer {workspace['secret_key']}"}
            project_id, expected = workspace["project_id"], {"text": METERED_AND_ALLOWED}
            if work == "check":
                requests = check_requests(keys, workspace)
            elif work == "verify":
                secrets = issue_keys(url, workspace, keys)
                bodies = (json.dumps({"project_id": project_id, "key": key}) for key in secrets)
                requests = (http_request("POST", "/v1/keys/verify", headers, b) for b in bodies)
            else:
                issue_keys(url, workspace, keys)
                starts = range(0, keys - 1000, keys // 20)
                cursors = (write_cursor("keys", n, str(uuid.UUID(int=0))) for n in starts)
                path = f"/v1/keys?project_id={project_id}&cursor="
                requests = (http_request("GET", path + cursor, headers) for cursor in cursors)
                expected = {"text": '"hasMore":true', "connections": 2}
            load = Load(server.port, requests, folder, **expected)
            load.warm(keys if work == "verify" else 0)
            yield load.measure


@contextmanager
def checks_on_postgres(locked):
    with Postgres(durable=True) as postgres, scratch_redis() as redis, scratch_folder() as folder:
        url = postgres.new_database()
        with scratch_tidegate(redis_url=redis.url, database_url=url) as (server, workspace):
            requests = check_requests(KEYS, workspace)
            load = Load(server.port, requests, folder, text=METERED_AND_ALLOWED)
            load.warm()

            async def measure():
                async with Database(url) as database, database.write() as connection:
                    if locked:
                        await lock_workspace(connection, workspace["workspace_id"])
                    return load.measure(5)

            yield lambda _: asyncio.run(measure())


@contextmanager
def requests_on_postgres(version, work):
    """Makes its rows through the API, since each release has a schema of its own."""

    def call(method, path, body):
        return urllib3.request(method, server.url + path, json=body, headers=headers).json()

    with Postgres(durable=True) as postgres, scratch_folder() as folder:
        url = postgres.new_database()
        with scratch_tidegate(version, database_url=url) as (server, workspace):
            headers = {"Authorization": f"Bearer {workspace['secret_key']}"}
            new_tenant = {"project_id": workspace["project_id"], "name": "Acme"}
            tenants = [call("POST", "/v1/tenants", new_tenant)["id"] for _ in range(100)]
            event = {"tenant_id": tenants[0], "type": "order.placed", "data": {"number": 1}}
            requests = {
                "read": [("GET", f"/v1/tenants/{each}", None) for each in tenants],
                "page": [("GET", "/v1/tenants?limit=100", None)],
                "change": [
                    ("PATCH", f"/v1/tenants/{each}", {"name": name})
                    for name in ("Acme A", "Acme B")
                    for each in tenants
                ],
                "event": [("POST", "/v1/events", event)],
            }[work]
            as_json = headers | {"Content-Type": "application/json"}
            encoded = [
                http_request(method, path, as_json, json.dumps(body) if body else "")
                for method, path, body in requests
            ]
            status = 202 if work == "event" else 200
            load = Load(server.port, encoded, folder, text='"id"', status=status, connections=8)
            load.measure(1)
            yield load.measure


def beside_the_release(work, title):
    return Row(
        work,
        f"{title}, on PostgreSQL",
        lambda: {
            "Tidegate": requests_on_postgres(tidegate_server, work),
            RELEASED: requests_on_postgres(released, work),
        },
        [Target("Tidegate", RELEASED, floor=0.9)],
    )


@contextmanager
def audit_chain(length):
    workspace_id, head, rows = str(uuid.uuid4()), None, []
    for sequence in range(1, length + 1):
        at, target = "2030-01-01T00:00:00.000Z", str(uuid.uuid4())
        entry = AuditEntry(workspace_id, sequence, at, "cli", "key.revoked", None, target, {})
        entry.hash = head = entry_hash(entry, head)
        rows.append(msgspec.structs.asdict(entry) | {"details": "{}"})

    async def verify():
        async with Database(url) as database:
            start = perf_counter()
            result = await Audit(database).verify(workspace_id)
            if not result["ok"] or result["entries"] != length:
                raise InvalidRun(result)
            return length / (perf_counter() - start)

    with scratch_folder() as folder:
        url = f"sqlite:///{folder}/tidegate.db"
        asyncio.run(insert(url, {audit_entries: rows}))
        tracemalloc.start()
        asyncio.run(verify())
        peak = tracemalloc.get_traced_memory()[1] / 1024
        tracemalloc.stop()
        yield lambda _: {RATE: asyncio.run(verify()), PEAK: peak}


def tenfold(start):
    return lambda: {"100,000": start(10 * KEYS), "10,000": start(KEYS)}


STEADY = Target("100,000", "10,000", floor=0.8)
ROWS = [
    Row(
        "verify",
        "warm verify beside the check route, on Redis",
        lambda: {"verify": serving("verify"), "check": serving("check")},
        [Target("verify", "check", floor=0.5)],
    ),
    Row("keys", "verify, by number of keys", tenfold(lambda n: serving("verify", n)), [STEADY]),
    Row(
        "list", "a page of 500, by number of keys", tenfold(lambda n: serving("list", n)), [STEADY]
    ),
    Row(
        "lock",
        "checks while the workspace's lock is held for 5 s, on PostgreSQL",
        lambda: {"locked": checks_on_postgres(True), "idle": checks_on_postgres(False)},
        [Target("locked", "idle", P99, floor=2, lower_is_better=True)],
    ),
    beside_the_release("read", "reading one tenant"),
    beside_the_release("page", "a page of 100 tenants"),
    beside_the_release("change", "changing a tenant"),
    beside_the_release("event", "publishing an event"),
    Row(
        "audit",
        "entries verified, by the chain's length",
        tenfold(audit_chain),
        [STEADY, Target("100,000", "10,000", PEAK, floor=1.5, lower_is_better=True)],
    ),
]

if __name__ == "__main__":
    versions = package_versions("tidegate", "uvicorn", "sqlalchemy", "psycopg")
    versions.append(RELEASED_VERSION)
    run(__doc__, ROWS, versions + program_versions("redis-server", "wrk"))

"""Quotas and credits beside plain limits. One worker, on PostgreSQL and Redis."""

import asyncio
import json
import os
import struct
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import urllib3

from benchmarks.control_plane import PEAK, insert
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions, program_versions, resident_bytes
from benchmarks.harness.rounds import P99, RATE, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_redis
from benchmarks.harness.wrk import Load, http_request
from benchmarks.peers.servers import PEERS
from benchmarks.quota_tenants import add_tenants, callers, policy, tenant_rows, verify_requests
from benchmarks.workload import KEYS, METERED_AND_ALLOWED
from tests.support.postgres_server import Postgres
from tests.support.processes import Service, free_port, wait_until
from tests.support.shifted_node import ShiftedClock, ShiftedNode
from tests.support.tidegate_server import Tidegate, create_workspace
from tidegate._core.accounts import Account
from tidegate._core.quotas import decode_quota
from tidegate._counters.clock import now_ms
from tidegate._counters.opening import DEFAULT_TIMEOUT_SECONDS, open_store
from tidegate._server.db.database import Database
from tidegate._server.features.changes.service import Changes
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.quotas.books import Payer, PeriodEntry, post_periods
from tidegate._server.features.quotas.components import QuotaComponents
from tidegate._server.features.quotas.statements import StatementQuery
from tidegate._server.features.tenants.tables import tenants

QUOTA, PLAIN = "quota and credits", "one more limit"
CPU, TRIPS, ROWS_WRITTEN, SECONDS = "CPU µs a call", "round trips", "rows a second", "seconds"
PASSED, SLOWEST, GROWTH, BACK = "passed", "slowest ms", "memory / before", "seconds to be back"

FEW, MANY = 1_000, 10_000
WATCHED_SECONDS = 5

_COUNT_WRITES = """
CREATE SEQUENCE writes;
CREATE FUNCTION count_write() RETURNS trigger LANGUAGE plpgsql
AS 'BEGIN PERFORM nextval(''writes''); RETURN NULL; END';
""" + "".join(
    f"CREATE TRIGGER counted AFTER INSERT OR UPDATE ON {table} FOR EACH ROW "
    "EXECUTE FUNCTION count_write();"
    for table in ("quota_periods", "credit_balances", "quota_postings")
)


@contextmanager
def node(document, tenant_count, anchor_ms=None, server=Tidegate):
    with Postgres(durable=True) as postgres, scratch_redis() as redis, scratch_folder() as folder:
        url = postgres.new_database()
        workspace = create_workspace(folder, database_url=url)
        secrets = add_tenants(url, workspace, document, tenant_count, anchor_ms)
        with server(folder, database_url=url, redis_url=redis.url) as started:
            requests = verify_requests(workspace, secrets)
            yield SimpleNamespace(
                load=Load(started.port, requests, folder, text=METERED_AND_ALLOWED),
                sql=lambda statement: postgres.sql(statement, url.rpartition("/")[2]),
                services=(started, redis),
                server=started,
                redis=redis,
                folder=folder,
                url=url,
                workspace=workspace,
                secrets=secrets,
            )


def cpu_seconds(services):
    stats = [Path(f"/proc/{each.process.pid}/stat").read_text() for each in services]
    ticks = sum(int(n) for stat in stats for n in stat.rpartition(")")[2].split()[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def with_cpu(load, services):
    """Also measures the CPU time of these services, which a busy machine disturbs less."""

    def measure(seconds):
        spent, answered = cpu_seconds(services), load.answered
        figures = load.measure(seconds)
        return figures | {CPU: (cpu_seconds(services) - spent) / (load.answered - answered) * 1e6}

    return measure


@contextmanager
def verifying(with_quota, tenant_count):
    with node(policy(with_quota), tenant_count) as it:
        it.load.warm(2 * KEYS)
        yield with_cpu(it.load, it.services)


@contextmanager
def application(factory, request_headers, **env):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", f"quota_apps:{factory}", "--factory"]
    command += ["--app-dir", PEERS, "--port", port, "--loop", "uvloop", "--http", "httptools"]
    command += ["--no-access-log", "--no-proxy-headers"]
    with (
        scratch_folder() as folder,
        Service(command, port, folder / "log", env=os.environ | env) as app,
    ):
        requests = [http_request("GET", "/r0/1", headers) for headers in request_headers]
        yield app, Load(port, requests, folder, text='"ok":true')


@contextmanager
def application_on_redis(with_quota):
    headers = ({"X-Key-Id": key, "X-Tenant-Id": tenant} for key, tenant in callers(FEW))
    with scratch_redis() as redis:
        env = {"GATE_URL": redis.url, "POLICY": json.dumps(policy(with_quota))}
        with application("on_redis", headers, **env) as (app, load):
            yield SimpleNamespace(load=load, redis=redis, services=(app, redis))


@contextmanager
def middleware_on_redis(with_quota):
    with application_on_redis(with_quota) as it:
        it.load.warm(KEYS)
        yield with_cpu(it.load, it.services)


@contextmanager
def middleware_on_server(with_quota):
    with node(policy(with_quota), FEW) as it:
        headers = ({"Authorization": f"Bearer {secret}"} for secret in it.secrets)
        env = {"GATE_URL": it.server.url, "WORKSPACE": json.dumps(it.workspace)}
        with application("on_server", headers, **env) as (app, load):
            urllib3.request(
                "GET", f"http://127.0.0.1:{app.port}/r0/1", timeout=60
            )  # Reads the feed.
            load.warm(KEYS)
            yield with_cpu(load, (app, *it.services))


@contextmanager
def round_trips(opened):
    """One request at a time, so that none shares a call. The books' own reads are included."""
    with opened as it:
        it.load.warm()
        it.load.connections = 1

        def measure(_):
            calls, answered = it.redis.script_calls(), it.load.answered
            it.load.measure(2)
            return {TRIPS: (it.redis.script_calls() - calls) / (it.load.answered - answered)}

        yield measure


@contextmanager
def writes(tenant_count, pause_ms):
    with node(policy(True), tenant_count) as it:
        it.load.warm(KEYS)
        it.sql(_COUNT_WRITES)

        def measure(_):
            before, started = int(it.sql("SELECT nextval('writes')")), time.monotonic()
            rate = it.load.measure(WATCHED_SECONDS, pause_ms)[RATE]
            rows = int(it.sql("SELECT nextval('writes')")) - before
            return {RATE: rate, ROWS_WRITTEN: rows / (time.monotonic() - started)}

        yield measure


def watched(it, meanwhile=dict):
    """Loads the node fully, while a bystander in another workspace checks a spent limit."""
    other = create_workspace(it.folder, database_url=it.url)
    command = [sys.executable, "-m", "benchmarks.isolation.bystander"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as bystander, ThreadPoolExecutor(1) as thread:
        print(json.dumps([it.server.url, other, False]), file=bystander.stdin, flush=True)
        bystander.stdout.readline()
        before, more = resident_bytes(it.server.process.pid), thread.submit(meanwhile)
        it.load.measure(WATCHED_SECONDS)
        growth = resident_bytes(it.server.process.pid) / before
        passed, seconds = json.loads(bystander.communicate()[0])
    slowest, p99 = seconds[-1] * 1000, seconds[len(seconds) * 99 // 100] * 1000
    return {PASSED: passed, SLOWEST: slowest, P99: p99, GROWTH: growth} | more.result()


def until_posted(it, periods):
    wait_until(lambda: it.sql("SELECT count(*) FROM quota_periods") == f"{periods}")


def time_to_be_back(redis, names):
    """Returns the longest time from a call that makes one of these accounts again to its repair."""
    called_at, seconds, deadline = {}, {}, time.monotonic() + 4 * WATCHED_SECONDS
    while time.monotonic() < deadline - 3 * WATCHED_SECONDS or len(seconds) < len(called_at):
        if (now := time.monotonic()) > deadline:
            raise InvalidRun("some accounts were never restored")
        for name, value in zip(names, redis.call("MGET", *names), strict=True):
            if value is not None:
                called_at.setdefault(name, now)
                if Account(*struct.unpack("<x15d", value)).repair_id:
                    seconds.setdefault(name, now - called_at[name])
        time.sleep(0.1)
    return {BACK: max(seconds.values())}


@contextmanager
def undisturbed():
    with node(policy(False), MANY) as it:
        it.load.warm(2 * KEYS)
        figures = watched(it)
    yield lambda _: figures


@contextmanager
def restored():
    with node(policy(True), MANY) as it:
        it.load.warm(2 * KEYS)
        until_posted(it, MANY)
        names = it.redis.call("KEYS", "*:q64")
        time.sleep(WATCHED_SECONDS)  # The last rounds end, so that only new calls start a repair.
        it.redis.call("DEL", *names)
        figures = watched(it, lambda: time_to_be_back(it.redis, names[::100]))
    yield lambda _: figures


@contextmanager
def new_period():
    ends_at = now_ms() + 3_600_000
    with scratch_folder() as folder:
        clock = ShiftedClock(folder / "clock")
        with node(policy(True, "day"), MANY, ends_at, partial(ShiftedNode, clock=clock)) as it:
            it.load.warm(2 * KEYS)
            until_posted(it, MANY)
            figures = watched(it, lambda: clock.jump_to(ends_at) or {})
            it.load.warm(it.load.answered + KEYS)
            until_posted(it, 2 * MANY)
    yield lambda _: figures


@contextmanager
def statements(tenant_count, on_postgres):
    """Streams one month's statements as CSV, in this process."""
    quota = decode_quota({"limit": 100, "period": "month"})

    async def fill():
        ids = [tenant for _, tenant in callers(tenant_count)[:tenant_count]]
        rows = tenant_rows(workspace, ids)
        for start in range(0, len(rows), MANY):  # More at once could pass the database's time-out.
            await insert(url, {tenants: rows[start : start + MANY]})
        entries = [
            PeriodEntry(Payer(*owner, "live", each), quota, n, n + 1, 0, (130, 0, 20, 0, 10, 0))
            for n, each in enumerate(ids)
        ]
        async with Database(url) as database, database.write() as connection:
            await post_periods(connection, entries, now_ms())
            await connection.exec_driver_sql("ANALYZE" if on_postgres else "SELECT 1")

    async def stream():
        async with Database(url) as database:
            store, started = open_store("memory://", "open", 1), time.perf_counter()
            quotas = QuotaComponents(Changes(database, now_ms), Ledger(now_ms), store)
            pieces = await quotas.statements.as_csv(owner[0], StatementQuery(owner[1]))
            lines = 0
            async for piece in pieces:
                lines += piece.count(b"\n")
            if lines != tenant_count + 1:
                raise InvalidRun(f"{lines:,} lines for {tenant_count:,} tenants")
            return time.perf_counter() - started

    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        url = f"sqlite:///{folder}/tidegate.db"
        url = stack.enter_context(Postgres()).new_database() if on_postgres else url
        workspace = create_workspace(folder, database_url=url)
        owner = workspace["workspace_id"], workspace["project_id"]
        asyncio.run(fill())
        tracemalloc.start()
        asyncio.run(stream())
        peak = tracemalloc.get_traced_memory()[1] / 1024
        tracemalloc.stop()
        yield lambda _: {SECONDS: asyncio.run(stream()), PEAK: peak}


def beside_a_limit(name, title, contender, *arguments):
    return Row(
        name,
        title,
        lambda: {QUOTA: contender(True, *arguments), PLAIN: contender(False, *arguments)},
        [Target(QUOTA, PLAIN, floor=0.85, goal=1), Target(QUOTA, PLAIN, CPU)],
    )


def trips_row(name, title, open_with):
    return Row(
        name,
        f"round trips to Redis for {title}",
        lambda: {QUOTA: round_trips(open_with(True)), PLAIN: round_trips(open_with(False))},
        [Target(QUOTA, PLAIN, TRIPS, floor=1.01, lower_is_better=True)],
        timed=False,
    )


def latency_row(name, title, contender, *more_targets):
    """It has the floors of `benchmarks.isolation`."""
    timeout_ms = DEFAULT_TIMEOUT_SECONDS * 1000
    bounds = {PASSED: (0, 0), SLOWEST: (timeout_ms / 2, timeout_ms / 10), GROWTH: (3, 2)}
    targets = [Target(QUOTA, None, figure, *each, True) for figure, each in bounds.items()]
    return Row(
        name,
        f"a bystander's checks under full load, while {MANY:,} tenants {title}",
        lambda: {QUOTA: contender(), PLAIN: undisturbed()},
        [*targets, Target(QUOTA, PLAIN, P99, 3, 1.5, lower_is_better=True), *more_targets],
        timed=False,
    )


def statements_row(name, on_postgres):
    return Row(
        name,
        f"statements as CSV, by number of tenants, on {'PostgreSQL' if on_postgres else 'SQLite'}",
        lambda: {f"{n:,}": statements(n, on_postgres) for n in (10 * MANY, MANY)},
        [
            Target("100,000", "10,000", SECONDS, floor=12, lower_is_better=True),
            Target("100,000", "10,000", PEAK, floor=1.5, lower_is_better=True),
        ],
    )


ROWS = [
    beside_a_limit("verify", f"verify, {KEYS:,} keys of {FEW:,} tenants", verifying, FEW),
    beside_a_limit("verify-many", f"the same with {MANY:,} active tenants", verifying, MANY),
    beside_a_limit("middleware", "the middleware on Redis, with no credits", middleware_on_redis),
    beside_a_limit("hosted", "the middleware on a server", middleware_on_server),
    trips_row("verify-trips", "a verify", lambda quota: node(policy(quota), 10)),
    trips_row("request-trips", "a request through the middleware", application_on_redis),
    Row(
        "writes",
        "rows written to the books, by calls and by active tenants",
        lambda: {
            "few calls": writes(100, 60),
            "many calls": writes(100, 0),
            "many tenants": writes(FEW, 0),
        },
        [
            Target("many calls", "few calls"),
            Target("many calls", "few calls", ROWS_WRITTEN, floor=1.5, lower_is_better=True),
            Target("many tenants", "many calls", ROWS_WRITTEN, floor=12, lower_is_better=True),
        ],
        timed=False,
    ),
    latency_row(
        "restore", "are restored", restored, Target(QUOTA, None, BACK, 5, lower_is_better=True)
    ),
    latency_row("new-period", "start a new period", new_period),
    statements_row("statements", on_postgres=True),
    statements_row("statements-lite", on_postgres=False),
]

if __name__ == "__main__":
    versions = package_versions("tidegate", "uvicorn", "fastapi", "sqlalchemy", "psycopg")
    run(__doc__, ROWS, versions + program_versions("redis-server", "wrk"))

"""Workflows: a minute's budget at once, fairness and the run list. One worker, durable commits."""

import asyncio
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import aiohttp
import uvloop

from benchmarks.control_plane import insert
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions
from benchmarks.harness.rounds import P50, RATE, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_redis, scratch_tidegate
from benchmarks.harness.wrk import CONNECTIONS, Load, http_request
from benchmarks.webhooks import DATA, ENGINES, Vendor, http, sink
from tests.support.postgres_server import Postgres
from tests.support.processes import wait_until
from tidegate._core.policy import BUILT_IN_POLICY
from tidegate._server.features.workflows.queues import first_position_at, queue_id_of
from tidegate._server.features.workflows.tables import runs

ASYNC_BUDGET, SYNC_BUDGET, BACKLOG = 15_000, 1_500, 10_000
ANSWERED, DRAINED = "s to answer", "run a second"
IDLE, HELD, DRAINING = "idle", "slow target", "fast target"


@contextmanager
def vendor_on(engine):
    """SQLite with counters in memory, or PostgreSQL with Redis."""
    with ExitStack() as stack:
        url = f"sqlite:///{stack.enter_context(scratch_folder())}/tidegate.db"
        settings = {"outbound_allow": "127.0.0.1"}
        if engine == "postgres":
            url = stack.enter_context(Postgres(durable=True)).new_database()
            settings["redis_url"] = stack.enter_context(scratch_redis()).url
        receiver = stack.enter_context(sink())
        server, workspace = stack.enter_context(scratch_tidegate(database_url=url, **settings))
        vendor = Vendor(server, workspace, receiver)
        vendor.call("PUT", f"/projects/{vendor.project_id}/policy", BUILT_IN_POLICY.document())
        vendor.database_url, vendor.workspace, vendor.port = url, workspace, server.port
        yield vendor


class PaidTenant:
    def __init__(self, vendor, mode="async", target=None):
        self.vendor = vendor
        tenant = {"project_id": vendor.project_id, "name": "A", "plan": "starter"}
        self.id = vendor.call("POST", "/tenants", tenant)["id"]
        self.headers = {"X-API-Key": vendor.call("POST", "/keys", {"tenant_id": self.id})["key"]}
        workflow = {"tenant_id": self.id, "name": "A", "url": target or vendor.receiver}
        self.workflow = vendor.call("POST", "/workflows", workflow | {"mode": mode})
        self.url = self.workflow["run_url"].partition("?")[0]

    def burst(self, expected):
        """Sends as many requests as `expected` counts, which must get those statuses."""
        left, statuses = iter(range(sum(expected.values()))), Counter()

        async def post_in_turn(session):
            for _ in left:
                async with session.post(self.url, json=DATA) as reply:
                    await reply.read()
                    statuses[reply.status] += 1

        async def post_all():
            async with aiohttp.ClientSession(headers=self.headers) as session:
                await asyncio.gather(*(post_in_turn(session) for _ in range(CONNECTIONS)))

        uvloop.run(post_all())
        require(statuses, expected)

    def count(self, status):
        path = f"/runs?tenant_id={self.id}&status={status}&limit=1&totalCount=true"
        return self.vendor.call("GET", path)["meta"]["totalCount"]

    def drain(self):
        while self.count("queued") or self.count("running"):
            time.sleep(0.2)


def require(found, expected):
    if found != expected:
        raise InvalidRun(f"expected {expected}, and got {found}")


@contextmanager
def async_burst(engine):
    def measure(_):
        tenant, started = PaidTenant(vendor), time.monotonic()
        tenant.burst({202: ASYNC_BUDGET, 429: 100})
        answered = time.monotonic()
        tenant.drain()
        drained = ASYNC_BUDGET / (time.monotonic() - started)
        require((tenant.count("succeeded"), tenant.count("failed")), (ASYNC_BUDGET, 100))
        return {ANSWERED: answered - started, DRAINED: drained}

    with vendor_on(engine) as vendor:
        yield measure


@contextmanager
def sync_burst(engine):
    def measure(_):
        tenant, started = PaidTenant(vendor, "sync"), time.monotonic()
        tenant.burst({204: SYNC_BUDGET, 429: 10})
        seconds = time.monotonic() - started
        require(tenant.count("succeeded"), SYNC_BUDGET)
        return {ANSWERED: seconds}

    with vendor_on(engine) as vendor:
        yield measure


@contextmanager
def time_to_start(engine, case):
    def once():
        time.sleep(0.05)
        started = time.monotonic()
        require(http.request("POST", other.url, json=DATA, headers=other.headers).status, 202)
        wait_until(lambda: float(http.request("GET", f"{own}/last").data) > started)
        return (float(http.request("GET", f"{own}/last").data) - started) * 1000

    def measure(_):
        return {P50: median(once() for _ in range(11))}

    def while_draining(_):
        busy = PaidTenant(vendor)
        vendor.ask_receiver("/close")
        busy.burst({202: BACKLOG})
        with ThreadPoolExecutor(1) as thread:
            thread.submit(vendor.ask_receiver, f"/open/{BACKLOG}")
            figures = measure(_)
            if not busy.count("queued"):
                raise InvalidRun("the backlog ended before the measurement did")
        busy.drain()
        return figures

    with vendor_on(engine) as vendor, sink() as own:
        other = PaidTenant(vendor, target=own)
        if case == HELD:
            PaidTenant(vendor, target=f"{vendor.receiver}/hang").burst({202: BACKLOG})
        once()
        yield while_draining if case == DRAINING else measure


@contextmanager
def listing(engine, count):
    with vendor_on(engine) as vendor, scratch_folder() as folder:
        tenant, now = PaidTenant(vendor), int(time.time() * 1000)
        workflow_id, first = tenant.workflow["id"], first_position_at(now)
        same = {name: vendor.workspace[name] for name in ("workspace_id", "project_id")}
        same |= {"tenant_id": tenant.id, "env": "live", "queue_id": queue_id_of(tenant.id, "live")}
        same |= {"workflow_id": workflow_id, "source": "webhook", "place": 0, "metered": True}
        same |= {"created_ms": now, "finished_ms": now, "input": b"x" * 200}
        # The failures are the oldest, so a list that lacked an index would pass every other run.
        rows = [
            same
            | {"id": str(uuid.uuid4()), "position": first + n}
            | {"status": "failed" if n < 200 else "succeeded"}
            for n in range(count)
        ]
        asyncio.run(insert(vendor.database_url, {runs: rows}))
        owners = (f"project_id={vendor.project_id}", f"tenant_id={tenant.id}")
        requests = [
            http_request("GET", f"/v1/runs?limit=100&{owner}{status}", vendor.headers)
            for owner in ("", *owners, f"workflow_id={workflow_id}")
            for status in ("", "&status=failed", "&status=succeeded")
        ]
        load = Load(vendor.port, requests, folder, text='"hasMore":true', connections=2)
        load.warm()
        yield load.measure


def on_both(start):
    return lambda: {engine: start(engine) for engine in ENGINES}


def fairness(engine):
    return {case: time_to_start(engine, case) for case in (IDLE, HELD, DRAINING)}


def lists(engine):
    return {"150,000": listing(engine, 150_000), "15,000": listing(engine, 15_000)}


_IN_A_MINUTE = [Target(e, figure=ANSWERED, floor=60, lower_is_better=True) for e in ENGINES]
_OUTRUNS_REFILL = [Target(e, figure=DRAINED, floor=ASYNC_BUDGET / 60) for e in ENGINES]
_FAIR = [Target(case, IDLE, P50, floor=3, lower_is_better=True) for case in (HELD, DRAINING)]
_STEADY = [Target("150,000", "15,000", RATE, floor=0.8)]
ROWS = [
    Row("async", "15,100 async requests", on_both(async_burst), _IN_A_MINUTE + _OUTRUNS_REFILL),
    Row("sync", "1,510 sync requests", on_both(sync_burst), _IN_A_MINUTE),
    *(
        Row(f"fair-{e}", "time to start, beside another's 10,000", partial(fairness, e), _FAIR)
        for e in ENGINES
    ),
    *(Row(f"list-{e}", "pages of 100, by runs kept", partial(lists, e), _STEADY) for e in ENGINES),
]

if __name__ == "__main__":
    run(__doc__, ROWS, package_versions("tidegate", "aiohttp", "sqlalchemy", "psycopg"))

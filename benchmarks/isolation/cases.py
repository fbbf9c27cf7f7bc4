"""The rows. Each starts its node, disturbs it while the bystander watches, and says what it saw."""

import asyncio
import io
import json
import random
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import chain, starmap
from typing import NamedTuple

import aiohttp
from sqlalchemy import text

from benchmarks.control_plane import key_rows
from benchmarks.harness.machine import resident_bytes
from benchmarks.isolation.noise import large_reports, spent_tenant
from benchmarks.isolation.stage import MB
from tests.portal.visitors import Visitor
from tests.support.checks import check_body, wire_limit
from tests.workflows.customer import Customer

SQLITE, POSTGRES = "sqlite", "postgres"
BATCH = "/v1/ratelimit/batch"
MONTH_MS = 31 * 86_400_000
# For a row whose disturbance would otherwise be too short to give a p99.
LEAST_SECONDS = 3


class Case(NamedTuple):
    name: str
    run: Callable
    stacks: tuple[str, ...]


CASES = []


def case(*stacks):
    def register(run):
        CASES.append(Case(run.__name__.replace("_", "-"), run, stacks or (SQLITE, POSTGRES)))
        return run

    return register


def tally(outcomes):
    return ", ".join(f"{each}: {count:,}" for each, count in sorted(Counter(outcomes).items()))


async def statuses(call, count, at_once):
    """Makes `count` calls, `at_once` at a time, and returns their statuses."""
    left, seen = iter(range(count)), []

    async def keep_calling():
        for number in left:
            try:
                seen.append(str((await call(number)).status))
            except aiohttp.ClientError:
                seen.append("no answer")

    await asyncio.gather(*(keep_calling() for _ in range(at_once)))
    return seen


async def for_a_while(call):
    """Repeats a call that returns a list, for at least LEAST_SECONDS, and joins the lists."""
    seen, until = [], time.monotonic() + LEAST_SECONDS
    while time.monotonic() < until:
        seen += await call()
    return seen


def new_counters(stage, checks, limits, **fields):
    """Returns a batch whose every check makes `limits` new counters that last a month."""
    monthly = [wire_limit(id=f"m{n}", window_ms=MONTH_MS) for n in range(limits)]
    usual = check_body(project_id=stage.workspace.project_id, limits=monthly, **fields)
    return {"checks": [usual | {"key_id": str(uuid.uuid4())} for _ in range(checks)]}


async def fill_memory(stage):
    """Makes counters in `test` until one is refused room, and returns how many were made."""
    made = 0
    while True:
        batch = new_counters(stage, 1_000, 8, env="test")
        metered = (await stage.call("POST", BATCH, batch)).body.count(b'"metered":true')
        made += 8 * metered
        if metered < 1_000:
            return made


@case(POSTGRES)
async def frozen_database(stage):
    """PostgreSQL is frozen for 25 s."""
    await stage.start()
    async with stage.watched():
        stage.postgres.freeze()
        try:
            await asyncio.sleep(25)
        finally:
            stage.postgres.thaw()
    return ""


@case()
async def fan_out(stage):
    """A tenant with 500 workflows on `run.failed` spends its budget, and sends 256 more runs."""
    await stage.start()
    customer, workflow = await spent_tenant(stage, "run.failed")
    async with stage.watched():
        seen = await for_a_while(lambda: statuses(lambda _: customer.send(workflow), 256, 256))
    return tally(seen)


@case()
async def ingest(stage):
    """Batches of 10,000 usage events, a tenth of them denials, are sent two at a time."""
    await stage.start()
    send = large_reports(stage)
    async with stage.watched():
        return tally(await for_a_while(lambda: statuses(lambda _: send(), 2, 2)))


@case()
async def key_import(stage):
    """100,000 keys and their 10,000 tenants are imported, into a project whose keys are in use."""
    await stage.start()
    await stage.verify(await stage.new_key())
    batch = {"project_id": stage.workspace.project_id, "create_tenants": True}
    keys = [
        {"hash": f"{random.getrandbits(512):0128x}", "external_id": f"cus_{n // 10}"}
        for n in range(100_000)
    ]
    bodies = [
        json.dumps(batch | {"keys": keys[n : n + 1_000]}).encode()
        for n in range(0, len(keys), 1_000)
    ]

    def send(number):
        return stage.call("POST", "/v1/keys/import", data=io.BytesIO(bodies[number]))

    async with stage.watched():
        return tally(await statuses(send, len(bodies), 1))


@case(SQLITE)
async def full_memory(stage):
    """One project's `test` fills the memory store, and is deleted. The bystander uses new keys."""
    await stage.start()
    async with stage.watched(new_keys=True):
        made = await fill_memory(stage)
        await asyncio.sleep(LEAST_SECONDS)
        # The counters are left out of the ratio of memory.
        stage.idle_bytes = resident_bytes(stage.server.process.pid)
        await stage.ok("DELETE", f"/v1/projects/{stage.workspace.project_id}")
        await asyncio.sleep(LEAST_SECONDS)
    again = await stage.ok("POST", BATCH, new_counters(stage, 1, 8, env="test"))
    return f"{made:,} counters; room after the deletion: {again['verdicts'][0]['metered']}"


@case(SQLITE)
async def restart(stage):
    """The node restarts with a million saved counters. Its idle memory is that from before."""
    await stage.start()
    await fill_memory(stage)
    before = resident_bytes(stage.server.process.pid)
    await asyncio.to_thread(stage.server.stop)
    await stage.start()
    after, stage.idle_bytes = stage.idle_bytes, before
    async with stage.watched():
        await asyncio.sleep(2 * LEAST_SECONDS)
    return f"{before / MB:.0f} MB before, {after / MB:.0f} MB after"


@case(POSTGRES)
async def full_redis(stage):
    """New subjects, 20,000 of them, fill a Redis of 4 MB."""
    stage.redis.call("CONFIG", "SET", "maxmemory", "4mb")
    await stage.start()
    seen = []
    async with stage.watched():
        for _ in range(200):
            reply = await stage.ok("POST", BATCH, new_counters(stage, 100, 1))
            seen += ["metered" if each["metered"] else "unmetered" for each in reply["verdicts"]]
        await asyncio.sleep(1)
    return tally(seen)


@case()
async def stored_bytes(stage):
    """1,000 runs of 1 MB are refused, and then an event of 250 KB has 500 listeners."""
    await stage.start()
    customer, workflow = await spent_tenant(stage, "order.paid")
    # PostgreSQL would compress anything less random.
    body, sizes = random.Random(0).randbytes(MB), [await stage.database_mb()]
    async with stage.watched():
        seen = await statuses(lambda _: customer.send(workflow, data=body), 1_000, 16)
        sizes.append(await stage.database_mb())
        await customer.budget("501/hour")
        await customer.publish(data=body[:125_000].hex())
        await stage.target.got(501)
    runs, event = sizes[1] - sizes[0], await stage.database_mb() - sizes[1]
    return f"{tally(seen)} stored {runs:,.0f} MB; the event stored {event:,.1f} MB"


@case()
async def sync_runs(stage):
    """600 sync runs of 1 MB wait for a slow target."""
    await stage.start()
    customer = await Customer.of(stage, stage.target, plan="enterprise")
    workflow, body = await customer.workflow(mode="sync"), b"x" * MB
    async with stage.watched():
        asyncio.get_running_loop().call_later(2 * LEAST_SECONDS, stage.target.hold().set)
        return tally(await statuses(lambda _: customer.send(workflow, data=body), 600, 600))


@asynccontextmanager
async def delayed(port, seconds):
    """Yields the port of a proxy that holds back each piece of a reply."""

    async def copy(reader, writer, pause):
        with suppress(ConnectionError):
            while data := await reader.read(MB):
                asyncio.get_running_loop().call_later(pause, send, writer, data)
        writer.close()

    def send(writer, data):
        if not writer.is_closing():
            writer.write(data)

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(copy(reader, far_writer, 0), copy(far_reader, writer, seconds))

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


@case(POSTGRES)
async def slow_redis(stage):
    """Redis answers in 50 ms. For 10 s, 100 batches of 100 come each second, and wait 0.5 s."""
    limits = [wire_limit(id=name, limit=10**9, window_ms=MONTH_MS) for name in "ab"]
    body, seen = json.dumps({"checks": [check_body(limits=limits)] * 100}).encode(), Counter()

    async def send(delay):
        await asyncio.sleep(delay)
        try:
            async with asyncio.timeout(0.5):
                metered = (await stage.call("POST", BATCH, data=body)).body.count(b'"metered":true')
            seen.update(metered=metered, unmetered=100 - metered)
        except TimeoutError:
            seen["no answer"] += 100

    async with delayed(stage.redis.port, 0.05) as port:
        await stage.start(redis_url=f"redis://127.0.0.1:{port}")
        async with stage.watched():
            await asyncio.gather(*(send(number / 100) for number in range(1_000)))
        shown = "overload" in (await stage.ok("GET", "/health/ready"))["signals"]
        peek = await stage.ok("POST", "/v1/ratelimit/check", check_body(limits=limits, cost=0))
    charged = 10**9 - peek["limits"][0]["remaining"]
    return f"{tally(seen)}; {charged:,} charged; readiness shows it: {shown}"


_MILLION_ROWS = """
    INSERT INTO usage_rollups
        (project_id, env, span, tenant_id, minute, key_id, route, denied_by, allowed, denied, units)
    WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < 999999)
    SELECT :project, 'live', 60, :prefix || (100000000000 + n / 20), :hour - n % 20 * 60,
        :prefix || (100000000000 + n / 20), '', '', 1, 0, 1
    FROM numbers
"""


@case()
async def usage_reports(stage):
    """Eight usage queries by `key_id` run at once over a million rows, beside verify."""
    prefix, project = "00000000-0000-4000-8000-", stage.workspace.project_id
    async with stage.database.write() as connection:
        hour = int(time.time()) // 3_600 * 60
        await connection.execute(
            text(_MILLION_ROWS), {"project": project, "prefix": prefix, "hour": hour}
        )
    await stage.start()
    verify = {"project_id": project, "key": (await stage.new_key())["key"], "cost": 0}
    seconds, others = [], []

    async def report(number):
        query, began = (
            {"project_id": project, "key_id": f"{prefix}10000000000{number}"},
            time.time(),
        )
        answer = await stage.call("GET", "/v1/usage", params=query)
        seconds.append(time.time() - began)
        assert len(answer.json["data"]) == 20, answer.body
        return answer

    async with stage.watched():
        reports = asyncio.create_task(for_a_while(lambda: statuses(report, 8, 8)))
        while not reports.done():
            others.append((await stage.call("POST", "/v1/keys/verify", verify)).status)
            others.append((await stage.call("GET", "/health/ready")).status)
            await asyncio.sleep(0.1)
    await reports
    return f"the slowest took {max(seconds):.2f} s; verify and readiness: {tally(others)}"


_WORKER = """
import json, sys, time
from tidegate import Gate
from tidegate.wsgi import RateLimitMiddleware

def api(environ, start_response):
    start_response("200 OK", [])
    return []

url, secret_key, project_id, key = json.loads(sys.argv[1])
gate = Gate(url, secret_key=secret_key, project_id=project_id)
app, statuses = RateLimitMiddleware(api, gate=gate, api_keys=True), []
while "200" not in statuses:
    environ = {"REQUEST_METHOD": "GET", "HTTP_X_API_KEY": key}
    app(environ, lambda status, _: statuses.append(status[:3]))
    time.sleep(0.1)
print(json.dumps(statuses))
"""


@case()
async def followers(stage):
    """Eight workers start against 100,000 keys. Then 200 long polls follow ten changes."""
    secrets, rows = key_rows(stage.workspace._asdict(), 100_000)
    async with stage.database.write() as connection:
        for table, some in rows.items():
            await connection.execute(table.insert(), some)
    await stage.start()
    feed, tenant = f"/v1/projects/{stage.workspace.project_id}/feed", await stage.new_tenant()
    given = [stage.server.url, stage.workspace.secret_key, stage.workspace.project_id, secrets[-1]]

    async def follow():
        cursor = "1"
        while cursor != "11":
            cursor = (await stage.ok("GET", feed, params={"cursor": cursor, "wait": 10}))["cursor"]

    async with stage.watched():
        # They yield the two cores to the node, as they would on machines of their own.
        workers = [
            await stage.python("-c", _WORKER, json.dumps(given), niceness=10) for _ in range(8)
        ]
        first = [status for each in workers for status in json.loads(await each.stdout.read())]
        following = asyncio.gather(*(follow() for _ in range(200)))
        await asyncio.sleep(1)
        before = stage.cpu_seconds()
        for _ in range(10):
            await stage.new_key(tenant)
            await asyncio.sleep(0.4)
        await following
        cpu = (stage.cpu_seconds() - before) / 10
    return f"first requests: {tally(first)}; {cpu:.2f} s of CPU for each change"


@case()
async def idle_connections(stage):
    """The node may open 1,024 files, and cannot raise that. 1,100 connections sit idle."""
    await stage.start(open_files=1_024)
    address, seen = ("127.0.0.1", stage.server.port), []

    def connect(_):
        return stage.call("GET", "/health/live", headers={"Connection": "close"})

    async with stage.watched(new_keys=True):
        with ExitStack() as stack:
            for _ in range(1_100):
                stack.enter_context(socket.create_connection(address))
            for _ in range(10):
                await asyncio.sleep(0.4)
                seen += await statuses(connect, 2, 2)
    saved = "can't be saved" not in stage.server.output()
    return f"new connections: {tally(seen)}" + ("" if saved else "; counters were not saved")


@case()
async def large_bodies(stage):
    """The costliest body of each kind is sent again and again, all kinds at once."""
    await stage.start()
    tenant, project = await stage.new_tenant(), stage.workspace.project_id
    routes = {f"GET /{number}/{{id}}": {"limits": f"{number + 1}/hour"} for number in range(2_000)}
    event = {"tenant_id": tenant["id"], "type": "a", "data": [0] * 15_000}
    objects = [{str(number): 0 for number in range(50_000)}] * 7
    bodies = {
        ("PUT", f"/v1/projects/{project}/policy"): {"routes": routes},
        ("PATCH", f"/v1/tenants/{tenant['id']}"): {"limits": ["1/second"] * 400_000},
        ("POST", "/v1/events/batch"): {"events": [event] * 100},
        ("POST", "/v1/guards/match"): {"values": [{"pattern": "a", "value": "a"}] * 150_000},
        ("POST", "/v1/ratelimit/check"): check_body(note=objects),
        ("POST", BATCH): new_counters(stage, 1_000, 8),
    }

    async def keep_sending(method, path, data):
        def send(_):
            return stage.call(method, path, data=io.BytesIO(data))

        return await for_a_while(lambda: statuses(send, 1, 1))

    encoded = [(*place, json.dumps(body).encode()) for place, body in bodies.items()]
    async with stage.watched():
        seen = await asyncio.gather(*starmap(keep_sending, encoded))
    return tally(chain(*seen))


@case()
async def unknown_filter(stage):
    """Keys are listed by a parameter that the route does not have."""
    await stage.start()
    await stage.new_key()

    def send(_):
        return stage.call("GET", "/v1/keys?customer=cus_1")

    async with stage.watched():
        return tally(await for_a_while(lambda: statuses(send, 64, 64)))


@case()
async def portal(stage):
    """A tenant with 100 keys reloads its portal's Usage page, 64 times at once."""
    await stage.start()
    plan = {"limits": ["10/second", "500/hour"], "quotas": ["1,000/month"]}
    tenant = await stage.new_tenant(caps={"api_keys": 100}, **plan)
    for _ in range(100):
        await stage.verify(await stage.new_key(tenant))
    visitor = await Visitor.of(stage, tenant)
    async with stage.watched():
        return tally(
            await for_a_while(lambda: statuses(lambda _: visitor.get("/usage"), 3_000, 64))
        )

"""Webhooks: deliveries a second, and the time to a first attempt. One worker, durable commits."""

import asyncio
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import aiohttp
import urllib3
import uvloop

from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions
from benchmarks.harness.rounds import P50, RATE, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_tidegate
from tests.support.postgres_server import Postgres
from tests.support.processes import Service, free_port, wait_until
from tidegate._server.outbound.worker import POLL_SECONDS

REGISTRATIONS = 100
EVENTS_PER_SECOND_ASKED = 40
DATA = {"invoice": "INV-2030-0001", "note": "x" * 200}
PUBLISHERS = 32
BARE, PLAIN, HANGING, HELD = "bare aiohttp", "Tidegate", "ten hang", "100,000 held"

http = urllib3.PoolManager(maxsize=PUBLISHERS, retries=False, timeout=120)


@contextmanager
def sink():
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.peers.webhook_sink", port]
    with scratch_folder() as folder, Service(command, port, folder / "log"):
        yield f"http://127.0.0.1:{port}"


class Vendor:
    def __init__(self, server, workspace, receiver):
        self.url, self.project_id, self.receiver = server.url, workspace["project_id"], receiver
        self.headers = {"Authorization": f"Bearer {workspace['secret_key']}"}
        self.call(
            "PUT", f"/projects/{self.project_id}/policy", {"default": {"caps": {"webhooks": 500}}}
        )
        self.tenant = self.call("POST", "/tenants", {"project_id": self.project_id, "name": "A"})

    def call(self, method, path, body=None):
        reply = http.request(method, f"{self.url}/v1{path}", json=body, headers=self.headers)
        if reply.status >= 300:
            raise InvalidRun(f"{method} {path} was answered {reply.data}")
        return reply.json()

    def register(self, count, path, kind):
        body = {"tenant_id": self.tenant["id"], "url": self.receiver + path, "event_types": [kind]}
        for _ in range(count):
            self.call("POST", "/webhooks", body)

    def publish(self, kind):
        self.call("POST", "/events", {"tenant_id": self.tenant["id"], "type": kind, "data": DATA})

    def publish_many(self, count, kind):
        with ThreadPoolExecutor(PUBLISHERS) as threads:
            list(threads.map(self.publish, [kind] * count))

    def pending(self, path):
        webhooks = self.call("GET", "/webhooks")["data"]
        return sum(each["pending"] for each in webhooks if each["url"] == self.receiver + path)

    def ask_receiver(self, path):
        return float(http.request("GET", self.receiver + path).data)


@contextmanager
def vendor_on(engine):
    with ExitStack() as stack:
        settings = {"outbound_allow": "127.0.0.1", "webhook_retry_seconds": ",".join("0" * 100)}
        if engine == "postgres":
            settings["database_url"] = stack.enter_context(Postgres(durable=True)).new_database()
        receiver = stack.enter_context(sink())
        yield Vendor(*stack.enter_context(scratch_tidegate(**settings)), receiver)


@contextmanager
def bare_loop():
    body = json.dumps({"data": DATA, "envelope": "x" * 150}).encode()

    async def post_all(url, each):
        async def post_in_turn():
            for _ in range(each):
                async with session.post(url, data=body) as reply:
                    await reply.read()

        async with aiohttp.ClientSession() as session:
            started = time.monotonic()
            await asyncio.gather(*(post_in_turn() for _ in range(REGISTRATIONS)))
            return REGISTRATIONS * each / (time.monotonic() - started)

    with sink() as url:
        yield lambda seconds: {
            RATE: uvloop.run(post_all(url, 2 * EVENTS_PER_SECOND_ASKED * seconds))
        }


@contextmanager
def draining(engine, case):
    def measure(seconds):
        events = EVENTS_PER_SECOND_ASKED * seconds
        vendor.ask_receiver("/close")
        vendor.publish_many(events, "measured")
        started = time.monotonic()
        vendor.ask_receiver(f"/open/{events * REGISTRATIONS}")
        wait_until(lambda: not vendor.pending("/"))
        return {RATE: events * REGISTRATIONS / (time.monotonic() - started)}

    with vendor_on(engine) as vendor:
        vendor.register(REGISTRATIONS, "/", "measured")
        if case == HANGING:
            vendor.register(10, "/hang", "measured")
        if case == HELD:
            vendor.register(100, "/gone", "held")
            vendor.publish_many(1_000, "held")
            if vendor.pending("/gone") != 100_000:
                raise InvalidRun("the open circuits don't hold 100,000 deliveries")
        measure(1)
        yield measure


@contextmanager
def first_attempt(engine):
    def once():
        time.sleep(0.05)
        started = time.monotonic()
        vendor.publish("measured")
        wait_until(lambda: vendor.ask_receiver("/last") > started)
        return (vendor.ask_receiver("/last") - started) * 1000

    with vendor_on(engine) as vendor:
        vendor.register(1, "/", "measured")
        once()
        yield lambda seconds: {P50: median(once() for _ in range(10 * seconds))}


def deliveries(engine):
    return {BARE: bare_loop()} | {case: draining(engine, case) for case in (PLAIN, HANGING, HELD)}


ENGINES = ("sqlite", "postgres")
_RATES = [Target(PLAIN, BARE, floor=0.2), *(Target(c, PLAIN, floor=0.8) for c in (HANGING, HELD))]
ROWS = [
    *(
        Row(engine, "deliveries over 100 registrations", partial(deliveries, engine), _RATES)
        for engine in ENGINES
    ),
    Row(
        "first-attempt",
        "from the start of a publish to its arrival, when idle",
        lambda: {engine: first_attempt(engine) for engine in ENGINES},
        # Waiting for a poll would take half of its interval.
        [Target(e, figure=P50, floor=POLL_SECONDS * 100, lower_is_better=True) for e in ENGINES],
    ),
]

if __name__ == "__main__":
    run(__doc__, ROWS, package_versions("tidegate", "aiohttp", "sqlalchemy", "psycopg"))

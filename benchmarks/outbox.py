"""The outbox relay: events forwarded a second, in order. One worker, durable commits."""

import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.harness.baseline import RELEASED, RELEASED_VERSION
from benchmarks.harness.command import run
from benchmarks.harness.machine import package_versions
from benchmarks.harness.rounds import RATE, InvalidRun
from benchmarks.harness.rows import Row, Target
from benchmarks.harness.scratch import scratch_folder, scratch_tidegate
from benchmarks.webhooks import DATA, ENGINES, Vendor
from tests.outbox.shops import OUTBOX, Shop
from tests.support import released, tidegate_server
from tests.support.postgres_server import Postgres
from tests.support.processes import Service, wait_until

CURRENT = "Tidegate"
# Each backlog takes its relay about a second.
BACKLOGS = {CURRENT: 2_000, RELEASED: 200}


class Relay(Service):
    def is_ready(self):
        return "Relaying events" in self.output()


@contextmanager
def relaying(engine, name):
    """Times a running relay from the commit of a backlog until the outbox is empty."""

    def measure(seconds):
        ids = shop.emit(vendor.tenant["id"], BACKLOGS[name] * seconds, data=DATA)
        started = time.monotonic()
        wait_until(lambda: is_empty(shop))
        rate = len(ids) / (time.monotonic() - started)
        if next(ledger) != ids:
            raise InvalidRun("the ledger does not hold the events in their order")
        return {RATE: rate}

    version = released if name == RELEASED else tidegate_server
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        settings, shop_url = {}, f"sqlite:///{folder}/shop.db"
        if engine == "postgres":
            postgres = stack.enter_context(Postgres(durable=True))
            settings["database_url"], shop_url = postgres.new_database(), postgres.new_database()
        server, workspace = stack.enter_context(scratch_tidegate(version, **settings))
        vendor = Vendor(server, workspace, None)
        ledger = new_event_ids(vendor)
        shop = stack.enter_context(Shop(shop_url)).create_tables()
        env = tidegate_server.environment(
            folder, url=server.url, secret_key=workspace["secret_key"], outbox_database_url=shop_url
        )
        env = released.environment(env) if name == RELEASED else env
        command = [sys.executable, tidegate_server.TIDEGATE, "outbox", "relay"]
        stack.enter_context(Relay(command, None, folder / "relay.log", env=env))
        measure(1)
        yield measure


def is_empty(shop):
    time.sleep(0.05)  # Asking more often would take the relay's CPU.
    with shop.engine.connect() as connection:
        return connection.execute(OUTBOX.select().limit(1)).first() is None


def new_event_ids(vendor):
    """Yields the ids that the ledger has gained since the last time."""
    cursor = ""
    while True:
        ids, has_more = [], True
        while has_more:
            page = vendor.call("GET", f"/events?type=order.placed&cursor={cursor}")
            ids += [event["id"] for event in page["data"]]
            cursor, has_more = page["meta"]["resumeCursor"], page["meta"]["hasMore"]
        yield ids


def relays(engine):
    return {name: relaying(engine, name) for name in BACKLOGS}


ROWS = [
    Row(
        engine,
        "a backlog, with the outbox and the server on this kind of database",
        partial(relays, engine),
        [Target(CURRENT, RELEASED, floor=5)],
    )
    for engine in ENGINES
]

if __name__ == "__main__":
    run(__doc__, ROWS, [*package_versions("tidegate", "sqlalchemy"), RELEASED_VERSION])

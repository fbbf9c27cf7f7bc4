"""Leases, shutdown and a database that goes away."""

import asyncio

from sqlalchemy import select

from tests.support.postgres_server import Postgres
from tests.support.processes import eventually
from tests.webhooks.vendor import Vendor
from tidegate._server.features.webhooks.tables import webhooks
from tidegate._server.outbound import worker
from tidegate._server.outbound.leases import Leases


async def lease_of(node):
    async with node.database.read() as connection:
        return (await connection.execute(select(webhooks.c["lease", "due_ms"]))).one()


async def test_a_slow_attempt_keeps_its_lease(vendor, receiver, clock):
    released, webhook = receiver.hold(), await vendor.register()
    await vendor.publish()
    await receiver.got(1)
    token, _ = await lease_of(vendor)

    async def is_renewed():
        return await lease_of(vendor) == (token, clock.ms + 10_000)

    for _ in range(3):
        vendor.let_pass(6)
        await eventually(is_renewed)
    released.set()
    await vendor.until(webhook, pending=0)
    assert receiver.sequences() == [1]


async def test_a_worker_that_lost_its_lease_moves_nothing_on(vendor, receiver, clock):
    released, webhook = receiver.hold(), await vendor.register()
    for _ in range(2):
        await vendor.publish()
    await receiver.got(1)
    # Another node, whose clock is ahead, takes the lease and dies.
    ahead = Leases(vendor.database, webhooks, lambda: clock.ms + 10_000, 10)

    async def take():
        async with vendor.database.write() as connection:
            return await ahead.claim(connection, 1)

    await eventually(take)
    released.set()

    async def is_recorded():
        return (await vendor.deliveries(webhook))[0]["attempts"]

    await eventually(is_recorded)
    await vendor.until(webhook, pending=2)
    vendor.let_pass(20)
    await vendor.until(webhook, pending=0)
    assert receiver.sequences() == [1, 1, 2]


async def test_a_node_that_stops_hands_its_work_over(
    tmp_path, clock, receiver, database_url, monkeypatch
):
    monkeypatch.setattr(worker, "FINISH_AT_SHUTDOWN_SECONDS", 0.05)
    receiver.hold()
    async with Vendor(tmp_path, clock, receiver, database_url=database_url) as vendor:
        webhook = await vendor.register()
        await vendor.publish()
        await receiver.got(1)
    receiver.answers.clear()
    async with vendor.peer() as peer:
        await peer.until(webhook, pending=0)  # The clock stands still, so no lease ran out.
        cut, made = (await peer.deliveries(webhook))[0]["attempts"]
    assert (cut["error"], made["status"]) == ("The server was stopped.", 200)


async def test_the_pump_outlives_the_database(tmp_path, clock, receiver, monkeypatch):
    monkeypatch.setattr(worker, "POLL_SECONDS", 0.05)
    with Postgres() as postgres:
        async with Vendor(
            tmp_path, clock, receiver, database_url=postgres.new_database()
        ) as vendor:
            released, webhook = receiver.hold(), await vendor.register()
            for _ in range(3):
                await vendor.publish()
            await receiver.got(1)
            postgres.kill()
            released.set()
            refused = await vendor.call("POST", "/v1/events", vendor.event())
            assert refused.error == (503, "DATABASE_UNAVAILABLE")
            await asyncio.to_thread(postgres.start)
            await vendor.until(webhook, pending=0)
            assert receiver.sequences() == [1, 2, 3]

"""What is done to the deployment. Each fault is a block, and is undone on leaving it."""

import asyncio
import time
import uuid
from contextlib import asynccontextmanager, suppress

import aiohttp
import psycopg

from benchmarks.isolation.noise import large_reports, spent_tenant
from benchmarks.soak.history import CHECKS, WRITES, Fault
from tests.support.node import Client
from tests.support.processes import eventually
from tests.support.receiver import Receiver
from tidegate._server.db.database import Database
from tidegate._server.features.workspaces.service import NewWorkspace

# Under the 30 s after which a node gives up on a statement, and so answers anyway.
_PATIENCE_SECONDS = 15


@asynccontextmanager
async def _killed(service):
    await asyncio.to_thread(service.kill)
    yield
    await asyncio.to_thread(service.start)


@asynccontextmanager
async def _frozen(service):
    service.freeze()
    try:
        yield
    finally:
        service.thaw()


@asynccontextmanager
async def _workspace_locked(deployment):
    """As a control change that never ends would."""
    workspace = uuid.UUID(deployment.workspace["workspace_id"])
    connection = await psycopg.AsyncConnection.connect(deployment.database_url, autocommit=True)
    try:
        number = int.from_bytes(workspace.bytes[8:], signed=True)
        await connection.execute("SELECT pg_advisory_lock(%s)", [number])
        yield
    finally:
        await connection.close()


@asynccontextmanager
async def _noisy_tenant(deployment):
    """Another workspace's tenant floods the bystander's node with fan-out and large reports."""

    async def flood():
        while is_noisy:
            await asyncio.gather(report(), *(tenant.send(workflow) for _ in range(256)))

    client, is_noisy = Client(), True
    client.workspace = NewWorkspace(**deployment.noisy_workspace)
    async with (
        Receiver() as client.target,
        Database(deployment.database_url) as client.database,
        aiohttp.ClientSession(deployment.nodes[0].url) as client.http,
        asyncio.TaskGroup() as tasks,
    ):
        tenant, workflow = await spent_tenant(client, "run.failed")
        report = large_reports(client)
        tasks.create_task(flood())
        yield
        is_noisy = False


LONG_FREEZE = "long freeze"
FAULTS = {
    "node 0 killed": lambda it: _killed(it.nodes[0]),
    "node 1 killed": lambda it: _killed(it.nodes[1]),
    "Redis frozen": lambda it: _frozen(it.redis),
    "Redis killed": lambda it: _killed(it.redis),
    "PostgreSQL frozen": lambda it: _frozen(it.postgres),
    "PostgreSQL killed": lambda it: _killed(it.postgres),
    "workspace locked": _workspace_locked,
    "noisy tenant": _noisy_tenant,
    LONG_FREEZE: lambda it: _frozen(it.postgres),
}
UNAFFECTED = {
    "PostgreSQL frozen": CHECKS,
    "PostgreSQL killed": CHECKS,
    "workspace locked": CHECKS + WRITES,
    "noisy tenant": CHECKS + WRITES,
    LONG_FREEZE: CHECKS,
}
"""The calls that must succeed while a fault lasts."""

PLANTS = {
    "wipe-redis": lambda it: it.redis.call("FLUSHALL"),
    "delete-run": lambda it: it.sql(
        "DELETE FROM runs WHERE id = (SELECT id FROM runs WHERE project_id ="
        " (SELECT id FROM projects ORDER BY created_at DESC LIMIT 1) ORDER BY position LIMIT 1)"
    ),
}
"""Damage that breaks a promise, to show that the checker sees it."""


async def inflict(name, seconds, deployment, history):
    prepared = time.monotonic()
    async with FAULTS[name](deployment):
        began = time.monotonic()
        await asyncio.sleep(seconds)
        fault = Fault(name, prepared, began, time.monotonic(), 0, 0)
        # Waiting for answers, rather than timing them, tells a slow machine from a blocked call.
        expected = history.during(fault, *UNAFFECTED.get(name, ()))
        with suppress(TimeoutError):
            await eventually(lambda: all(call.done for call in expected), _PATIENCE_SECONDS)
        ended = time.monotonic()
    await in_full_service(history)
    history.faults.append(fault._replace(ended=ended, recovered=time.monotonic()))


async def in_full_service(history):
    """Waits until each node has metered a check and made a write, and the bystander is denied."""
    start, since = len(history.calls), time.monotonic()

    def both_serve():
        calls = history.calls[start:]
        metering = {call.node for call in calls if call.is_metered}
        writing = {call.node for call in calls if call.kind in WRITES and call.is_acknowledged}
        is_denied = any(probe.sent > since and not probe.allowed for probe in history.probes[-1:])
        return len(metering & writing) == 2 and is_denied

    await eventually(both_serve, 60)

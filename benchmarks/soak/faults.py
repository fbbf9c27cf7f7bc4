"""What is done to the deployment. Each fault is a block, and is undone on leaving it."""

import asyncio
import time
import uuid
from contextlib import asynccontextmanager, suppress

import psycopg

from benchmarks.soak.history import CHECKS, WRITES, Fault
from tests.support.processes import eventually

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


FAULTS = {
    "node 0 killed": lambda it: _killed(it.nodes[0]),
    "node 1 killed": lambda it: _killed(it.nodes[1]),
    "Redis frozen": lambda it: _frozen(it.redis),
    "Redis killed": lambda it: _killed(it.redis),
    "PostgreSQL frozen": lambda it: _frozen(it.postgres),
    "PostgreSQL killed": lambda it: _killed(it.postgres),
    "workspace locked": _workspace_locked,
}
UNAFFECTED = {
    "PostgreSQL frozen": CHECKS,
    "PostgreSQL killed": CHECKS,
    "workspace locked": CHECKS + WRITES,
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
    async with FAULTS[name](deployment):
        began = time.monotonic()
        await asyncio.sleep(seconds)
        fault = Fault(name, began, time.monotonic(), 0, 0)
        # Waiting for answers, rather than timing them, tells a slow machine from a blocked call.
        expected = history.during(fault, *UNAFFECTED.get(name, ()))
        with suppress(TimeoutError):
            await eventually(lambda: all(call.done for call in expected), _PATIENCE_SECONDS)
        ended = time.monotonic()
    await in_full_service(history)
    history.faults.append(fault._replace(ended=ended, recovered=time.monotonic()))


async def in_full_service(history):
    """Wait until each node has metered a new check and committed a new write."""
    start = len(history.calls)

    def both_serve():
        calls = history.calls[start:]
        metering = {call.node for call in calls if call.is_metered}
        writing = {call.node for call in calls if call.kind in WRITES and call.is_acknowledged}
        return len(metering & writing) == 2

    await eventually(both_serve, 60)

"""What is done to the deployment. Each fault is a block, and is undone on leaving it."""

import asyncio
import math
import time
import uuid
from collections.abc import Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import aiohttp
import psycopg

from benchmarks.isolation.noise import large_reports, spent_tenant
from benchmarks.soak.history import CHECKS, RESTORED_WITHIN_SECONDS, WRITES, Fault, Loss
from tests.support.node import Client
from tests.support.processes import eventually
from tests.support.receiver import Receiver
from tidegate._server.db.database import Database
from tidegate._server.features.workspaces.service import NewWorkspace

# Under the 30 s after which a node gives up on a statement, and so answers anyway.
_PATIENCE_SECONDS = 15
_REPLICA_LAG_SECONDS = 1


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
async def _wiped(deployment, history):
    began = time.monotonic()
    await asyncio.to_thread(deployment.redis.call, "FLUSHALL")
    history.losses.append(Loss(-math.inf, began, time.monotonic()))
    yield


@asynccontextmanager
async def _failover(deployment, history, lag_seconds):
    safe_until = time.monotonic()
    await asyncio.to_thread(deployment.await_replication)
    if lag_seconds:
        deployment.replication.freeze()
        await asyncio.sleep(lag_seconds)
    await asyncio.to_thread(deployment.redis.kill)
    yield
    began = time.monotonic()
    await asyncio.to_thread(deployment.promote_replica)
    history.losses.append(Loss(safe_until, began, time.monotonic()))


@asynccontextmanager
async def _both(first, second):
    async with first, second:
        yield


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


class Kind(NamedTuple):
    block: Callable
    """Takes the deployment and the history."""
    unaffected: tuple[str, ...] = ()
    """The calls that must succeed while it lasts."""
    nodes_without_redis: tuple[int, ...] = ()
    frees_bystander: bool = False
    """Whether it takes away the bystander's node, which is node 0, or that node's counters."""


_TRAFFIC = (*CHECKS, "ending")
_NO_REDIS = {"nodes_without_redis": (0, 1), "frees_bystander": True}
LONG_FREEZE = "long freeze"
FAULTS = {
    "node 0 killed": Kind(lambda it, _: _killed(it.nodes[0]), frees_bystander=True),
    "node 1 killed": Kind(lambda it, _: _killed(it.nodes[1])),
    "Redis frozen": Kind(lambda it, _: _frozen(it.redis), **_NO_REDIS),
    "Redis killed": Kind(lambda it, _: _killed(it.redis), **_NO_REDIS),
    "PostgreSQL frozen": Kind(lambda it, _: _frozen(it.postgres), _TRAFFIC),
    "PostgreSQL killed": Kind(lambda it, _: _killed(it.postgres), _TRAFFIC),
    "workspace locked": Kind(lambda it, _: _workspace_locked(it), _TRAFFIC + WRITES),
    "noisy tenant": Kind(lambda it, _: _noisy_tenant(it), _TRAFFIC + WRITES),
    "node 0 cut off from PostgreSQL": Kind(lambda it, _: _frozen(it.to_postgres[0]), _TRAFFIC),
    "node 1 cut off from Redis": Kind(lambda it, _: _frozen(it.to_redis[1]), _TRAFFIC, (1,)),
    "failover": Kind(lambda *given: _failover(*given, 0), **_NO_REDIS),
    "failover to a late replica": Kind(
        lambda *given: _failover(*given, _REPLICA_LAG_SECONDS), **_NO_REDIS
    ),
    "node 1 killed, Redis wiped": Kind(
        lambda it, history: _both(_killed(it.nodes[1]), _wiped(it, history)), frees_bystander=True
    ),
    "PostgreSQL frozen, Redis wiped": Kind(
        lambda it, history: _both(_frozen(it.postgres), _wiped(it, history)),
        _TRAFFIC,
        frees_bystander=True,
    ),
    "PostgreSQL killed, Redis frozen": Kind(
        lambda it, _: _both(_killed(it.postgres), _frozen(it.redis)), _TRAFFIC, **_NO_REDIS
    ),
    LONG_FREEZE: Kind(lambda it, _: _frozen(it.postgres), _TRAFFIC),
}

PLANTS = {
    "wipe-redis": lambda it: it.redis.call("FLUSHALL"),
    "delete-run": lambda it: it.sql(
        "DELETE FROM runs WHERE id = (SELECT id FROM runs WHERE project_id = (SELECT id FROM"
        " projects WHERE name = 'soak' ORDER BY created_at DESC LIMIT 1) ORDER BY position LIMIT 1)"
    ),
}
"""Damage that breaks a promise, to show that the checker sees it."""


async def inflict(name, seconds, deployment, history):
    prepared, losses = time.monotonic(), len(history.losses)
    async with FAULTS[name].block(deployment, history):
        began = time.monotonic()
        await asyncio.sleep(seconds)
        fault = Fault(name, prepared, began, time.monotonic(), 0, 0)
        # Waiting for answers, rather than timing them, tells a slow machine from a blocked call.
        expected = history.during(fault, *FAULTS[name].unaffected)
        with suppress(TimeoutError):
            await eventually(lambda: all(call.done for call in expected), _PATIENCE_SECONDS)
        ended = time.monotonic()
    await in_full_service(history)
    history.faults.append(fault._replace(ended=ended, recovered=time.monotonic()))
    if len(history.losses) > losses:  # Another fault now would delay the quotas' return.
        await asyncio.sleep(RESTORED_WITHIN_SECONDS + 0.5)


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

"""One soak: traffic, faults one after another, and then a reading of what is left."""

import asyncio
import random
import time
import uuid
from contextlib import asynccontextmanager, suppress

from benchmarks.soak.client import Client
from benchmarks.soak.faults import FAULTS, LONG_FREEZE, PLANTS, in_full_service, inflict
from benchmarks.soak.history import Probe
from benchmarks.soak.traffic import Traffic
from tests.support.processes import eventually
from tests.support.receiver import Receiver
from tidegate import AsyncGate

_KEY_CHANGE_SPREADS_SECONDS = 2


def schedule(seed, rounds, longest, long_freeze):
    """Faults and their seconds. Node 0 dies only at the start, so that a leak has time to show."""
    rng = random.Random(seed)
    first, *others = (name for name in FAULTS if name != LONG_FREEZE)
    names = [first, *(name for _ in range(rounds) for name in rng.sample(others, len(others)))]
    return [(name, rng.uniform(0.7, longest)) for name in names] + [(LONG_FREEZE, long_freeze)]


async def soak(deployment, seed, faults, calm_seconds, plants=()):
    async with Receiver() as receiver, Client(deployment) as client:
        history = client.history
        sampling = asyncio.create_task(_keep_sampling(client))
        try:
            async with Traffic(client, receiver, seed) as traffic, _bystander(deployment, history):
                await in_full_service(history)
                for name, seconds in faults:
                    await asyncio.sleep(calm_seconds)
                    await client.sample()
                    await inflict(name, seconds, deployment, history)
                await receiver.got(5, "/runs")
                for name in plants:
                    await asyncio.to_thread(PLANTS[name], deployment)
                await in_full_service(history)
                await asyncio.sleep(max(calm_seconds, 1))
        finally:
            sampling.cancel()
        await client.sample()
        await asyncio.gather(
            _let_work_end(client, traffic), asyncio.sleep(_KEY_CHANGE_SPREADS_SECONDS)
        )
        await _read_what_is_left(client, traffic, receiver)
    return history


@asynccontextmanager
async def _bystander(deployment, history):
    """Keeps checking a spent limit through an SDK gate, from a workspace of its own."""

    async def keep_checking():
        while True:
            sent, verdict = time.monotonic(), await gate.check("1/day", key=key)
            history.probes.append(Probe(sent, time.monotonic(), verdict.allowed))
            await asyncio.sleep(0.02)

    own, key = deployment.bystander_workspace, str(uuid.uuid4())
    options = {name: own[name] for name in ("secret_key", "project_id")}
    async with AsyncGate(deployment.nodes[0].url, timeout=deployment.timeout, **options) as gate:
        while await gate.check("1/day", key=key):
            await asyncio.sleep(0.02)
        checking = asyncio.create_task(keep_checking())
        try:
            yield
        finally:
            checking.cancel()


async def _keep_sampling(client):
    while True:
        await client.sample()
        await asyncio.sleep(1)


async def _let_work_end(client, traffic):
    owner = f"tenant_id={traffic.tenant}"
    (webhook,) = (await client.ok("GET", f"/v1/webhooks?{owner}"))["data"]
    lists = [f"/v1/runs?{owner}&status={status}" for status in ("queued", "running")]
    lists.append(f"/v1/webhooks/{webhook['id']}/deliveries?status=pending")

    async def is_idle():
        return not any([(await client.ok("GET", f"{path}&limit=1"))["data"] for path in lists])

    with suppress(TimeoutError):  # The checker names what never arrived.
        await eventually(is_idle, 60)


async def _read_what_is_left(client, traffic, receiver):
    history, owner = client.history, {"tenant_id": traffic.tenant}
    history.lists = {
        "events": await client.listing("/v1/events", type="soak.happened", **owner),
        "runs": await client.listing("/v1/runs", **owner),
        "keys": await client.listing("/v1/keys", **owner),
        "audit": await client.listing("/v1/audit"),
    }
    for number, call in enumerate(history.acknowledged("key.created", "key.rotated")):
        body = {"project_id": traffic.project, "key": call.reply["key"], "cost": 0}
        verified = await client.ok("POST", "/v1/keys/verify", body, node=number % 2)
        history.key_codes[call.reply["key"]] = verified["code"]
    history.deliveries = [(each.sequence, each.json["id"]) for each in receiver.at("/events")]
    history.called_runs = [each.headers["webhook-id"] for each in receiver.at("/runs")]
    usage = await client.ok("GET", f"/v1/usage?project_id={traffic.project}")
    history.usage = sum(row["allowed"] for row in usage["data"])
    history.is_audit_intact = (await client.ok("GET", "/v1/audit/verify"))["ok"]

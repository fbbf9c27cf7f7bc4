"""One soak: traffic, faults one after another, and then a reading of what is left."""

import asyncio
import random
import time
import uuid
from contextlib import asynccontextmanager

from benchmarks.soak.client import Client
from benchmarks.soak.faults import FAULTS, LONG_FREEZE, PLANTS, in_full_service, inflict
from benchmarks.soak.history import Probe
from benchmarks.soak.metering import MeteredTraffic
from tests.support.receiver import Receiver
from tidegate import AsyncGate

# In this time a key change spreads, leases end, and usage and the books are written.
_SETTLING_SECONDS = 5


def schedule(seed, rounds, longest, long_freeze):
    """Faults and their seconds. Node 0 dies only at the start, so that a leak has time to show."""
    rng = random.Random(seed)
    first, *others = (name for name in FAULTS if name != LONG_FREEZE)
    names = [first, *(name for _ in range(rounds) for name in rng.sample(others, len(others)))]
    return [(name, rng.uniform(0.7, longest)) for name in names] + [(LONG_FREEZE, long_freeze)]


async def soak(deployment, seed, faults, calm_seconds, plants=()):
    async with Receiver() as receiver, Client(deployment) as client:
        history, traffic = client.history, MeteredTraffic(client, receiver, seed)
        sampling = asyncio.create_task(_keep_sampling(client))
        try:
            async with traffic, _bystander(deployment, history):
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
        await asyncio.gather(traffic.let_work_end(), asyncio.sleep(_SETTLING_SECONDS))
        await traffic.read_what_is_left()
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

"""Real servers are killed while events are published and receivers fail, by a seeded plan."""

import asyncio
import random
import uuid
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest
from aiohttp import web

from tests.support.processes import eventually
from tests.support.tidegate_server import Tidegate, create_workspace

SEED = 20_240_229
PATHS = ("/a", "/b", "/c")
KILLS = 2


def flaky(seed, accepted):
    chance = random.Random(seed)

    async def answer(request):
        roll = chance.random()
        await asyncio.sleep(chance.random() * 0.005)
        if roll < 0.1:
            return web.Response(status=503)
        if roll < 0.2:
            request.transport.abort()
        else:
            accepted.add(request.headers["webhook-id"])
        return web.Response()

    return answer


@pytest.mark.slow
async def test_every_acknowledged_event_arrives_in_order(tmp_path, database_url, receiver):
    settings = {"database_url": database_url, "outbound_allow": "127.0.0.1", "lease_seconds": 1}
    settings["webhook_retry_seconds"] = ",".join(["0.01"] * 100)
    workspace = create_workspace(tmp_path, database_url=database_url)
    count = 2 if database_url.startswith("postgres") else 1
    nodes = [Tidegate(tmp_path, data_dir=tmp_path / str(n), **settings) for n in range(count)]
    plan, acknowledged, is_over = random.Random(SEED), [], False
    accepted = {path: set() for path in PATHS}
    receiver.answers = {path: flaky(f"{SEED}{path}", accepted[path]) for path in PATHS}

    async def call(method, path, body=None, node=nodes[0]):
        async with http.request(method, f"{node.url}/v1{path}", json=body) as reply:
            assert reply.status < 300, await reply.text()
            return await reply.json()

    async def publish(seed):
        chance = random.Random(seed)
        while not is_over:
            event_id = str(uuid.UUID(int=chance.getrandbits(128)))
            event = {"id": event_id, "tenant_id": tenant["id"], "type": "a", "data": seed}
            # Half of those that get no answer are sent again, and the rest are given up.
            for _ in range(chance.choice([1, 2])):
                await asyncio.sleep(chance.random() * 0.2)
                with suppress(aiohttp.ClientError):
                    acknowledged.append(
                        (await call("POST", "/events", event, chance.choice(nodes)))["id"]
                    )
                    break

    async def after_more_events():
        enough = len(acknowledged) + plan.randint(10, 20)
        await eventually(lambda: len(acknowledged) >= enough)

    async def is_drained():
        return not any(each["pending"] for each in (await call("GET", "/webhooks"))["data"])

    async with AsyncExitStack() as stack:
        for node in nodes:
            stack.callback(node.kill)
        await asyncio.gather(*(asyncio.to_thread(node.start) for node in nodes))
        headers = {"Authorization": f"Bearer {workspace['secret_key']}"}
        http = await stack.enter_async_context(aiohttp.ClientSession(headers=headers))
        tenant = await call(
            "POST", "/tenants", {"project_id": workspace["project_id"], "name": "A"}
        )
        for path in PATHS:
            await call("POST", "/webhooks", {"tenant_id": tenant["id"], "url": receiver.url + path})
        publishing = asyncio.gather(*(publish(SEED + n) for n in range(3)))
        for kill in range(KILLS):
            await after_more_events()
            seen = len(receiver.arrivals)
            await eventually(lambda seen=seen: len(receiver.arrivals) > seen)
            nodes[kill % count].kill()
            await asyncio.to_thread(nodes[kill % count].start)
        await after_more_events()
        is_over = True
        await publishing
        await eventually(is_drained, seconds=90)
        ledger, meta = [], {"hasMore": True, "resumeCursor": ""}
        while meta["hasMore"]:
            page = await call("GET", f"/events?cursor={meta['resumeCursor']}")
            ledger, meta = ledger + [each["id"] for each in page["data"]], page["meta"]

    assert set(acknowledged) <= set(ledger)
    for path in PATHS:
        arrivals = [(each.sequence, each.headers["webhook-id"]) for each in receiver.at(path)]
        assert list(dict.fromkeys(arrivals)) == list(enumerate(ledger, 1))
        assert accepted[path] == set(ledger)
        assert len(arrivals) > len(ledger)
    assert not [node.output() for node in nodes if "Traceback" in node.output()]

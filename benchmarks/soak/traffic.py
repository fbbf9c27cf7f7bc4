"""The callers. Each has a seeded generator of its own, and paces itself."""

import asyncio
import random
import uuid
from datetime import UTC, datetime

from tests.support.checks import wire_limit

CHECK = "/v1/ratelimit/check"
_CONTENDED = [
    wire_limit(id="burst", limit=20, window_ms=1_000),
    wire_limit(id="tenant", limit=120, window_ms=3_000, scope="tenant"),
]
# Spent in the first moments, so it passes again only if a store has forgotten it.
_LASTING = [wire_limit(id="lasting", limit=5, window_ms=86_400_000)]
# At 60 or less the log is exact, so the checker can tell every verdict in advance.
_EXACT = [
    wire_limit(id="short", limit=5, window_ms=1_000),
    wire_limit(id="long", limit=8, window_ms=2_000, scope="tenant"),
]


def new_id(rng):
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


class Traffic:
    """It runs inside `async with`. On leaving, every caller finishes its call."""

    def __init__(self, client, receiver, seed):
        self._client, self._receiver, self._seed = client, receiver, seed
        self._is_running = True

    async def __aenter__(self):
        ok, url = self._client.ok, self._receiver.url
        self.project = (await ok("POST", "/v1/projects", {"name": "soak"}))["id"]
        tenant = {"project_id": self.project, "name": "Acme", "plan": "enterprise"}
        self.tenant = (await ok("POST", "/v1/tenants", tenant | {"caps": {"api_keys": 9_999}}))[
            "id"
        ]
        owner = {"tenant_id": self.tenant}
        await ok("POST", "/v1/webhooks", owner | {"url": f"{url}/events"})
        workflow = owner | {"name": "soak", "mode": "async", "url": f"{url}/runs"}
        made = await ok("POST", "/v1/workflows", workflow)
        self._run_path = made["run_url"].removeprefix(self._client.nodes[0].url)
        callers = [self._contend] * 8 + [self._check_alone] * 4 + [self._publish, self._run] * 2
        callers += [self._change_keys, self._ingest]
        self._tasks = [
            asyncio.create_task(caller(random.Random(f"{self._seed}/{number}")))
            for number, caller in enumerate(callers)
        ]
        return self

    async def __aexit__(self, kind, *_):
        self._is_running = False
        if kind is not None:
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=kind is not None)

    async def _call(self, rng, pause, kind, path, body=None, method="POST"):
        call = await self._client.record(kind, rng.randrange(2), path, body, method)
        await asyncio.sleep(rng.uniform(0, 2 * pause))
        return call

    def _check(self, key, tenant, limits, cost):
        who = {"project_id": self.project, "env": "live", "key_id": key, "tenant_id": tenant}
        return who | {"limits": limits, "cost": cost}

    async def _contend(self, rng):
        keys = [str(uuid.UUID(int=number)) for number in range(4)]
        while self._is_running:
            limits = rng.choices([_CONTENDED, _LASTING], [5, 1])[0]
            tenant = rng.choices([self.tenant, None], [9, 1])[0]
            body = self._check(rng.choice(keys), tenant, limits, rng.randint(1, 3))
            await self._call(rng, 0.02, "shared check", CHECK, body)

    async def _check_alone(self, rng):
        subject = new_id(rng)
        while self._is_running:
            body = self._check(subject, subject, _EXACT, rng.randint(1, 3))
            call = await self._call(rng, 0.04, "lone check", CHECK, body)
            if not call.is_metered:
                subject = new_id(rng)  # That check may yet be charged, at a time nobody knows.

    async def _publish(self, rng):
        while self._is_running:
            body = {"tenant_id": self.tenant, "type": "soak.happened", "id": new_id(rng)}
            await self._call(rng, 0.15, "event", "/v1/events", body | {"data": rng.random()})

    async def _run(self, rng):
        while self._is_running:
            await self._call(rng, 0.2, "run", self._run_path, {"number": rng.random()})

    async def _change_keys(self, rng):
        while self._is_running:
            made = await self._call(rng, 0.1, "key.created", "/v1/keys", {"tenant_id": self.tenant})
            if made.is_acknowledged:
                path = f"/v1/keys/{made.reply['id']}"
                if rng.random() < 0.5:
                    await self._call(rng, 0.1, "key.rotated", f"{path}/rotate", {})
                if rng.random() < 0.5:
                    await self._call(rng, 0.1, "key.revoked", path, method="DELETE")

    async def _ingest(self, rng):
        while self._is_running:
            event = {"at": datetime.now(UTC).isoformat(), "route": "GET /", "allowed": True}
            events = [event | {"tenant_id": self.tenant, "count": rng.randint(1, 9)}]
            body = {"batch_id": new_id(rng), "project_id": self.project, "events": events}
            # As an SDK does, it sends a batch until that is acknowledged.
            for _ in range(300):
                if (await self._call(rng, 0.2, "usage", "/v1/ingest", body)).is_acknowledged:
                    break

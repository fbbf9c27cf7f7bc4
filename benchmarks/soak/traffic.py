"""The callers that need only release 0.1. Each paces itself, with a seed of its own."""

import asyncio
import random
import uuid
from contextlib import suppress
from datetime import UTC, datetime

from tests.support.checks import wire_limit
from tests.support.processes import eventually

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
# It never refuses, so what remains of it shows how many checks the store remembers.
_STEADY = [wire_limit(id="steady", limit=10**9, window_ms=86_400_000)]


def new_id(rng):
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


class Traffic:
    """It runs inside `async with`. On leaving, every caller finishes its call."""

    def __init__(self, client, receiver, seed):
        self._client, self._receiver, self._seed = client, receiver, seed
        self._is_running = True

    async def __aenter__(self):
        self.started = datetime.now(UTC).isoformat()
        self._tasks = [
            asyncio.create_task(caller(random.Random(f"{self._seed}/{number}")))
            for number, caller in enumerate(await self._set_up())
        ]
        return self

    async def __aexit__(self, kind, *_):
        self._is_running = False
        if kind is not None:
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=kind is not None)

    async def let_work_end(self):
        ok, owner = self._client.ok, f"tenant_id={self.tenant}"
        (webhook,) = (await ok("GET", f"/v1/webhooks?{owner}"))["data"]
        lists = [f"/v1/runs?{owner}&status={status}" for status in ("queued", "running")]
        lists.append(f"/v1/webhooks/{webhook['id']}/deliveries?status=pending")

        async def is_idle():
            return not any([(await ok("GET", f"{path}&limit=1"))["data"] for path in lists])

        with suppress(TimeoutError):  # The checker names what never arrived.
            await eventually(is_idle, 60)

    async def read_what_is_left(self):
        client, receiver = self._client, self._receiver
        history, owner = client.history, {"tenant_id": self.tenant}
        history.lists = {
            "events": await client.listing("/v1/events", type="soak.happened", **owner),
            "runs": await client.listing("/v1/runs", **owner),
            "keys": await client.listing("/v1/keys", **owner),
            "audit": await client.listing("/v1/audit"),
        }
        for number, call in enumerate(history.acknowledged("key.created", "key.rotated")):
            body = {"project_id": self.project, "key": call.reply["key"], "cost": 0}
            verified = await client.ok("POST", "/v1/keys/verify", body, node=number % 2)
            history.key_codes[call.reply["key"]] = verified["code"]
        history.deliveries = [(each.sequence, each.json["id"]) for each in receiver.at("/events")]
        history.called_runs = [each.headers["webhook-id"] for each in receiver.at("/runs")]
        usage = await client.ok("GET", f"/v1/usage?project_id={self.project}")
        history.usage = sum(row["allowed"] for row in usage["data"])
        history.is_audit_intact = (await client.ok("GET", "/v1/audit/verify"))["ok"]

    async def _set_up(self):
        """Makes what the callers need, and returns them."""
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
        return [*callers, self._change_keys, self._ingest, self._check_steadily]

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
        subject, losses = new_id(rng), self._client.history.losses
        while self._is_running:
            lost = len(losses)
            body = self._check(subject, subject, _EXACT, rng.randint(1, 3))
            call = await self._call(rng, 0.04, "lone check", CHECK, body)
            # An unmetered check may yet be charged, at a time that nobody knows.
            if not call.is_metered or len(losses) > lost:
                subject = new_id(rng)

    async def _check_steadily(self, rng):
        while self._is_running:
            body = self._check(self.tenant, None, _STEADY, 1)
            await self._call(rng, 0.01, "steady check", CHECK, body)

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

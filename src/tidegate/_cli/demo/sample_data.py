"""Defines the demo's policy and customers, and simulates their traffic."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urljoin

import aiohttp

POLICY = {
    "units": ["tokens"],
    "default": {"limits": "60/minute", "ip": []},  # Every caller here has the same address.
    "plans": {
        "trial": {"limits": "100/hour"},
        "starter": {"limits": "120/minute", "workflows": {"async": "6/minute"}},
        "essentials": {"limits": "300/minute"},
        "command": {"limits": "600/minute"},
        "enterprise": {"limits": ["50/second", "1200/minute"], "caps": {"api_keys": 100}},
        "studio": {
            "limits": ["5/second burst 20", "20,000 tokens/minute", "4 concurrent"],
            "quotas": [{"rate": "2,000,000 tokens/month", "overage": "allow"}],
        },
        "basic": {"limits": "300/minute", "quotas": ["150/month"]},
    },
    "routes": {
        "POST /exports": {"cost": 5, "limits": "10/minute"},
        "POST /chat": {"amounts": {"tokens": 1_000}},
    },
}

_Action = Callable[[], Awaitable[None]]

_SHARE_OF_EXPORTS = 0.01
_SWELL_SECONDS = 480


class Customer(NamedTuple):
    name: str
    plan: str
    calls_per_minute: int
    """The rate of each key, or of each client that a partner key acts for."""
    keys: tuple[str, ...] = ("Production",)
    clients: tuple[str, ...] = ()
    first_burst: int = 10
    streams: bool = False
    """Whether it calls the route that streams tokens."""

    @property
    def handle(self) -> str:
        return self.name.split()[0].lower()


CUSTOMERS = (
    Customer("Harbor Books", "trial", 45, first_burst=110),
    Customer("Atlas Freight", "starter", 90, first_burst=60),
    Customer("Juniper Health", "essentials", 110, ("Production", "Mobile app")),
    Customer("Meridian Bank", "enterprise", 150, ("Payments", "Reporting")),
    Customer("Ledgerline Accounting", "command", 40, ("Partner",), ("birch-cafe", "oak-dental")),
    Customer("Pinecone Studio", "trial", 1),
    Customer("Lumen Labs", "studio", 12, ("Assistant", "Search"), first_burst=0, streams=True),
    Customer("Quill Press", "basic", 60, first_burst=155),
)


@dataclass
class Simulation:
    """Creates the sample data and keeps calling, through the public routes alone."""

    http: aiohttp.ClientSession
    url: str
    secret_key: str
    project_id: str
    vendor_url: str
    endpoints_url: str
    _recurring: list[tuple[_Action, float]] = field(default_factory=list)
    """What is done again and again, and how many times a minute."""

    async def set_up(self) -> str:
        """Creates the customers and their first calls, and returns a portal link for one."""
        await self._control("PUT", f"projects/{self.project_id}/policy", POLICY)
        tenants, bursts = {}, list[tuple[_Action, int]]()
        for customer in CUSTOMERS:
            tenants[customer.handle], callers = await self._create_tenant(customer)
            bursts += [(call, customer.first_burst) for call in callers]
            self._recurring += [(call, customer.calls_per_minute) for call in callers]
        for handle in ("juniper", "meridian", "quill"):
            publish = await self._register_webhook(tenants[handle], handle)
            bursts.append((publish, 6))
            self._recurring.append((publish, 4))
        for handle, name, burst, rate in (
            ("meridian", "Reconcile payments", 2, 2),
            ("quill", "Typeset a manuscript", 3, 1),
            ("atlas", "Sync shipments", 9, 7),
        ):
            start = await self._create_workflow(tenants[handle], handle, name)
            bursts.append((start, burst))
            self._recurring.append((start, rate))
        for action, times in bursts:
            for _ in range(times):
                await action()
        link = {"can": ["usage", "keys", "webhooks", "runs"], "return_url": f"{self.url}/console"}
        made = await self._control("POST", f"tenants/{tenants['quill']}/portal-links", link)
        return str(made["url"])

    async def run(self, stopping: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_repeat(*each)) for each in self._recurring]
            await stopping.wait()
            for task in tasks:
                task.cancel()

    async def _create_tenant(self, customer: Customer) -> tuple[str, list[_Action]]:
        fields = {"name": customer.name, "external_id": customer.handle, "plan": customer.plan}
        tenant = await self._control("POST", "tenants", fields | {"project_id": self.project_id})
        for client in customer.clients:
            await self._control("PUT", f"tenants/{tenant['id']}/clients/{client}")
        call = self._chat if customer.streams else self._call
        callers: list[_Action] = []
        for name in customer.keys:
            kind = "partner" if customer.clients else "standard"
            new = {"tenant_id": tenant["id"], "name": name, "kind": kind}
            headers = {"X-API-Key": (await self._control("POST", "keys", new))["key"]}
            callers += [
                partial(call, headers | {"X-Client-Id": client}) for client in customer.clients
            ] or [partial(call, headers)]
        return tenant["id"], callers

    async def _register_webhook(self, tenant_id: str, handle: str) -> _Action:
        new = {"tenant_id": tenant_id, "url": f"{self.endpoints_url}/{handle}/hooks"}
        await self._control("POST", "webhooks", new)

        async def publish() -> None:
            kind = random.choice(("order.created", "order.shipped", "invoice.paid"))
            event = {"tenant_id": tenant_id, "type": kind, "data": _order()}
            with suppress(aiohttp.ClientResponseError):  # The operator may delete the tenant.
                await self._control("POST", "events", event)

        return publish

    async def _create_workflow(self, tenant_id: str, handle: str, name: str) -> _Action:
        new = {"tenant_id": tenant_id, "name": name, "url": f"{self.endpoints_url}/{handle}/run"}
        workflow = await self._control("POST", "workflows", new | {"mode": "async"})
        run_url = urljoin(self.url, workflow["run_url"])
        return lambda: self._send("POST", run_url, json=_order())

    async def _call(self, headers: dict[str, str]) -> None:
        is_export = random.random() < _SHARE_OF_EXPORTS
        method, path = ("POST", "/exports") if is_export else ("GET", "/orders")
        await self._send(method, self.vendor_url + path, headers=headers)

    async def _chat(self, headers: dict[str, str]) -> None:
        length = {"tokens": random.randrange(200, 1_000)}
        await self._send("POST", f"{self.vendor_url}/chat", headers=headers, params=length)

    async def _send(self, method: str, url: str, **options: Any) -> None:
        async with self.http.request(method, url, **options) as reply:
            await reply.read()

    async def _control(self, method: str, route: str, body: Any = None) -> Any:
        headers = {"Authorization": f"Bearer {self.secret_key}"}
        async with self.http.request(
            method, f"{self.url}/v1/{route}", json=body, headers=headers, raise_for_status=True
        ) as reply:
            return await reply.json(content_type=None)


async def _repeat(action: _Action, per_minute: float) -> None:
    while True:
        swell = 1 + math.sin(time.monotonic() / _SWELL_SECONDS * math.tau) / 4
        await asyncio.sleep(random.uniform(0.5, 1.5) * 60 / (per_minute * swell))
        with suppress(aiohttp.ClientConnectionError):  # An idle connection was closed under it.
            await action()


def _order() -> dict[str, int]:
    return {"order": random.randrange(10_000, 100_000)}

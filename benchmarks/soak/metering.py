"""The callers that use buckets, units, reservations, quotas and credits."""

import asyncio

from benchmarks.soak.history import QUOTA, SMALL_QUOTA, Account
from benchmarks.soak.traffic import CHECK, Traffic, new_id
from tests.support.checks import wire_limit

LEASE_MS = 2_000
_PACED = [
    wire_limit(id="bucket", limit=7, window_ms=1_000, algorithm="bucket", burst=12),
    wire_limit(id="tokens", limit=4 * 10**12, window_ms=2_000, unit="tokens"),
]
_SLOTS = {"id": "slots", "limit": 2, "algorithm": "concurrent", "scope": "key"}
_RESERVED = [_SLOTS, wire_limit(id="reserved", limit=9_000, window_ms=2_000, unit="tokens")]
_POLICY = {
    "units": ["tokens"],
    "default": {"limits": "unlimited"},
    "plans": {
        "large": {"quotas": [f"{QUOTA} tokens/year"]},
        "prepaid": {"quotas": [f"{SMALL_QUOTA} tokens/year"]},
    },
}


class MeteredTraffic(Traffic):
    """The large plan's quota never runs out. The prepaid tenant lives on small grants."""

    async def _set_up(self):
        callers, ok = await super()._set_up(), self._client.ok
        self._billed = (await ok("POST", "/v1/projects", {"name": "billed"}))["id"]
        await ok("PUT", f"/v1/projects/{self._billed}/policy", _POLICY)
        self._tenants, self._keys = {}, {}
        for plan in _POLICY["plans"]:
            tenant = {"project_id": self._billed, "name": plan, "plan": plan}
            tenant["billing_anchor"] = self.started  # So no period ends during the soak.
            self._tenants[plan] = (await ok("POST", "/v1/tenants", tenant))["id"]
            key = await ok("POST", "/v1/keys", {"tenant_id": self._tenants[plan]})
            self._keys[plan] = key["key"]
        return [*callers, self._grant, *[self._pace, self._spend] * 2, *[self._reserve] * 4]

    async def read_what_is_left(self):
        await super().read_what_is_left()
        client = self._client
        for plan, tenant in self._tenants.items():
            (status,) = (await client.ok("GET", f"/v1/tenants/{tenant}/status"))["quotas"]
            of_tenant = f"project_id={self._billed}&tenant_id={tenant}"
            (statement,) = (await client.ok("GET", f"/v1/statements?{of_tenant}"))["data"]
            grants = (await client.listing(f"/v1/tenants/{tenant}/credits")).rows
            client.history.accounts[plan] = Account(status, statement, grants)
        peek = await client.ok("POST", CHECK, self._check(self.tenant, None, [_SLOTS], 0))
        client.history.slots_in_use = _SLOTS["limit"] - peek["limits"][0]["remaining"]

    async def _pace(self, rng):
        while self._is_running:
            body = self._check(self.tenant, None, _PACED, rng.randint(1, 2))
            body["amounts"] = {"tokens": rng.randrange(10**12)}
            await self._call(rng, 0.06, "shared check", CHECK, body)

    async def _reserve(self, rng):
        while self._is_running:
            estimate = rng.randint(1, 2_000)
            body = self._check(self.tenant, None, _RESERVED, 1)
            body |= {"amounts": {"tokens": estimate}, "lease_ms": LEASE_MS}
            call = await self._call(rng, 0.1, "reserve", "/v1/ratelimit/reserve", body)
            # One in fifty is abandoned, and its lease has to free the slot.
            if call.is_acknowledged and call.reply["reservation"] and rng.random() > 0.02:
                step, body = "cancel", {"reservation": call.reply["reservation"]}
                if rng.random() < 0.8:
                    step, body = "settle", body | {"amounts": {"tokens": rng.randint(0, estimate)}}
                path = f"/v1/ratelimit/{step}"
                await asyncio.gather(
                    *(self._client.record("ending", n, path, body) for n in (0, 1))
                )

    async def _spend(self, rng):
        while self._is_running:
            plan = rng.choice(list(self._keys))
            body = {"project_id": self._billed, "key": self._keys[plan]}
            body["amounts"] = {"tokens": rng.randint(1, 100)}
            await self._call(rng, 0.04, f"{plan} quota", "/v1/keys/verify", body)

    async def _grant(self, rng):
        path = f"/v1/tenants/{self._tenants['prepaid']}/credits"
        while self._is_running:
            body = {"id": new_id(rng), "unit": "tokens", "amount": rng.randint(100, 400)}
            for _ in range(2):  # As a payment provider's webhook may come twice.
                await self._call(rng, 0.3, "grant", path, body)

"""Over generated policies and requests, authorize decides and corrects as the middleware does.

Each has a project of its own on one node, with the same policy, tenants and keys. Requests overlap,
and end in any order.
"""

import asyncio
import json
import random
from collections import Counter
from typing import NamedTuple

import pytest

from tests.authorize.client import Api
from tests.support.node import Node
from tidegate import AsyncGate
from tidegate.asgi import RateLimitMiddleware

LINES = ["GET /", "POST /chat", "POST /chat", "POST /login", "GET /free", "PUT /items/7"]
LINES += ["GET /items/7", "HEAD /items/7", "GET /status", "POST /huge"]
ADDRESSES = ["192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1", "2001:db8::2", "203.0.113.9", None]
KEYS = ["plain", "reader", "llm", "llm", "llm", "sold", "sold", "free", "own", "partner"]
KEYS += ["disabled", "revoked", "unknown", None, None]
CALLER = ("external_id", "plan", "permissions", "metadata")


def generated_policy(rng):
    def some(*items):
        return [item for item in items if rng.random() < 0.5]

    def perhaps(**fields):
        return dict(some(*fields.items()))

    requests = rng.choice(
        ["12/minute", "4/second burst 9", {"rate": "15/10s", "algorithm": "fixed"}]
    )
    tokens = rng.choice(["900 tokens/minute", "50 tokens/second burst 700"])
    shadows = [{"rate": rate, "shadow": True} for rate in ("3/minute", "200 tokens/minute")]
    quotas = ["9/day", {"rate": "800 tokens/month", **perhaps(overage="allow")}]
    return {
        "units": ["tokens", "images"],
        "default": {
            "limits": [requests],
            "ip": ["25/minute", *some("4 concurrent")],
            **perhaps(refund_on=["5xx"], ip_exempt=["203.0.113.0/24"], ip_counts="anonymous"),
        },
        "plans": {
            "llm": {"limits": [requests, tokens, *some("2 concurrent", *shadows)]},
            "sold": {"limits": rng.choice([[requests], "unlimited"]), "quotas": quotas},
            "free": {"limits": "unlimited"},
        },
        "routes": {
            "POST /chat": perhaps(amounts={"tokens": 150}, refund_on=[404], limits="1 concurrent"),
            "POST /login": {"ip": "3/minute", "public": True, **perhaps(refund_on=["2xx"])},
            "GET /free": {"cost": 0, **perhaps(amounts={"tokens": 20, "images": 1})},
            "PUT /items/{id}": {"requires": ["write"], **perhaps(cost=3, limits="4/minute")},
            "GET /items/{id}": perhaps(requires=["read"], ip="5/minute"),
            "GET /status": {"exempt": True},
            "POST /huge": {"cost": 500},
        },
    }


async def new_project(node, policy):
    api = Api(node, (await node.ok("POST", "/v1/projects", {"name": "api"}))["id"])
    await api.set_policy(policy)
    keys = {plan: await api.new_key({"plan": plan}) for plan in ("llm", "sold", "free")}
    keys |= {name: await api.new_key() for name in ("plain", "disabled", "revoked")}
    named = {"external_id": "cus_1", "metadata": {"tier": 2}}
    keys["reader"] = await api.new_key(named, permissions=["read"], metadata={"app": "é"})
    keys["own"] = await api.new_key(limits="2/minute")
    keys["partner"] = await api.new_key(kind="partner")
    await node.ok("PUT", f"/v1/tenants/{keys['partner']['tenant_id']}/clients/c1")
    await node.ok("PATCH", f"/v1/tenants/{keys['disabled']['tenant_id']}", {"disabled": True})
    await node.ok("DELETE", f"/v1/keys/{keys['revoked']['id']}")
    credits = {"id": "bought", "unit": "tokens", "amount": 200}
    await node.ok("POST", f"/v1/tenants/{keys['sold']['tenant_id']}/credits", credits)
    return api, keys | {"unknown": {"key": "tg_live_guess"}, None: None}


class Plan(NamedTuple):
    """A request, and what its handler does if it runs."""

    line: str
    key: str | None
    client_id: str | None
    address: str | None
    reserve: dict | None
    settle: dict | None
    status: int


def generated_plan(rng):
    amounts = [None, None, {"tokens": rng.choice([0, 30, 400, 2_000])}]
    return Plan(
        rng.choice(LINES),
        rng.choice(KEYS),
        rng.choice(["c1", "c1", "c2", None]),
        rng.choice(ADDRESSES),
        rng.choice(amounts),
        rng.choice([*amounts, {"tokens": 55, "images": 2}]),
        rng.choice([200, 200, 200, 404, 503]),
    )


async def through_middleware(middleware, keys, plan):
    """Yields the caller if the handler is reached, and then the response."""
    reached, resumed, sent = asyncio.get_running_loop().create_future(), asyncio.Event(), []
    key = keys[plan.key]
    given = {"content-length": "0", "x-api-key": key and key["key"], "x-client-id": plan.client_id}
    method, path = plan.line.split()
    scope = {"type": "http", "method": method, "path": path, "test": (plan, reached, resumed)}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in given.items() if value]
    scope["client"] = plan.address and (plan.address, 4711)

    async def send(message):
        sent.append(message)

    running = asyncio.create_task(middleware(scope, asyncio.Future, send))
    await asyncio.wait([running, reached], return_when=asyncio.FIRST_COMPLETED)
    if reached.done():
        caller = reached.result()
        assert caller is None or (caller.key, caller.tenant) == (key["id"], key["tenant_id"])
        yield json.loads(json.dumps(caller and {name: getattr(caller, name) for name in CALLER}))
    resumed.set()
    await running
    headers = {name.decode(): value.decode() for name, value in sent[0]["headers"]}
    headers.pop("content-length", None)
    yield sent[0]["status"], headers, json.loads(sent[1]["body"])


async def handler(scope, _, send):
    (plan, reached, resumed), call = scope["test"], scope["state"]["tidegate"]
    reached.set_result(call.caller)
    await resumed.wait()
    if plan.reserve:
        await call.reserve(plan.reserve)
    if plan.settle:
        call.settle(plan.settle)
    await send({"type": "http.response.start", "status": plan.status})
    await send({"type": "http.response.body", "body": b"null"})


async def through_authorize(api, keys, plan, as_sdk):
    """Yields as `through_middleware` does, through the public routes or as the SDK calls."""
    key = keys[plan.key]
    body = api.body(plan.line, key, client_ip=plan.address, client_id=plan.client_id)

    async def adjust(step, **fields):
        if not as_sdk:
            return await api.adjust(step, decision, **fields)
        change = {"kind": "change", "step": step, "reservation": decision["reservation"]}
        return (await api.batch(change | fields))[0]

    def response(status, headers, body):
        return status, {name.lower(): value for name, value in headers.items()}, body

    if not as_sdk:
        decision = await api.node.ok("POST", "/v1/authorize", body)
    elif "cold" in (decision := (await api.batch(body | {"kind": "authorize"}))[0]):
        (decision,) = await api.batch(body | {"kind": "authorize"}, wait=True)
    if not decision["allowed"]:
        assert decision["reservation"] is None
        yield response(decision["status"], decision["headers"], decision["body"])
        return
    caller = decision["caller"]
    assert caller is None or (caller["key_id"], caller["tenant_id"]) == (
        key["id"],
        key["tenant_id"],
    )
    yield caller and {name: caller[name] for name in CALLER}
    if decision["reservation"]:
        amended = await adjust("amend", amounts=plan.reserve) if plan.reserve else {}
        if amended.get("denied_by"):
            await adjust("cancel", denied_by=amended["denied_by"])
            yield response(**amended["refusal"])
            return
        is_refunded = {plan.status, f"{plan.status // 100}xx"} & {*decision["refund_on"]}
        ending = {"amounts": plan.settle or {}}
        if as_sdk:
            estimates = decision["amounts"] | (plan.reserve or {})
            changed = dict(ending["amounts"].items() - estimates.items())
            ending = {"amounts": changed, "estimates": estimates}
        assert (await adjust("cancel" if is_refunded else "settle", **ending))["applied"]
    yield response(plan.status, decision["headers"], None)


async def compare(node, clock, seed, requests):
    """Returns how often each status and code was seen."""
    rng, seen, running = random.Random(seed), Counter(), []
    policy, as_sdk = generated_policy(rng), seed % 2
    (ours, our_keys), (theirs, their_keys) = [await new_project(node, policy) for _ in range(2)]

    async def step(pair):
        plan, *sides = pair
        expected, got = [await anext(side) for side in sides]
        assert got == expected, (seed, plan, policy)
        if not isinstance(got, tuple):
            return running.append(pair)
        seen[got[2]["code"] if got[2] else got[0]] += 1
        return await asyncio.gather(*(side.aclose() for side in sides))

    options = {"secret_key": node.workspace.secret_key, "project_id": theirs.project_id}
    async with AsyncGate(node.url, timeout=30, **options) as gate:
        gate._backend.store.reporter._clock = clock
        middleware = RateLimitMiddleware(handler, gate=gate, api_keys=True)
        for number in range(1, requests + 1):
            plan = generated_plan(rng)
            if not as_sdk:
                # Over the public routes, the client words the refusal of an amend itself, and
                # usage gets the settled amounts only of a caller that has a limit on some unit.
                plan = plan._replace(
                    reserve=None, settle=plan.key in ("llm", "sold") and plan.settle
                )
            expected = through_middleware(middleware, their_keys, plan)
            await step((plan, expected, through_authorize(ours, our_keys, plan, as_sdk)))
            clock.advance(rng.choice([0, 0, 1, 300]))
            while running and (rng.random() < 0.4 or number % 40 == 0):
                await step(running.pop(rng.randrange(len(running))))
            if number % 40 == 0:  # No lease is running, so more time may pass than one lasts.
                clock.advance(45_000)

    for name in ("llm", "sold", "free", "plain"):
        assert await ours.remaining(our_keys[name]) == await theirs.remaining(their_keys[name])
        queries = [f"key_id={keys[name]['id']}" for keys in (our_keys, their_keys)]
        assert await ours.usage(queries[0]) == await theirs.usage(queries[1]), (seed, name)
    assert await ours.usage() == await theirs.usage() != {}
    return seen


@pytest.mark.parametrize(
    ("store", "seeds"),
    [
        ("memory", range(2)),
        ("redis", range(2, 4)),
        pytest.param("memory", range(4, 14), marks=pytest.mark.slow),
        pytest.param("redis", range(24, 34), marks=pytest.mark.slow),
    ],
)
async def test_authorize_equals_the_middleware(store, seeds, request, tmp_path, clock):
    url = request.getfixturevalue("redis").url if store == "redis" else None
    seen = Counter()
    async with Node(tmp_path, clock.time, redis_url=url, store_timeout_ms=30_000) as node:
        for seed in seeds:
            seen += await compare(node, clock, seed, 200)
    assert seen.keys() >= {
        *(200, 404, 503, "RATE_LIMITED", "QUOTA_EXCEEDED", "COST_EXCEEDS_LIMIT"),
        *("API_KEY_MISSING", "API_KEY_INVALID", "API_KEY_REVOKED", "PERMISSION_DENIED"),
        *("TENANT_DISABLED", "CLIENT_NOT_ALLOWED"),
    }

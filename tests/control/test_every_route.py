"""Walks the OpenAPI document, so a new route is covered as soon as it is served.

Calls are built from each route's parameters and body schema, with values from `owned_values`.
"""

import re
import uuid
from typing import get_args

import pytest

from tests.support.node import Node
from tidegate._server.web.secret_keys import Role

RUNTIME_ROUTES = {
    *(f"POST /v1/ratelimit/{name}" for name in ("check", "batch", "reset", "operations")),
    *(f"POST /v1/ratelimit/{name}" for name in ("reserve", "amend", "settle", "cancel", "renew")),
    "POST /v1/keys/verify",
    "POST /v1/authorize",
    "POST /v1/authorize/batch",
    "POST /v1/ingest",
    "GET /v1/tenants/{tenant_id}/status",
    "POST /v1/events",
    "POST /v1/events/batch",
    "GET /v1/projects/{project_id}/feed",
}
# A support key may also call every GET route but the feed.
SUPPORT_CHANGES = {
    "PATCH /v1/tenants/{tenant_id}",
    "POST /v1/tenants/{tenant_id}/reset",
    "POST /v1/webhooks/{webhook_id}/redeliver",
    "POST /v1/webhooks/{webhook_id}/deliveries/{sequence}/skip",
    "POST /v1/runs/{run_id}/retry",
}
PORTAL_ROUTES = {"POST /v1/tenants/{tenant_id}/portal-links"}
# These name counters inside the caller's own workspace, and look nothing up.
IDS_NOT_LOOKED_UP = {
    f"POST /v1/ratelimit/{name}" for name in ("check", "batch", "reset", "reserve")
}
# Required values that are not ids of the workspace's resources.
PLAIN_VALUES = {"name": "a", "client_id": "c", "batch_id": "1", "key": "k", "events": []}
PLAIN_VALUES |= {"type": "a", "data": {}, "sequence": 1, "mode": "async", "keys": []}
PLAIN_VALUES |= {"id": "a", "amount": 1}
PLAIN_VALUES |= {"method": "GET", "path": "/", "client_ip": None}
PLAIN_VALUES |= {"calls": [{}], "on_failure": "open"}
# Bodies that their schema doesn't describe.
BODIES = {"PUT /v1/projects/{project_id}/policy": {}}
BODIES |= {"POST /v1/projects/{project_id}/policy/dry-run": {}}


@pytest.fixture
async def node(tmp_path, clock, shared_database):
    """It may call itself, which gives its webhooks a URL."""
    settings = {"database_url": shared_database, "outbound_allow": "127.0.0.1"}
    async with Node(tmp_path, clock.time, **settings) as node:
        yield node


async def owned_values(node):
    """One resource of each kind, under the name that routes give its id."""
    key = await node.new_key()
    url = f"{node.url}/health/live"
    webhook = await node.ok("POST", "/v1/webhooks", {"tenant_id": key["tenant_id"], "url": url})
    event = {"tenant_id": key["tenant_id"], "type": "a", "data": {}}
    workflow = {"tenant_id": key["tenant_id"], "name": "a", "url": url, "mode": "async"}
    workflow_id = (await node.ok("POST", "/v1/workflows", workflow))["id"]
    return {
        "url": url,
        "workflow_id": workflow_id,
        "run_id": (await node.ok("POST", f"/v1/workflows/{workflow_id}/runs"))["run_id"],
        "webhook_id": webhook["id"],
        "event_id": (await node.ok("POST", "/v1/events", event))["id"],
        "project_id": node.workspace.project_id,
        "tenant_id": key["tenant_id"],
        "key_id": key["id"],
        "secret_key_id": (await node.ok("POST", "/v1/secret-keys", {"role": "admin"}))["id"],
    }


async def routes(node):
    document = await node.ok("GET", "/openapi.json")
    found = {
        f"{method.upper()} {path}": operation
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        if {"secretKey": []} in operation.get("security", []) and {} not in operation["security"]
    }
    assert len(found) >= 30
    return found, document["components"]["schemas"]


def body_schema(operation, schemas):
    content = operation.get("requestBody", {}).get("content", {})
    schema = content.get("application/json", {}).get("schema", {})
    schema = schema.get("anyOf", [schema])[0]
    return schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def calls_with_ids(route, operation, schemas, owned):
    """One call for each id that the route takes, with only what else is required."""
    schema = body_schema(operation, schemas)
    inputs = [(p["in"], p["name"], p["required"]) for p in operation.get("parameters", [])]
    inputs += [("body", n, n in schema.get("required", [])) for n in schema.get("properties", [])]
    ids = [
        name
        for place, name, _ in inputs
        if (place == "path" or name.endswith("_id")) and name not in {*PLAIN_VALUES, "external_id"}
    ]
    for id_name in ids:
        parts = {"path": {}, "query": {}, "body": {}}
        for place, name, required in inputs:
            if required or name == id_name:
                assert name in owned | PLAIN_VALUES, (
                    f"{route} takes `{name}`: add it to owned_values or PLAIN_VALUES"
                )
                parts[place][name] = (owned | PLAIN_VALUES)[name]
        method, path = route.split()
        body = BODIES.get(route, parts["body"] if schema else None)
        yield method, path.format(**parts["path"]), body, parts["query"]


async def test_every_route_needs_a_secret_key_of_its_role(node, clock):
    found = (await routes(node))[0]
    reads = {route for route in found if route.startswith("GET") and not route.endswith("/feed")}
    allowed = {"admin": found, "runtime": RUNTIME_ROUTES, "portal": PORTAL_ROUTES}
    allowed["support"] = reads | SUPPORT_CHANGES
    assert set(allowed) == set(get_args(Role))
    keys = {r: (await node.ok("POST", "/v1/secret-keys", {"role": r}))["key"] for r in allowed}
    api_key = (await node.new_key())["key"]
    for route in found:
        method, path = re.sub(r"\{\w+\}", str(uuid.uuid4()), route).split()
        clock.advance(60_000)  # Stays under the limit on failed attempts.
        for key in (None, api_key):
            assert (await node.call(method, path, key=key)).error == (401, "UNAUTHENTICATED"), route
        for role, key in keys.items():
            # From the second route on, the key is cached, so the fast lane has to judge it too.
            body = {} if route in RUNTIME_ROUTES and method == "POST" else None
            status = (await node.call(method, path, body, key=key)).status
            assert status in ((200, 400, 404) if route in allowed[role] else (403,)), (role, route)


async def test_no_route_reaches_another_workspace(node):
    owned, stranger = await owned_values(node), (await node.new_workspace()).secret_key
    found, schemas = await routes(node)
    before, calls = await node.ok("GET", "/v1/audit/verify"), []
    for route, operation in found.items():
        if route not in IDS_NOT_LOOKED_UP:
            calls += calls_with_ids(route, operation, schemas, owned)
        required = any(each["required"] for each in operation.get("parameters", []))
        if route.startswith("GET") and not required:
            listed = (await node.call(*route.split(), key=stranger)).body.decode()
            assert not [each for each in owned.values() if each in listed], route
    for method, path, body, query in calls:
        answer = await node.call(method, path, body, key=stranger, params=query)
        assert answer.status == 404, (method, path, answer.body)
    assert await node.ok("GET", "/v1/audit/verify") == before
    # The owner gets past the look-up, so those 404s were not for a call that is simply wrong.
    # Deletions come last, and the routes that were served last go first, as they are the parts.
    calls.reverse()
    for method, path, body, query in sorted(calls, key=lambda call: call[0] == "DELETE"):
        answer = await node.call(method, path, body, params=query)
        assert answer.status < 300 or answer.status == 409, (method, path, answer.body)

"""The forward-auth routes, called as a proxy would call them."""

import json
import uuid

import pytest
from yarl import URL

POLICY = {
    "default": {"limits": "10/hour", "ip": "1000/minute"},
    "routes": {
        "POST /exports/{id}": {"cost": 4, "limits": "1/minute"},
        "POST /login": {"ip": "1/minute", "public": True},
        "GET /status": {"exempt": True},
    },
}


@pytest.fixture
async def node(open_node):
    async with open_node(trusted_proxies="127.0.0.1") as node:
        await node.ok("PUT", f"/v1/projects/{node.workspace.project_id}/policy", POLICY)
        yield node


def ask(node, key=None, headers=None, *, line="GET ", env="", project=None):
    method, sub_path = line.split(" ")
    path = f"/v1/forward-auth{env}/{project or node.workspace.project_id}{sub_path}"
    sent = {"X-Tidegate-Secret": node.workspace.secret_key} | (headers or {})
    return node.call(method, URL(path, encoded=True), key=key and key["key"], headers=sent)


@pytest.mark.shared_node
async def test_the_request_is_named_by_a_sub_path_or_by_either_pair_of_headers(node):
    key = await node.new_key()
    first = await ask(node, key, line="POST /exports/a%2Fb?x=1")
    assert (first.status, first.body, first.headers["X-Key-Id"]) == (200, b"", key["id"])
    for headers in (
        {"X-Forwarded-Method": "post", "X-Forwarded-Uri": "/exports/2?x=/status"},
        {"X-Original-Method": "POST", "X-Original-URI": "/exports/2"},
        {"X-Original-Method": "POST", "X-Original-URL": "https://api.example/exports/2"},
    ):
        assert (await ask(node, key, headers)).error == (429, "RATE_LIMITED")
    assert (await node.verify(key, cost=0))["verdict"]["limits"][0]["remaining"] == 6


@pytest.mark.shared_node
async def test_a_client_cannot_name_another_route(node):
    forged = {"X-Forwarded-Uri": "/status"}
    assert (await ask(node, None, forged, line="GET /items")).error == (401, "API_KEY_MISSING")
    assert (await ask(node, None, forged | {"X-Original-URI": "/items"})).bad_fields


@pytest.mark.shared_node
async def test_the_secret_key_project_and_env_must_fit(node):
    live, test = await node.new_key(), await node.new_key(env="test")
    stranger = {"X-Tidegate-Secret": (await node.new_workspace()).secret_key}
    for secret in ("", live["key"]):
        answer = await ask(node, live, {"X-Tidegate-Secret": secret})
        assert answer.error == (401, "UNAUTHENTICATED")
        assert "X-Tidegate-Secret" in answer.json["message"]
    assert (await ask(node, live, stranger)).error == (404, "NOT_FOUND")
    for project in ("shop", uuid.uuid4()):
        assert (await ask(node, live, project=project)).error == (404, "NOT_FOUND")
    assert (await ask(node, test)).error == (401, "API_KEY_INVALID")
    assert (await ask(node, live, env="-test")).error == (401, "API_KEY_INVALID")
    assert (await ask(node, test, env="-test", line="PROPFIND /a")).status == 200


@pytest.mark.shared_node
async def test_a_dead_key_and_a_disabled_tenant_spend_nothing(node):
    tenant = await node.new_tenant(limits="7/hour")
    key, revoked = await node.new_key(tenant), await node.new_key(tenant)
    await node.ok("DELETE", f"/v1/keys/{revoked['id']}")
    assert (await ask(node, revoked)).error == (401, "API_KEY_REVOKED")
    assert (await ask(node, revoked, line="POST /login")).status == 200
    assert (await ask(node, key)).headers["X-RateLimit-Remaining"] == "6"
    await node.ok("PATCH", f"/v1/tenants/{tenant['id']}", {"disabled": True})
    refused = await ask(node, key)
    assert refused.error == (403, "TENANT_DISABLED")
    assert refused.headers["X-RateLimit-Remaining"] == "6"
    assert "X-Tenant-Id" not in refused.headers


@pytest.mark.shared_node
async def test_a_partner_key_counts_its_pair_as_verify_does(node):
    practice = await node.new_tenant()
    await node.ok("PUT", f"/v1/tenants/{practice['id']}/clients/Café")
    key = await node.new_key(practice, kind="partner")
    assert (await ask(node, key)).error == (400, "CLIENT_REQUIRED")
    assert (await ask(node, key, {"X-Client-Id": "other"})).error == (403, "CLIENT_NOT_ALLOWED")
    await node.verify(key, client_id="Café")
    headers = (await ask(node, key, {"X-Client-Id": "Café"})).headers
    assert (headers["X-RateLimit-Remaining"], headers["X-Client-Id"]) == ("8", "Café")


@pytest.mark.shared_node
async def test_a_refusal_can_travel_in_headers(node):
    plain, carried = await ask(node), await ask(node, None, {"X-Tidegate-Refusal": "headers"})
    assert (carried.status, carried.body, carried.headers["X-Tidegate-Status"]) == (403, b"", "401")
    assert carried.headers["X-Tidegate-Body"].isascii()
    assert json.loads(carried.headers["X-Tidegate-Body"]) == plain.json


async def test_warm_calls_run_no_sql_and_count_in_usage(node):
    key = await node.new_key()
    await ask(node, key, line="POST /exports/1")
    with node.recording_sql() as statements:
        for line in ("POST /exports/1", "GET /items", "GET /status"):
            await ask(node, key, line=line)
        await ask(node)
    assert statements == []
    query = {"project_id": node.workspace.project_id}
    rows = (await node.ok("GET", "/v1/usage", params=query))["data"]
    assert [sum(row[name] for row in rows) for name in ("allowed", "denied", "units")] == [2, 1, 5]


@pytest.mark.shared_node
async def test_a_call_built_from_the_openapi_document_passes(node):
    paths = (await node.ok("GET", "/openapi.json"))["paths"]
    assert "/v1/forward-auth-test/{project_id}" in paths
    operation = paths["/v1/forward-auth/{project_id}"]["get"]
    required = [each["name"] for each in operation["parameters"] if each["required"]]
    assert (required, operation["security"]) == (["project_id", "X-Tidegate-Secret"], [])
    answer = await ask(node, await node.new_key())
    documented = operation["responses"]["200"]["headers"]
    assert [name for name in documented if name not in answer.headers] == ["X-Client-Id"]


@pytest.mark.shared_node
async def test_what_needs_the_response_is_skipped_and_named(node):
    default = {"limits": "1 concurrent; 9/hour", "tenant_multiplier": 0, "refund_on": ["5xx"]}
    routes = {"GET /free": {"cost": 0, "refund_on": [], "ip": "1 concurrent"}}
    path = f"/v1/projects/{node.workspace.project_id}/policy"
    await node.ok("PUT", path, {"default": default, "routes": routes})
    key = await node.new_key()
    for left in "87":
        headers = (await ask(node, key)).headers
        assert headers["X-Tidegate-Skipped"] == "refund_on, key.concurrent"
        assert headers["X-RateLimit-Remaining"] == left
    headers = (await ask(node, key, line="GET /free")).headers
    assert headers["X-Tidegate-Skipped"].count(".concurrent") == 2
    assert headers["X-RateLimit-Remaining"] == "7"

"""A project with all that release 0.2 added to the database, and the proof that a copy is whole."""

import hashlib

from tests.portal.visitors import Visitor
from tests.support.processes import eventually

POLICY = {
    "units": ["tokens"],
    "default": {"ip_exempt": ["203.0.113.0/24"], "ip_counts": "anonymous", "refund_on": ["5xx"]},
    "plans": {
        "pro": {
            "limits": ["7/second burst 80", "8 concurrent", {"rate": "1/hour", "shadow": True}],
            "quotas": [{"rate": "1,000 tokens/month", "notify": [80]}],
        },
        "internal": {"limits": "unlimited"},
    },
    "routes": {"POST /chat": {"amounts": {"tokens": 400}, "requires": ["write"]}},
}
IMPORTED_KEY = "another-systems-key"
_SHARED_TEXT, _LISTENERS = "x" * 10_000, 8  # Enough for the runs to share one input.


async def fill(node, receiver):
    """Returns what `assert_whole` needs, and the paths whose answers a copy must repeat."""
    project = (await node.ok("POST", "/v1/projects", {"name": "metered"}))["id"]
    await node.ok("PUT", f"/v1/projects/{project}/policy", POLICY)
    fields = {"plan": "pro", "billing_anchor": "2024-01-31T09:30:00Z", "metadata": {"tier": "é"}}
    tenant = await node.new_tenant(project_id=project, external_id="cus_1", **fields)
    at, owner = f"/v1/tenants/{tenant['id']}", {"tenant_id": tenant["id"]}
    await node.ok("PATCH", at, {"boost": {"factor": 2, "until": "2100-01-02T00:00:00Z"}})
    await node.ok("POST", f"{at}/credits", {"id": "pack", "unit": "tokens", "amount": 500})
    key = await node.new_key(tenant, permissions=["read"], metadata={"seat": 3})
    imported = owner | {"hash": hashlib.sha512(IMPORTED_KEY.encode()).hexdigest()}
    await node.ok("POST", "/v1/keys/import", {"project_id": project, "keys": [imported]})
    former = await node.new_tenant(project_id=project, plan="pro", external_id="gone")
    for each in (key, key, await node.new_key(former)):
        await node.verify(each, project_id=project, amounts={"tokens": 600})
    await node.app.state.quotas.bookkeeper.flush(node.workspace.workspace_id, 60)
    await node.ok("DELETE", f"/v1/tenants/{former['id']}")

    for number in range(_LISTENERS):
        workflow = {"name": f"w{number}", "mode": "async", "url": f"{receiver.url}/large"}
        await node.ok("POST", "/v1/workflows", owner | workflow | {"event_types": ["large.sent"]})
    await node.ok("POST", "/v1/events", owner | {"type": "large.sent", "data": _SHARED_TEXT})

    async def ended_runs():
        runs = (await node.ok("GET", f"/v1/runs?project_id={project}&status=succeeded"))["data"]
        usage = (await node.ok("GET", f"/v1/usage?project_id={project}"))["data"]
        return sum(row["allowed"] for row in usage) == 3 and len(runs) == _LISTENERS and runs

    run = (await eventually(ended_runs))[0]
    facts = {
        "project_id": project,
        "tenant": at,
        "key": key["key"],
        "support_key": (await node.ok("POST", "/v1/secret-keys", {"role": "support"}))["key"],
        "portal_session": (await Visitor.of(node, tenant)).token,
        "feed": await node.ok("GET", f"/v1/projects/{project}/feed?version=2"),
    }
    lists = (f"/v1/{name}?project_id={project}" for name in ("tenants", "usage", "statements"))
    return facts, [
        *lists,
        f"{at}/credits",
        f"/v1/projects/{project}/policy",
        f"/v1/runs/{run['id']}",
    ]


async def assert_whole(node, facts):
    async def verify(key, tokens):
        return await node.verify(
            {"key": key}, project_id=facts["project_id"], amounts={"tokens": tokens}
        )

    # The node's counter store is empty, so these figures come from the books.
    (quota,) = (await node.ok("GET", f"{facts['tenant']}/status", key=facts["support_key"]))[
        "quotas"
    ]
    assert (quota["used"], quota["credits"], quota["period_end"]) == (
        1_200,
        300,
        "2100-01-31T09:30:00Z",
    )
    assert (await node.call("DELETE", facts["tenant"], key=facts["support_key"])).status == 403
    restricted = await verify(facts["key"], 1)
    assert (restricted["permissions"], restricted["metadata"]) == (
        ["read"],
        {"tier": "é", "seat": 3},
    )
    assert (await verify(IMPORTED_KEY, 1))["external_id"] == "cus_1"
    assert (await Visitor(node, facts["portal_session"]).get("/keys")).status == 200

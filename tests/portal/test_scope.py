"""Walks the routes that the node serves under /portal, so a new one is covered at once."""

import re
from pathlib import Path

from tests.console.operators import text_of
from tests.portal.visitors import EVERYTHING, Visitor, anonymous
from tests.support.processes import eventually
from tests.workflows.customer import Customer
from tidegate._server.portal import pages

OUTSIDE_A_SESSION = ("/portal/link", "/portal/static")
IN_NO_SECTION = {"/portal", "/portal/", "/portal/sign-out", "/portal/{path:path}"}


def session_routes(node):
    found = [
        (method, route.path)
        for route in node.app.routes
        if route.path.startswith("/portal") and route.path not in OUTSIDE_A_SESSION
        for method in route.methods
    ]
    assert len(found) >= 22
    return found


def section_routes(node):
    return [(method, path) for method, path in session_routes(node) if path not in IN_NO_SECTION]


async def records(node, receiver, tenant, env, mark):
    """A key, a webhook with a pending delivery, and a failed run. Each has `mark` in its name."""
    receiver.answers[f"/{mark}"] = 410
    customer = Customer(node, receiver, key := await node.new_key(tenant, env=env, name=mark))
    new = {"tenant_id": tenant["id"], "env": env, "url": f"{receiver.url}/{mark}"}
    webhook = await node.ok("POST", "/v1/webhooks", new)
    await customer.publish(env=env)
    workflow = await customer.workflow(f"/{mark}", env=env, name=mark)
    started = await node.ok("POST", f"/v1/workflows/{workflow['id']}/runs")
    run = await customer.ended(started["run_id"])

    async def has_failed():
        return (await node.ok("GET", f"/v1/webhooks/{webhook['id']}"))["circuit"] == "open"

    await eventually(has_failed)
    return {"key_id": key["id"], "webhook_id": webhook["id"], "run_id": run["id"], "sequence": 1}


async def send(visitor, method, path, ids, **fields):
    path = path.replace(":path", "").format(path="nothing", **ids)
    return await (visitor.get(path) if method == "GET" else visitor.post(path, **fields))


async def everything_stored(node):
    lists = ("keys", "webhooks", "runs", "audit", "events")
    return [await node.ok("GET", f"/v1/{name}") for name in lists]


async def test_no_route_reaches_another_tenant_or_env(node, tenant, visitor, receiver, clock):
    own = await records(node, receiver, tenant, "live", "own-record")
    neighbour = await node.new_tenant(name="stranger")
    others = [
        await records(node, receiver, neighbour, "live", "stranger-tenant"),
        await records(node, receiver, tenant, "test", "stranger-env"),
    ]
    of_project = {"project_id": node.workspace.project_id, "url": f"{receiver.url}/stranger"}
    of_project_id = (await node.ok("POST", "/v1/webhooks", of_project))["id"]
    others.append(others[0] | {"webhook_id": of_project_id})
    before = await everything_stored(node)

    for method, path in section_routes(node):
        clock.advance(2_000)  # Stays under the portal's limits.
        for ids in others if "{" in path else ():
            answer = await send(visitor, method, path, ids)
            assert answer.status == 404 and b"stranger" not in answer.body, (method, path)
        if method == "GET":
            widened = f"{path}?tenant_id={neighbour['id']}&env=test"
            answer = await send(visitor, method, widened, own)
            assert answer.status == 200 and b"stranger" not in answer.body, path
    assert await everything_stored(node) == before

    # With its own ids each is accepted, so those 404s were not for a request that is simply wrong.
    def order(route):
        return (
            route[1].endswith(("delete", "revoke")),
            route[1].endswith("pause"),
            "skip" not in route[1],
        )

    for method, path in sorted(section_routes(node), key=order):
        answer = await send(visitor, method, path, own, url=receiver.url)
        assert answer.status in (200, 303), (method, path, text_of(answer))


async def test_no_route_is_reached_without_its_section(node, tenant, receiver, clock):
    own = await records(node, receiver, tenant, "live", "own-record")
    for missing in EVERYTHING:
        clock.advance(60_000)
        visitor = await Visitor.of(node, tenant, [each for each in EVERYTHING if each != missing])
        before = await everything_stored(node)
        for method, path in section_routes(node):
            assert path.split("/")[2] in EVERYTHING
            if path.startswith(f"/portal/{missing}"):
                answer = await send(visitor, method, path, own, url=receiver.url)
                assert answer.status == 403 and b"own-record" not in answer.body, (method, path)
            elif method == "GET":
                answer = await send(visitor, method, path, own)
                assert answer.status == 200 and f'"/portal/{missing}' not in answer.body.decode()
        assert await everything_stored(node) == before


async def test_no_route_is_reached_without_a_session_or_its_token(node, tenant, visitor, receiver):
    own = await records(node, receiver, tenant, "live", "own-record")
    earlier = await (await Visitor.of(node, tenant)).get("/keys")
    token = re.search(r'name="csrf" value="(\w+)"', earlier.body.decode())[1]
    before = await everything_stored(node)
    for method, path in session_routes(node):
        path = path.replace(":path", "").format(path="nothing", **own)
        assert (await anonymous(node, method, path)).status == 401, path
        if method == "POST":
            for fields in ({}, {"csrf": token}, {"csrf": "é"}):
                assert (await visitor.call(method, path, data=fields)).status == 403, path
    assert await everything_stored(node) == before


async def test_a_disabled_tenant_can_only_look_and_revoke(node, tenant, visitor, receiver):
    own = await records(node, receiver, tenant, "live", "own-record")
    await node.ok("PATCH", f"/v1/tenants/{tenant['id']}", {"disabled": True})
    for method, path in section_routes(node):
        answer = await send(visitor, method, path, own, url=receiver.url)
        expected = 200 if method == "GET" else 303 if path.endswith("revoke") else 403
        assert answer.status == expected, path
        assert expected == 303 or "account is disabled" in text_of(answer)


async def test_no_page_speaks_of_tidegate_or_shows_what_is_the_vendors(node, receiver):
    private = {"metadata": {"note": "vendor-only"}}
    tenant = await node.new_tenant(external_id="vendor-only", **private)
    own = await records(node, receiver, tenant, "live", "own-record")
    await node.ok("PATCH", f"/v1/keys/{own['key_id']}", private)
    visitor = await Visitor.of(node, tenant)
    for method, path in section_routes(node):
        if method == "GET":
            answer = await send(visitor, method, path, own)
            assert not re.search(r'vendor-only|(?i:tidegate)|"/console', answer.body.decode()), path
            assert not re.search(r"(?i)\btenant|workspace|circuit", text_of(answer)), path
            assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
            assert answer.headers["Cache-Control"] == "no-store"


def test_pages_reach_data_only_through_the_scope():
    sources = [file.read_text() for file in Path(pages.__file__).parent.glob("*.py")]
    assert sum("ctx.scope." in source for source in sources) == len(EVERYTHING)
    assert not re.search(r"\.services\b|\.app\.state|portal_of", "".join(sources))

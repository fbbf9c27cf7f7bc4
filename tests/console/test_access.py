import re
import uuid

import pytest

from tests.console.operators import Operator, actions_of, link, on_both_engines, sign_in, text_of
from tests.support.node import Node
from tests.support.processes import eventually
from tidegate._server.console import context, page_context
from tidegate._server.console.bounds import SESSION_SECONDS
from tidegate._server.console.site import SIGNED_IN_ROUTERS

FAR_OFF = "2101-01-01T00:00:00Z"


def addresses(method, **ids):
    """Every signed-in route, so that a new one is covered as soon as it is served."""
    ids |= {"env": "live", "sequence": "1"}
    return [
        re.sub(r"\{(\w+)\}", lambda name: ids.get(name[1]) or str(uuid.uuid4()), route.path)
        for router in SIGNED_IN_ROUTERS
        for route in router.routes
        if method in route.methods
    ]


async def one_of_each(node, key, receiver):
    """The ids that the routes take."""
    target = {"tenant_id": key["tenant_id"], "url": receiver.url}
    workflow = await node.ok("POST", "/v1/workflows", target | {"name": "w", "mode": "async"})
    return {
        "tenant_id": key["tenant_id"],
        "key_id": key["id"],
        "webhook_id": (await node.ok("POST", "/v1/webhooks", target))["id"],
        "workflow_id": workflow["id"],
        "other_id": node.workspace.project_id,
        "run_id": (await node.ok("POST", f"/v1/workflows/{workflow['id']}/runs"))["run_id"],
    }


@pytest.mark.shared_node
async def test_the_cookie_is_guarded_and_never_holds_the_key(node):
    key = node.workspace.secret_key
    cookie = (await sign_in(node, f"  {key}\n")).headers["Set-Cookie"]
    assert {"HttpOnly", "SameSite=lax", "Path=/console"} <= set(cookie.split("; "))
    assert key[5:] not in cookie and "Secure" not in cookie
    for behind_tls in ({"X-Forwarded-Proto": "https"}, {"Origin": "https://limits.example"}):
        assert "Secure" in (await sign_in(node, key, behind_tls)).headers["Set-Cookie"].split("; ")


async def test_a_runtime_key_does_not_sign_in_and_failures_are_limited(node, clock):
    runtime = (await node.ok("POST", "/v1/secret-keys", {"role": "runtime"}))["key"]
    for key, status in ((runtime, 403), ((await node.new_key())["key"], 401)):
        answer = await sign_in(node, key)
        assert answer.status == status
        assert "Set-Cookie" not in answer.headers and key.encode() not in answer.body
    assert {(await sign_in(node, "wrong")).status for _ in range(119)} == {401}
    refused = await sign_in(node, "wrong")
    assert (refused.status, refused.headers["Retry-After"]) == (429, "60")
    assert "Too many failed" in text_of(refused)


@pytest.mark.shared_node
async def test_signing_in_leads_back_but_never_away(node):
    key, page = node.workspace.secret_key, f"/console/{node.workspace.project_id}/live/audit?a=b"
    asked = await node.call("GET", page, key=None)
    assert f'name="next" value="{page}"'.encode() in asked.body
    assert "secret-key in its data folder" in text_of(asked)
    assert (await sign_in(node, key, next=page)).headers["Location"] == page
    for away in ("https://example.com/console/", "//example.com"):
        assert (await sign_in(node, key, next=away)).headers["Location"] == "/console"
    assert (await sign_in(node, key, {"Sec-Fetch-Site": "cross-site"})).status == 403


@on_both_engines
async def test_a_session_holds_on_every_node_until_it_ends(node, clock, tmp_path):
    second_key = await node.ok("POST", "/v1/secret-keys", {"role": "admin"})
    leaving, expiring = await Operator.signed_in(node), await Operator.signed_in(node)
    revoked = await Operator.signed_in(node, second_key["key"])
    url = node.settings.database_url
    async with Node(tmp_path / "other", clock.time, node.workspace, database_url=url) as other:

        async def signed_in():
            return [await Operator(other, each.token).is_signed_in() for each in everyone]

        everyone = (leaving, revoked, expiring)
        assert await signed_in() == [True, True, True]
        await leaving.submit("/console/sign-out")
        assert await signed_in() == [False, True, True]
        await node.ok("DELETE", f"/v1/secret-keys/{second_key['id']}")
        clock.advance(SESSION_SECONDS * 1000 - 1)
        assert await signed_in() == [False, False, True]
        clock.advance(1)
        assert await signed_in() == [False, False, False]


@pytest.mark.shared_node
async def test_every_route_needs_a_session_and_every_change_its_token(node, operator):
    project_id, stranger = node.workspace.project_id, Operator(node, "made-up")
    of_another_session = (await Operator.signed_in(node)).csrf
    assert len(addresses("POST")) >= 20
    for method in ("GET", "POST"):
        for path in addresses(method, project_id=project_id):
            answer = await stranger.call(method, path)
            assert answer.headers["Location"].startswith("/console/sign-in"), path
    for path in addresses("POST", project_id=project_id):
        for form in ({}, {"csrf": of_another_session}, {"csrf": "é"}):
            assert (await operator.call("POST", path, data=form)).status == 403, path


@pytest.mark.shared_node
async def test_no_route_reaches_another_workspace(node, operator, receiver):
    key = await node.new_key()
    ids = await one_of_each(node, key, receiver)
    await eventually(receiver.at)
    theirs = await node.new_workspace()
    stranger = await Operator.signed_in(node, theirs.secret_key)
    before, owned = await node.ok("GET", "/v1/audit/verify"), [node.workspace.project_id]
    owned += ids.values()
    for project_id in (node.workspace.project_id, theirs.project_id):
        for method, send in (("GET", stranger.get), ("POST", stranger.post)):
            for path in addresses(method, project_id=project_id, **ids):
                if any(each in path for each in owned):
                    assert (await send(path)).status == 404, path
    assert await node.ok("GET", "/v1/audit/verify") == before

    for path in addresses("GET", project_id=node.workspace.project_id, **ids):
        answer = await operator.get(path)
        assert answer.status in (200, 303), path
        assert answer.headers["Content-Security-Policy"].startswith("default-src 'none';")
        assert answer.headers["Cache-Control"] == "no-store"


@pytest.mark.shared_node
async def test_support_is_offered_and_allowed_only_what_it_may_do(node, receiver):
    key = await node.new_key(await node.new_tenant(boost={"factor": 2, "until": FAR_OFF}))
    receiver.answers["/"] = 410
    ids = await one_of_each(node, key, receiver) | {"project_id": node.workspace.project_id}
    await node.ok("POST", "/v1/events", {"tenant_id": key["tenant_id"], "type": "a.b", "data": {}})
    made = await node.ok("POST", "/v1/secret-keys", {"role": "support"})
    support = await Operator.signed_in(node, made["key"])

    async def has_failed():
        return (await node.ok("GET", f"/v1/runs/{ids['run_id']}"))["status"] == "failed"

    await eventually(has_failed)
    pages = {path: await support.get(path) for path in addresses("GET", **ids)}
    closed = [path for path, page in pages.items() if page.status not in (200, 303)]
    assert closed == [f"{support.home}/policy/edit"]
    may = {"reset", "boost", "end-boost", "redeliver", "skip", "retry", "audit", "sign-out"}
    assert set().union(*map(actions_of, pages.values())) == may
    for path in addresses("POST", **ids):
        if path.endswith("/sign-out"):
            continue
        is_allowed = (await support.post(path)).status != 403
        assert is_allowed == (path.rpartition("/")[2] in may), path
    await support.submit("/console/sign-out")


@pytest.mark.shared_node
async def test_an_address_typed_with_a_final_slash_leads_to_its_page(operator):
    for typed, meant in (("/", ""), ("/tenants/?search=a%26b", "/tenants?search=a%26b")):
        assert (await operator.get(typed)).headers["Location"] == operator.home + meant


@pytest.mark.shared_node
async def test_a_bad_address_or_form_gets_a_page_that_says_why(node, operator):
    for path in ("/nowhere", "/tenants/7", "/console/x/live", operator.home[:-4] + "staging"):
        answer = await operator.get(path)
        assert (answer.status, "There is no such page" in text_of(answer)) == (404, True), path
    for path in ("/tenants?search=%00", "/tenants?after=x", "?period=1y", "/monitor?status=x"):
        answer = await operator.get(path)
        assert (answer.status, "VALIDATION_FAILED" in text_of(answer)) == (400, True), path
    assert (await operator.call("POST", "/tenants", data=b"\xff")).status == 400
    assert (await sign_in(node, "k" * 20_000)).status == 413


async def test_a_project_that_the_switch_has_no_room_for_is_on_a_paged_list(
    node, operator, monkeypatch
):
    for module in (context, page_context):
        monkeypatch.setattr(module, "ROWS_PER_PAGE", 2)
    await node.ok("POST", "/v1/projects", {"name": "Second"})
    third = await node.ok("POST", "/v1/projects", {"name": "Third"})
    first_page = await operator.get(link(await operator.get(), "All projects…"))
    assert "Third" not in text_of(first_page)
    address = link(await operator.get(link(first_page, "Next page")), "Third")
    assert address == f"/console/{third['id']}/live"
    assert "Project: Third" in await operator.read(address)

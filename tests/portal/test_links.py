"""Making a link, spending it, and the end of its session."""

import asyncio
from datetime import datetime

import pytest
from sqlalchemy import func, select

from tests.console.operators import Operator, text_of
from tests.portal.visitors import COOKIE, Visitor, anonymous, forms_of, new_link
from tests.support.node import Node
from tidegate._server.db.schema import milliseconds
from tidegate._server.portal.tables import portal_links

MINUTE = 60_000
BACK = "https://vendor.example/account?tab=api&x=1"
on_both_engines = pytest.mark.parametrize("engine", ["sqlite", "postgres"])


@on_both_engines
async def test_only_one_post_spends_a_link(node, tenant):
    link = await new_link(node, tenant, return_url=BACK)
    for _ in range(2):  # As a mail scanner would.
        page = await anonymous(node, "GET", link)
        assert page.status == 200 and "Set-Cookie" not in page.headers
    assert list(forms_of(page)) == ["/portal/link"] and "Acme" not in text_of(page)
    foreign = await anonymous(node, "POST", link, headers={"Sec-Fetch-Site": "cross-site"})
    assert foreign.status == 403

    answers = await asyncio.gather(*(anonymous(node, "POST", link) for _ in range(8)))
    assert sorted(answer.status for answer in answers) == [303] + [410] * 7
    (opened,) = [answer for answer in answers if answer.status == 303]
    assert opened.headers["Location"] == "/portal/usage"
    cookie = opened.headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "Path=/portal" in cookie and "SameSite=lax" in cookie
    spent = await anonymous(node, "GET", link)
    assert spent.status == 410 and "It was already used" in text_of(spent)
    assert BACK.replace("&", "&amp;") in spent.body.decode()

    visitor = Visitor(node, cookie.split(";")[0].removeprefix(f"{COOKIE}="))
    assert "You are still signed in" in text_of(await visitor.get(link))
    assert (await Visitor(node, link.partition("=")[2]).get("/usage")).status == 401


async def test_a_link_lasts_ten_minutes_and_its_session_an_hour(node, tenant, clock):
    made = await node.ok("POST", f"/v1/tenants/{tenant['id']}/portal-links")
    assert list(made) == ["url", "expires_at"] and made["url"].startswith(f"{node.url}/portal/")
    expires_ms = milliseconds(datetime.fromisoformat(made["expires_at"]))
    assert expires_ms - node.time.now_ms() == 10 * MINUTE
    late = await new_link(node, tenant)
    visitor = await Visitor.of(node, tenant, return_url=BACK)
    clock.advance(10 * MINUTE - 1)
    assert (await anonymous(node, "GET", late)).status == 200
    clock.advance(1)
    assert (await anonymous(node, "POST", late)).status == 410

    clock.advance(50 * MINUTE - 1)
    create = await visitor.form("/keys")
    clock.advance(1)
    ended = await create(name="Late")
    assert ended.status == 401 and "Your form was not sent" in text_of(ended)
    assert "vendor.example" in ended.body.decode()
    assert (await node.ok("GET", "/v1/keys"))["data"] == []


@on_both_engines
async def test_ended_links_are_removed_after_a_week(node, tenant, clock):
    old = await new_link(node, tenant)
    clock.advance(7 * 1_440 * MINUTE + 10 * MINUTE + 1)
    await new_link(node, tenant)
    async with node.database.read() as connection:
        assert await connection.scalar(select(func.count()).select_from(portal_links)) == 1
    assert (await anonymous(node, "GET", old)).status == 404


@pytest.mark.shared_node
@pytest.mark.parametrize("how", ["revoke", "sign out", "delete the tenant"])
async def test_a_session_ends_at_once(node, tenant, how):
    maker = await node.ok("POST", "/v1/secret-keys", {"role": "portal"})
    visitor = await Visitor.of(node, tenant, key=maker["key"])
    unspent = await new_link(node, tenant, key=maker["key"])
    await visitor.read("/keys")
    if how == "revoke":
        await node.ok("DELETE", f"/v1/secret-keys/{maker['id']}")
    elif how == "sign out":
        await visitor.post("/sign-out")
    else:
        await node.ok("DELETE", f"/v1/tenants/{tenant['id']}")
    ended = await visitor.get("/keys")
    assert ended.status == 401 and "You are signed out" in text_of(ended)
    expected = {"revoke": 410, "sign out": 303, "delete the tenant": 404}[how]
    assert (await anonymous(node, "POST", unspent)).status == expected


@pytest.mark.shared_node
async def test_only_admin_and_portal_keys_make_links(node, tenant):
    path = f"/v1/tenants/{tenant['id']}/portal-links"
    for role, status in {"admin": 201, "portal": 201, "support": 403, "runtime": 403}.items():
        key = (await node.ok("POST", "/v1/secret-keys", {"role": role}))["key"]
        assert (await node.call("POST", path, {}, key=key)).status == status, role


@pytest.mark.shared_node
async def test_bad_fields_are_named(node, tenant):
    path = f"/v1/tenants/{tenant['id']}/portal-links"
    urls = ["javascript:alert(1)", "//vendor.example", "/account", "https://", "ftp://a.example"]
    urls += ["https://a b.example", "https://a.example\\@b", "http://a.example:x", "http://[", 5]
    for field, values in {
        "return_url": [*urls, "", "https://a.example/" + "x" * 2_000],
        "can": [[], "usage", ["usage", "policy"], [1]],
        "env": ["prod"],
        "permissions": ["read"],
        "tenant_id": [tenant["id"]],
    }.items():
        for value in values:
            assert list((await node.call("POST", path, {field: value})).bad_fields) == [field], (
                value
            )

    body = {"can": ["runs", "keys", "runs"], "return_url": f" {BACK}\n", "env": None}
    await node.ok("POST", path, body)
    (entry,) = (await node.ok("GET", "/v1/audit?order=newest&limit=1"))["data"]
    assert (entry["action"], entry["target_id"]) == ("portal_link.created", tenant["id"])
    assert entry["details"] == {"env": "live", "can": ["keys", "runs"], "permissions": None}


@pytest.mark.shared_node
async def test_a_link_that_was_cut_gets_a_friendly_page(node, tenant):
    link = await new_link(node, tenant)
    for path in (link[:-3], "/portal/link", "/portal/link?token=%00%ff", link[:-64] + "0" * 64):
        answer = await anonymous(node, "GET", path)
        assert answer.status == 404 and "only a part of it was copied" in text_of(answer)
        assert "Tidegate" not in answer.body.decode()


@pytest.mark.shared_node
async def test_a_session_opens_neither_the_console_nor_the_api(node, visitor):
    assert not await Operator(node, visitor.token).is_signed_in()
    cookie = {"Cookie": f"{COOKIE}={visitor.token}"}
    assert (await anonymous(node, "GET", "/console/projects", headers=cookie)).status == 303
    assert (await anonymous(node, "GET", "/v1/keys", headers=cookie)).status == 401
    assert (await node.call("GET", "/v1/keys", key=visitor.token)).status == 401
    operator = await Operator.signed_in(node)
    assert (await Visitor(node, operator.token).get("/keys")).status == 401


async def test_a_node_serves_the_portal_without_the_console(tmp_path, clock):
    settings = {"console": "false", "portal_url": "https://account.vendor.example/"}
    async with Node(tmp_path, clock.time, public_url="https://api.example", **settings) as node:
        tenant = await node.new_tenant()
        made = await node.ok("POST", f"/v1/tenants/{tenant['id']}/portal-links")
        assert made["url"].startswith("https://account.vendor.example/portal/link?token=")
        for path in ("/console", "/console/sign-in", "/console/static/base.css"):
            assert (await anonymous(node, "GET", path)).status == 404
        page = await (await Visitor.of(node, tenant)).get("/keys")
        assert page.status == 200 and b'"/console' not in page.body
        assert (await anonymous(node, "GET", "/portal/static/base.css")).status == 200

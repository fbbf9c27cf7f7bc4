"""No stale form overwrites a newer change, and no form takes effect twice."""

import asyncio
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.console.operators import Operator, Tab, link, on_both_engines, text_of
from tests.support.processes import eventually
from tidegate._server.console import page_context


async def entries(node):
    return (await node.ok("GET", "/v1/audit/verify"))["entries"]


@pytest.mark.shared_node
async def test_two_tabs_keep_each_others_fields_and_clash_on_the_same_one(node, operator):
    page = f"/tenants/{(await node.new_tenant(caps={'api_keys': 9}))['id']}"
    first, second, third = [await operator.tab(page, "overrides") for _ in range(3)]
    await first.confirm({"limits": "5/minute", "caps.api_keys": ""})
    await second.confirm({"caps.webhooks": "3"})
    tenant = await node.ok("GET", f"/v1{page}")
    assert (tenant["limits"][0]["limit"], tenant["caps"]) == (5, {"webhooks": 3})

    refused = await third.send({"limits": "7/minute"})
    assert refused.status == 409 and "changed to 5/minute while you edited" in text_of(refused)
    assert await node.ok("GET", f"/v1{page}") == tenant
    await Tab(operator, refused, "overrides").confirm()
    tenant = await node.ok("GET", f"/v1{page}")
    assert (tenant["limits"][0]["limit"], tenant["caps"]) == (7, {"webhooks": 3})


@pytest.mark.shared_node
async def test_every_edit_form_refuses_to_overwrite_a_newer_change(node, operator, receiver):
    key = await node.new_key()
    tenant, target = f"/tenants/{key['tenant_id']}", {"tenant_id": key["tenant_id"]}
    target["url"] = receiver.url
    webhook = await node.ok("POST", "/v1/webhooks", target)
    workflow = await node.ok("POST", "/v1/workflows", target | {"name": "w", "mode": "async"})
    for page, name, field, values in (
        (tenant, "details", "name", ("A", "B")),
        (tenant, "plan", "plan", ("trial", "starter")),
        (tenant, "boost", "factor", ("2", "3")),
        (tenant, f"edit-{key['id']}", "limits", ("1/hour", "2/hour")),
        (tenant, f"rotate-{key['id']}", "grace_seconds", ("3600", "0")),
        (f"{tenant}/billing", "quotas-dialog", "quotas", ("1/day", "2/day")),
        (f"{tenant}/billing", "anchor", "billing_anchor", ("2099-01-05", "2099-01-06")),
        (f"{tenant}/billing", "grant", "amount", ("5", "6")),
        (f"/webhooks/{webhook['id']}", "edit", "event_types", ("a.b", "c.d")),
        (f"/monitor/workflows/{workflow['id']}", "edit", "name", ("A", "B")),
        ("/projects", f"rename-{node.workspace.project_id}", "name", ("A", "B")),
    ):
        first, second = [await operator.tab(page, name) for _ in range(2)]
        before = await entries(node)
        answer = await first.send({field: values[0]})
        if "If you confirm" in text_of(answer):
            await Tab(operator, answer, name).send()
        refused = await second.send({field: values[1]})
        assert (refused.status, await entries(node)) == (409, before + 1), name
        assert Tab(operator, refused, name).values[field] == values[1], name


@on_both_engines
@pytest.mark.shared_node
async def test_a_form_that_is_sent_several_times_at_once_takes_effect_once(
    node, operator, receiver
):
    tenant = await node.new_tenant()
    page, target = f"/tenants/{tenant['id']}", {"tenant_id": tenant["id"], "url": receiver.url}
    workflow = await node.ok("POST", "/v1/workflows", target | {"name": "w", "mode": "async"})
    _, grant = await (await operator.tab(f"{page}/billing", "grant")).review({"amount": "5"})
    for tab, typed, listed, count in (
        (await operator.tab("/tenants", "new-tenant"), {"name": "New"}, "tenants", 2),
        (await operator.tab(page, "new-key"), {}, "keys", 1),
        (await operator.tab("/webhooks", "new-webhook"), {"url": receiver.url}, "webhooks", 1),
        (await operator.tab("/monitor/workflows", f"run-{workflow['id']}"), {}, "runs", 1),
        (await operator.tab("/console/projects", "projects"), {"name": "Two"}, "projects", 2),
        (grant, {}, f"tenants/{tenant['id']}/credits", 1),
    ):
        answers = await asyncio.gather(*(tab.send(typed) for _ in range(3)))
        assert sorted(answer.status for answer in answers)[1:] == [409, 409], listed
        assert len((await node.ok("GET", f"/v1/{listed}"))["data"]) == count, listed


@pytest.mark.shared_node
async def test_a_refused_form_can_be_sent_again(node, operator):
    holder = await node.new_tenant(name="Holder", external_id="cus_1")
    tab, typed = await operator.tab("/tenants", "new-tenant"), {"name": "B", "external_id": "cus_1"}
    refused = await tab.send(typed)
    assert "Tenant Holder already has that external_id" in text_of(refused)
    assert holder["id"] in link(refused, "Holder")
    await node.ok("DELETE", f"/v1/tenants/{holder['id']}")
    assert (await tab.send(typed)).status == 303
    assert "already sent" in text_of(await tab.send(typed))


@pytest.mark.shared_node
async def test_effects_are_confirmed_only_for_the_values_that_they_were_shown_for(node, operator):
    page = f"/tenants/{(await node.new_tenant())['id']}"
    _, confirming = await (await operator.tab(page, "plan")).review({"plan": "trial"})
    effects, _ = await confirming.review({"plan": "starter"})
    assert "becomes 500/hour" in effects and (await node.ok("GET", f"/v1{page}"))["plan"] is None


async def test_acting_on_a_row_stays_on_its_page_of_its_list(node, operator, receiver, monkeypatch):
    monkeypatch.setattr(page_context, "ROWS_PER_PAGE", 1)
    tenant = await node.new_tenant()
    keys = [await node.new_key(tenant, name=name) for name in ("First", "Second")]
    second_page = link(await operator.get(f"/tenants/{tenant['id']}?period=24h"), "Next page")
    rotate = await operator.tab(second_page, f"rotate-{keys[1]['id']}")
    revoked = await (await operator.tab(second_page, f"revoke-{keys[1]['id']}")).send()
    assert revoked.headers["Location"] == f"{second_page}&done=key-revoked"
    text = text_of(await rotate.send())
    assert "changed after the page was opened" in text and "Showing the last 1 live key" in text

    released = receiver.hold()
    webhook = await node.ok(
        "POST", "/v1/webhooks", {"tenant_id": tenant["id"], "url": receiver.url}
    )
    await node.ok("POST", "/v1/events", {"tenant_id": tenant["id"], "type": "a.b", "data": {}})
    skip = await operator.tab(f"/webhooks/{webhook['id']}?status=pending", "skip-1")
    released.set()

    async def is_delivered():
        return not (await node.ok("GET", f"/v1/webhooks/{webhook['id']}"))["pending"]

    await eventually(is_delivered)
    text = text_of(await skip.send())
    assert "Delivery 1 was already delivered" in text and "No pending deliveries" in text


@pytest.mark.shared_node
async def test_a_form_from_an_ended_sign_in_leads_back_to_its_page(node, operator):
    page = f"{operator.home}/tenants?search=oak"
    tab, sender = await operator.tab(page, "new-tenant"), {"Referer": node.url + page}
    await operator.submit("/console/sign-out")
    answer = await operator.call("POST", tab.action, sender, data=tab.values)
    assert parse_qs(urlsplit(answer.headers["Location"]).query) == {"next": [page]}
    answer = await (await Operator.signed_in(node)).call(
        "POST", tab.action, sender, data=tab.values
    )
    assert (answer.status, link(answer, "Back to the form")) == (403, page)


async def test_rotating_says_which_secrets_work(node, operator, clock):
    key = await node.new_key(expires_at="2100-01-01T12:00:00Z")
    page, rotate = f"/tenants/{key['tenant_id']}", f"rotate-{key['id']}"
    assert "It stops now" not in await operator.read(page)
    text = text_of(await (await operator.tab(page, rotate)).send({"grace_seconds": "86400"}))
    assert "The old secret works until 1 Jan 2100, 12:00:00 UTC" in text and "It stops now" in text

    tab = await operator.tab(page, rotate)
    clock.advance(12 * 3_600_000 - 1)
    operator, tab.operator = [await Operator.signed_in(node)] * 2
    clock.advance(1)
    refused = await tab.send({"csrf": operator.csrf})
    assert "Nothing was done" in text_of(refused) and "Copy this key" not in text_of(refused)
    assert "Expired since 1 Jan 2100" in text_of(refused)
    by_api = await node.call("POST", f"/v1/keys/{key['id']}/rotate")
    assert by_api.error == (409, "CONFLICT") and b"The key has expired" in by_api.body
    edit = await operator.tab(page, f"edit-{key['id']}")
    effects, confirming = await edit.review({"expires_at": "2100-02-01"})
    assert "present secret works again" in effects
    assert "until 1 Feb 2100" in await operator.follow(await confirming.send())


@pytest.mark.shared_node
async def test_a_project_is_deleted_only_by_its_name(node, operator):
    other = await node.ok("POST", "/v1/projects", {"name": "Old API"})
    tab = await operator.tab(f"/console/{other['id']}/live/projects", f"delete-{other['id']}")
    assert (await tab.send({"typed_name": "Old"})).status == 400
    home = await operator.get((await tab.send({"typed_name": " Old API "})).headers["Location"])
    assert "The project was deleted" in await operator.follow(home)
    assert (await node.call("GET", f"/v1/projects/{other['id']}")).status == 404


@pytest.mark.parametrize("kind", ["webhooks", "workflows"])
@pytest.mark.shared_node
async def test_a_stale_page_deletes_nothing(node, operator, receiver, kind):
    new = {"tenant_id": (await node.new_tenant())["id"], "url": receiver.url}
    new |= {"name": "w", "mode": "async"} if kind == "workflows" else {}
    path = f"/{kind}/{(await node.ok('POST', f'/v1/{kind}', new))['id']}"
    page = f"/monitor{path}" if kind == "workflows" else path
    tab = await operator.tab(page, "delete")
    await node.ok("PATCH", f"/v1{path}", {"url": f"{receiver.url}/moved"})
    refused = await tab.send()
    assert refused.status == 409 and "changed after the page was opened" in text_of(refused)
    assert (await Tab(operator, refused, "delete").send()).status == 303
    assert (await node.call("GET", f"/v1{path}")).status == 404

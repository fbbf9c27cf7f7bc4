import re
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from tests.console.operators import Operator, Tab, link, text_of
from tests.support.node import Node
from tests.support.processes import eventually


@pytest.mark.shared_node
async def test_skipping_a_bad_delivery_lets_the_rest_through(node, operator, receiver):
    assert "No live webhooks yet" in await operator.read("/webhooks")
    tenant_id = (await node.new_tenant())["id"]
    new = {"tenant_id": tenant_id, "url": f"{receiver.url}/hooks?token=hush"}
    page = f"/webhooks/{(await node.ok('POST', '/v1/webhooks', new))['id']}"
    receiver.answers["/hooks"] = 422
    for _ in range(3):
        await node.ok("POST", "/v1/events", {"tenant_id": tenant_id, "type": "a.b", "data": {}})

    async def is_open():
        return "The circuit is open" in await operator.read(page)

    await eventually(is_open)
    text = await operator.read(page)
    assert "3 deliveries in the backlog. Delivery 1 failed: HTTP 422" in text
    assert "2 attempts" in text and "hush" not in text
    assert "/hooks 3 waiting Acme" in await operator.read()
    assert "No circuit is closed" in await operator.read("/webhooks?circuit=closed")

    receiver.answers.clear()
    await operator.submit(f"{page}/deliveries/1/skip")
    refused = await operator.post(f"{page}/redeliver", {"from_sequence": "9"})
    assert refused.status == 400 and "The last delivery is 3" in text_of(refused)
    await operator.submit(f"{page}/redeliver", {"from_sequence": ""})
    await receiver.got(4, "/hooks")
    assert receiver.sequences("/hooks") == [1, 1, 2, 3]


async def test_a_tenants_page_tells_of_refused_runs_once_the_budget_is_back(
    node, operator, receiver, clock
):
    tenant = await node.new_tenant(workflows={"sync": "1/minute", "async": "1/minute"})
    page, new = f"/tenants/{tenant['id']}", {"tenant_id": tenant["id"], "url": receiver.url}
    for mode, calls in (("sync", 3), ("async", 2)):
        workflow = await node.ok("POST", "/v1/workflows", new | {"name": mode, "mode": mode})
        answers = [await node.call("POST", workflow["run_url"], {}) for _ in range(calls)]
        assert answers[-1].status == 429
    clock.advance(20 * 60_000)
    told = "from 1 Jan 2100, 00:00:00 UTC : 2 sync runs and 1 async run ."
    assert told in await operator.read(page)
    for elsewhere in (f"{page}?period=15m", operator.home[:-4] + "test" + page):
        assert "runs were refused" not in await operator.read(elsewhere)


async def test_manual_runs_spend_the_budget_and_are_filtered(node, operator, receiver, clock):
    assert "No live runs yet" in await operator.read("/monitor")
    actions = {}
    for name in ("Oak", "Oakley"):
        tenant = await node.new_tenant(name=name, workflows={"async": "1/minute"})
        new = {"tenant_id": tenant["id"], "name": f"{name}-sync", "url": receiver.url}
        workflow = await node.ok("POST", "/v1/workflows", new | {"mode": "async"})
        actions[name] = f"/monitor/workflows/{workflow['id']}/runs"

    assert (await operator.post(actions["Oak"], {"input": "{oops"})).status == 400
    await operator.submit(actions["Oak"], {"input": '{"a": "é"}'})
    assert (await receiver.got(1))[0].json == {"a": "é"}
    refused = await operator.post(actions["Oak"])
    assert refused.status == 429 and "It has room again in 60 s" in text_of(refused)
    clock.advance(1_000)
    await operator.submit(actions["Oakley"])

    text = await operator.read("/monitor")
    assert text.index("Oakley-sync") < text.index("Oak-sync Oak Manual Failed RATE_LIMITED")
    assert "Oak-sync RATE_LIMITED Oak" in await operator.read()
    assert "Oak-sync" not in await operator.read("/monitor?tenant=oakley")
    assert "No run matches" in await operator.read("/monitor?source=schedule")
    assert "1 run" in await operator.read("/monitor?reason=RATE_LIMITED")
    assert "No run matches" in await operator.read("/monitor?reason=TARGET_ERROR")
    failed = await operator.get(
        link(await operator.get("/monitor?tenant=oak&status=failed"), "Oak")
    )
    assert "1 run" in text_of(failed)

    retry = link(failed, "Oak-sync") + "/retry"
    assert "The tenant's budget is spent" in text_of(await operator.post(retry))
    clock.advance(60_000)
    await operator.submit(retry)
    await receiver.got(3)
    assert "Retried" in await operator.read("/monitor?tenant=Oak")
    assert "Retried" not in await operator.read("/monitor?tenant=Oakley")


@pytest.mark.shared_node
async def test_a_misspelled_event_type_is_pointed_out(node, operator, receiver):
    new = {"tenant_id": (await node.new_tenant())["id"], "url": receiver.url}
    new["event_types"] = ["invoice.paid", "limit.exceded"]
    webhook = await node.ok("POST", "/v1/webhooks", new)
    await node.ok("POST", "/v1/workflows", new | {"name": "a", "mode": "async"})
    for page in ("/webhooks", f"/webhooks/{webhook['id']}", "/monitor/workflows"):
        assert "Did you mean limit.exceeded?" in await operator.read(page)


@pytest.mark.shared_node
async def test_a_webhook_is_created_tested_edited_paused_and_deleted(node, operator, receiver):
    tenant = await node.new_tenant(external_id="cus_1")
    await node.ok(
        "POST", "/v1/webhooks", {"tenant_id": tenant["id"], "url": f"{receiver.url}/other"}
    )
    new = await operator.tab("/webhooks", "new-webhook")
    typed = {"url": f"{receiver.url}/hooks?token=hush", "event_types": "a.b, c.d"}
    assert "did you mean Acme?" in text_of(await new.send(typed | {"tenant": "acm"}))
    made = await new.send(typed | {"tenant": "cus_1"})
    assert b"hush" not in made.body
    webhook = (await node.ok("GET", "/v1/webhooks"))["data"][1]
    page, api = f"/webhooks/{webhook['id']}", f"/v1/webhooks/{webhook['id']}"
    await Tab(operator, made, "test").send()
    (arrival,) = await receiver.got(1, "/hooks")
    secret = re.search(r"whsec_\S+", text_of(made))[0]
    signature = Webhook(secret).sign(
        arrival.headers["webhook-id"], datetime(2100, 1, 1, tzinfo=UTC), arrival.body.decode()
    )
    assert (arrival.json["type"], arrival.headers["webhook-signature"]) == (
        "webhook.test",
        signature,
    )
    assert [e["last_sequence"] for e in (await node.ok("GET", "/v1/webhooks"))["data"]] == [0, 1]

    await (await operator.tab(page, "edit")).send({"event_types": "a.b"})
    edited = await node.ok("GET", api)
    assert (edited["url"], edited["event_types"]) == (typed["url"], ["a.b"])
    assert "is paused" in await operator.follow(await (await operator.tab(page, "pause")).send())
    await (await operator.tab(page, "resume")).send()
    assert (await node.ok("GET", api))["active"]
    await (await operator.tab(page, "rotate-secret")).send()
    assert "It stops now if you rotate again" in await operator.read(page)
    await (await operator.tab(page, "delete")).send()
    assert (await node.call("GET", api)).status == 404


@pytest.mark.shared_node
async def test_a_paused_workflow_starts_no_runs_from_any_source(node, operator, receiver):
    tenant, new = await node.new_tenant(), await operator.tab("/monitor/workflows", "new-workflow")
    typed = {"tenant": "Acme", "name": "Sync", "url": receiver.url, "event_types": "a.b"}
    made = await new.send(typed | {"schedule": "@daily"})
    run_url = re.search(r"http\S+token=\w+", text_of(made))[0]
    (workflow,) = (await node.ok("GET", "/v1/workflows"))["data"]
    page, api = f"/monitor/workflows/{workflow['id']}", f"/v1/workflows/{workflow['id']}"
    event = {"tenant_id": tenant["id"], "type": "a.b", "data": {}}

    await Tab(operator, made, "pause").send()
    assert (await node.call("POST", run_url, {})).error == (409, "CONFLICT")
    await node.ok("POST", "/v1/events", event)
    await (await operator.tab(page, "edit")).send({"schedule": "@hourly"})
    assert (await node.ok("GET", api))["next_run_at"] is None
    assert (await node.ok("GET", "/v1/runs"))["data"] == []

    await (await operator.tab(page, "resume")).send()
    assert (await node.ok("GET", api))["next_run_at"] == "2100-01-01T01:00:00Z"
    await node.ok("POST", run_url, {})
    await node.ok("POST", "/v1/events", event)
    await receiver.got(2)
    first, second = [await operator.tab(page, "rotate-token") for _ in range(2)]
    assert [(await tab.send()).status for tab in (first, second)] == [200, 409]
    await (await operator.tab(page, "delete")).send()
    assert (await node.call("GET", api)).status == 404


@pytest.mark.shared_node
async def test_a_delivery_that_is_skipped_in_flight_may_arrive(node, operator, receiver):
    tenant_id, released = (await node.new_tenant())["id"], receiver.hold()
    webhook = await node.ok("POST", "/v1/webhooks", {"tenant_id": tenant_id, "url": receiver.url})
    page = f"/webhooks/{webhook['id']}"
    await node.ok("POST", "/v1/events", {"tenant_id": tenant_id, "type": "a.b", "data": {}})
    await receiver.got(1)
    text = await operator.read(page)
    assert "being sent right now, so it may still arrive" in text and "Not tried yet" not in text
    text = await operator.follow(await (await operator.tab(page, "skip-1")).send())
    assert "may still arrive" in text and "Never tried" not in text
    released.set()

    async def has_arrived():
        return "Skipped but it arrived" in await operator.read(page)

    await eventually(has_arrived)


async def test_a_webhook_that_is_still_retrying_is_on_the_overview(tmp_path, clock, receiver):
    async with Node(tmp_path, clock.time, outbound_allow="127.0.0.1") as node:
        operator, tenant_id = await Operator.signed_in(node), (await node.new_tenant())["id"]
        receiver.answers["/"] = 503
        await node.ok("POST", "/v1/webhooks", {"tenant_id": tenant_id, "url": receiver.url})
        await node.ok("POST", "/v1/events", {"tenant_id": tenant_id, "type": "a.b", "data": {}})

        async def is_listed():
            return "Retrying after 1 failed attempt" in await operator.read()

        await eventually(is_listed)
        attempt = await operator.get(link(await operator.get(), "1 failed attempt"))
        assert b'id="attempts-1" open' in attempt.body and "HTTP 503" in text_of(attempt)


async def test_an_envs_webhooks_are_listed_without_the_workspaces_index(node, operator):
    """PostgreSQL's plan for a prepared statement would walk that index to its end."""
    with node.recording_sql() as statements:
        await operator.read("/webhooks")
    (listing,) = [each for each in statements if "webhooks.env = " in each]
    assert "workspace_id" not in listing.partition("WHERE")[2]

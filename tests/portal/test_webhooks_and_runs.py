"""The Webhooks and Runs pages."""

import asyncio

import pytest

from tests.console.operators import Operator, link, text_of
from tests.portal.visitors import Visitor, secret_of
from tests.support.node import Node
from tests.support.processes import eventually
from tests.workflows.customer import Customer
from tidegate._server.outbound.signing import signature_headers
from tidegate._server.portal import scope


async def registered(node, visitor, url, **fields):
    """A webhook as the API shows it, its page, and its secret."""
    secret = secret_of(await visitor.submit("/webhooks", url=url, **fields))
    *_, webhook = (await node.ok("GET", "/v1/webhooks"))["data"]
    return webhook, f"/webhooks/{webhook['id']}", secret


async def shows(visitor, page, words):
    async def look():
        return text if words in (text := await visitor.read(page)) else None

    return await eventually(look)


@pytest.mark.shared_node
async def test_a_webhook_is_registered_tested_and_redelivered(node, tenant, visitor, receiver):
    receiver.answers["/hooks"] = 503
    url = f"{receiver.url}/hooks"
    webhook, page, secret = await registered(node, visitor, f" {url} ", event_types="a.b,  c")
    assert (webhook["tenant_id"], webhook["url"]) == (tenant["id"], url)
    assert webhook["event_types"] == ["a.b", "c"] and secret not in await visitor.read(page)

    send = await visitor.form(page, "/test")
    assert sorted(each.status for each in await asyncio.gather(send(), send())) == [303, 409]
    assert "HTTP 503" in await shows(visitor, page, "Deliveries have stopped")
    first = receiver.at("/hooks")[0]
    at_ms = int(first.headers["webhook-timestamp"]) * 1000
    signed = signature_headers(first.headers["webhook-id"], first.body, [secret], at_ms)
    assert first.headers["webhook-signature"] == signed["webhook-signature"]

    # The receiver is still down, so the page after the redelivery claims no success.
    after = (await visitor.submit(page, "/redeliver")).headers["Location"]
    await shows(visitor, after, "4 attempts")
    assert b"banner good" not in (await visitor.get(after)).body
    receiver.answers["/hooks"] = 200
    await visitor.submit(page, "/redeliver")
    assert "Deliveries have stopped" not in await shows(visitor, page, "last: HTTP 200")
    assert set(receiver.sequences("/hooks")) == {1}

    assert (await visitor.submit(page, "/delete")).status == 303
    assert "may have been deleted" in text_of(await visitor.get(page))
    entries = (await node.ok("GET", "/v1/audit"))["data"]
    actors = {each["actor"] for each in entries if each["action"].startswith("webhook.")}
    assert actors == {f"tenant:{tenant['id']}"}


@pytest.mark.shared_node
async def test_two_tabs_keep_both_edits_and_a_hidden_query(node, tenant, visitor, receiver):
    url = f"{receiver.url}/hooks?token=hush"
    webhook, page, _ = await registered(node, visitor, url)
    assert b"hush" not in (await visitor.get(page)).body + (await visitor.get("/webhooks")).body
    first, second, third, delete = [
        await visitor.form(page, action) for action in ("/edit", "/edit", "/edit", "/delete")
    ]
    await first(event_types="a")
    assert (await node.ok("GET", f"/v1/webhooks/{webhook['id']}"))["url"] == url
    await second(url=f"{receiver.url}/moved")
    assert [(await third(event_types="b")).status, (await delete()).status] == [409, 409]
    stored = await node.ok("GET", f"/v1/webhooks/{webhook['id']}")
    assert (stored["url"], stored["event_types"]) == (f"{receiver.url}/moved", ["a"])


async def test_a_url_passes_the_address_guard(tmp_path, clock, receiver):
    async with Node(tmp_path, clock.time) as node:  # It allows no loopback address.
        visitor = await Visitor.of(node, await node.new_tenant())
        for url in (receiver.url, f"http://localhost:{receiver.port}"):
            refused = await visitor.submit("/webhooks", url=url)
            assert refused.status == 400 and "has no public address" in text_of(refused)
            assert b"TIDEGATE" not in refused.body and f'value="{url}"'.encode() in refused.body
        assert (await node.ok("GET", "/v1/webhooks"))["data"] == receiver.arrivals == []


@pytest.mark.shared_node
async def test_refusals_are_in_a_customers_words(node, receiver):
    visitor = await Visitor.of(node, await node.new_tenant(caps={"webhooks": 1}))
    _, page, _ = await registered(node, visitor, receiver.url)
    refused = await visitor.submit("/webhooks", url=receiver.url)
    assert refused.status == 409 and "Your plan allows 1 webhook" in text_of(refused)
    send = await visitor.form(page, "/test")
    await visitor.submit(page, "/pause")
    refused = await send()
    assert refused.status == 409 and "Resume it first" in text_of(refused)


async def test_a_redelivery_reaches_back_only_so_far(node, visitor, receiver, monkeypatch):
    monkeypatch.setattr(scope, "MAX_REDELIVERED", 2)
    _, page, _ = await registered(node, visitor, receiver.url)
    for _ in range(3):
        await visitor.submit(page, "/test")
    await receiver.got(3)
    refused = await visitor.submit(page, "/redeliver", from_sequence="1")
    assert refused.status == 400 and "start at 2" in text_of(refused)
    assert (await visitor.submit(page, "/redeliver", from_sequence="2")).status == 303
    await eventually(lambda: receiver.sequences()[-2:] == [2, 3] and len(receiver.arrivals) > 3)


@pytest.mark.shared_node
async def test_a_failed_run_is_found_and_retried_once_within_its_budget(node, receiver):
    customer = await Customer.of(node, receiver, workflows={"async": "3/hour"})
    visitor = await Visitor.of(node, {"id": customer.id})
    await customer.ended(await customer.start(await customer.workflow(name="Fine")))
    receiver.answers["/bad"] = 500
    run_id = await customer.start(await customer.workflow("/bad", name="Broken"), {"n": "<i>"})
    await customer.ended(run_id)
    failed = await visitor.read("/runs?status=failed")
    assert "Broken" in failed and "Fine" not in failed
    assert "No run matches" in await visitor.read("/runs?source=manual")
    page = f"/runs/{run_id}"
    assert '"<i>"' in await visitor.read(page) and "HTTP 500" in await visitor.read(page)

    retry, other_tab = await visitor.form(page, "/retry"), await visitor.form(page, "/retry")
    assert (await retry()).status == 303
    await receiver.got(2, "/bad")
    await customer.ended(run_id)
    assert [(await retry()).status, (await other_tab()).status] == [409, 409]
    refused = await visitor.submit(page, "/retry")
    assert refused.status == 429 and "as many runs as your plan allows" in text_of(refused)
    assert len(receiver.at("/bad")) == 2 and "Retried" in await visitor.read("/runs")
    log = (await node.ok("GET", "/v1/audit"))["data"]
    (entry,) = [each for each in log if each["action"] == "workflow.run_retried"]
    assert (entry["actor"], entry["details"]["run_id"]) == (f"tenant:{customer.id}", run_id)
    audit = await (await Operator.signed_in(node)).get("/audit?search=retried")
    assert "a run of Broken was retried" in text_of(audit) and "in the portal" in text_of(audit)
    assert link(audit, "a run").endswith(f"/live/monitor/runs/{run_id}")


async def test_sqlite_lists_a_tenants_webhooks_without_reading_its_projects(node, visitor):
    with node.recording_sql() as statements:
        await visitor.read("/webhooks")
    (listing,) = [each for each in statements if "webhooks.tenant_id = ?" in each]
    async with node.database.read() as connection:
        values = (1,) * listing.count("?")
        plan = await connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {listing}", values)
    assert "(project_id=? AND tenant_id=?)" in str(plan.all())

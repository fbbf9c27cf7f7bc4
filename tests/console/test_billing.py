"""Quotas, credits, statements, resets and boosts: each does what its form said that it would."""

import csv

import pytest

from tests.console.operators import apply, link


async def metered_tenant(node):
    plans = {"pro": {"limits": "50/hour", "quotas": ["10/month", "1,000 tokens/day"]}}
    await apply(node, {"units": ["tokens"], "plans": plans})
    key = await node.new_key(await node.new_tenant(plan="pro", external_id="cus_1"), name="Shop")
    return key, f"/tenants/{key['tenant_id']}"


async def is_allowed(node, key, **fields):
    return (await node.verify(key, **fields))["verdict"]["allowed"]


@pytest.mark.shared_node
async def test_credits_extend_a_spent_quota_and_reach_the_statement(node, operator):
    key, page = await metered_tenant(node)
    billing = f"{page}/billing"
    assert await is_allowed(node, key, cost=10) and not await is_allowed(node, key)
    assert "Quota of requests 100% 1 Limited" in await operator.read()

    typed = {"amount": "1,000", "id": "ticket-7", "note": "Outage"}
    effects, confirming = await (await operator.tab(billing, "grant")).review(typed)
    assert "Acme gets credits for 1,000 live requests" in effects and "has 0 left" in effects
    assert not await is_allowed(node, key)
    await confirming.send()
    assert await is_allowed(node, key, cost=4)
    again = await (await operator.tab(billing, "grant")).confirm(typed)
    assert "nothing was added" in await operator.follow(again)
    await (await operator.tab(billing, "grant")).confirm({"amount": "-96"})

    text = await operator.read(billing)
    assert "Balance: 900 requests" in text and "ticket-7 +1,000 requests Outage" in text
    assert "requests 14 10 4 0 Running" in text and "Out of quota" not in await operator.read(page)
    for source, words in ((billing, "Download CSV"), ("/tenants", "Statements as CSV")):
        file = await operator.get(link(await operator.get(source), words))
        (row,) = csv.DictReader(file.body.decode().splitlines())
        assert (row["external_id"], row["used"], row["credits_used"]) == ("cus_1", "14", "4")
    history = await operator.read("/audit?kind=credits")
    assert "live credits for 1,000 requests were granted, as ticket-7 (Outage)" in history


async def test_an_anchor_and_an_override_do_what_they_say(node, operator, clock):
    key, page = await metered_tenant(node)
    billing = f"{page}/billing"
    await node.verify(key, cost=6)
    clock.advance(60_000)
    tab = await operator.tab(billing, "quotas-dialog")
    effects, confirming = await tab.review({"quotas": "8/month"})
    assert "10/month becomes 8/month" in effects and "which leaves 2." in effects
    assert "1,000 tokens/day no longer applies" in effects
    await confirming.send()
    assert (await node.ok("GET", f"/v1{page}/status"))["quotas"][0]["remaining"] == 2

    tab = await operator.tab(billing, "anchor")
    assert (await tab.send({"billing_anchor": "31/01/2099"})).status == 400
    effects, confirming = await tab.review({"billing_anchor": "2099-01-15"})
    assert "closes now, with 6 used" in effects and "until 15 Jan 2100, 00:00:00 UTC" in effects
    assert "requests 6 6 0 0 Closed" in await operator.follow(await confirming.send())
    (quota,) = (await node.ok("GET", f"/v1{page}/status"))["quotas"]
    assert (quota["remaining"], quota["period_end"]) == (8, "2100-01-15T00:00:00Z")


async def test_a_reset_and_a_boost_do_what_they_say(node, operator, clock):
    key, page = await metered_tenant(node)
    await node.verify(key, cost=7)
    effects, confirming = await (await operator.tab(page, "reset")).review()
    assert "Key Shop goes from 7 to 0 of 50/hour" in effects and "gets back" not in effects
    text = await operator.follow(await confirming.send())
    assert "Key Shop 0 of 50" in text and "Quota of requests 7 of 10" in text
    effects, confirming = await (await operator.tab(page, "reset")).review({"quotas": "yes"})
    assert "10/month gets back the 7" in effects
    assert "Quota of requests 0 of 10" in await operator.follow(await confirming.send())

    effects, confirming = await (await operator.tab(page, "boost")).review({"factor": "3"})
    assert "50/hour per key becomes 150/hour" in effects and "1 Jan 2100, 01:00:00" in effects
    assert "Key Shop 0 of 150" in await operator.follow(await confirming.send())
    assert (await node.verify(key))["verdict"]["limits"][0]["limit"] == 150
    clock.advance(3_600_000)
    assert "Boosted" not in await operator.read(page)

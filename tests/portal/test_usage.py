"""The Usage page."""

import re

import pytest

from tests.console.operators import Operator, link
from tests.portal.visitors import Visitor
from tests.support.node import Node

POLICY = {
    "units": ["tokens"],
    "plans": {
        "small": {
            "limits": [
                "4/hour",
                "1,000 tokens/90s burst 3,000",
                "2 concurrent",
                {"rate": "1/11d", "shadow": True},
            ],
            "quotas": ["100/month", {"rate": "500 tokens/day", "overage": "allow"}],
        },
        "secret-plan": {"limits": "98,765/hour"},
    },
}


async def on_plan(node, **fields):
    await node.ok("PUT", f"/v1/projects/{node.workspace.project_id}/policy", POLICY)
    return await node.new_tenant(plan="small", **fields)


@pytest.mark.shared_node
async def test_each_limit_shows_before_the_first_key(node):
    page = await (await Visitor.of(node, await on_plan(node), ["usage"])).read("/usage")
    for words in (
        "Each key: 4 requests per hour 4 of 4 left",
        "Each key: 1,000 tokens per 90 seconds, with bursts of 3,000 3,000 of 3,000 left",
        "Each key: 2 calls at once 2 of 2 left",
        "Your whole account: 20 requests per hour 20 of 20 left",
        "Requests per month 100 of 100 left",
    ):
        assert words in page
    assert "refused." not in page and "workflow" not in page


async def test_it_says_what_is_left_and_why_calls_were_refused(node, clock):
    tenant = await on_plan(node)
    busy, idle = [await node.new_key(tenant, name=name) for name in ("Busy one", "Idle one")]
    own = ["9/minute", {"rate": "2/11d", "shadow": True}]
    await node.verify(await node.new_key(tenant, name="Special one", limits=own))
    for _ in range(6):
        await node.verify(busy, amounts={"tokens": 200})
    grant = {"id": "vendor-only", "amount": 30, "note": "vendor-only"}
    await node.ok("POST", f"/v1/tenants/{tenant['id']}/credits", grant)
    visitor = await Visitor.of(node, tenant)

    page = await visitor.read("/usage")
    for words in (
        "Calls are being refused. Key Busy one may use 4 requests per hour, and none is left.",
        "The next can pass in 1 h",
        "Key Busy one has the least left",
        "Key Special one: 9 requests per minute 8 of 9 left",
        "Your whole account: 20 requests per hour 15 of 20 left",
        "Requests per month 95 of 100 left",
        "Credits: 30 requests",
        "Tokens per day 0 of 500 left",
        "Over your quota: 300 tokens",
        "A key reached its limit of requests per hour 2",
    ):
        assert words in page
    operator = await Operator.signed_in(node)
    console = await operator.get(f"/tenants/{tenant['id']}")
    shadow = re.search(r"limit=([^#]*11d)#", console.body.decode())[1]
    for limit_id, words in (("key.1h", "2 calls that key.1h refused"), (shadow, "would have")):
        chart = await operator.get(link(console, limit_id).partition("#")[0])
        assert words in re.search(r'role="img" aria-label="([^"]*)', chart.body.decode())[1]
        assert "Calls per hour over" in await visitor.read(f"/usage?limit={limit_id}")
    markup = (await visitor.get("/usage")).body.decode()
    assert not re.search(
        r"(?i)shadow|[/.]11d|11 days|secret-plan|98,765|vendor-only|key\.1h", markup
    )
    without_keys = await (await Visitor.of(node, tenant, ["usage"])).get("/usage")
    assert not re.search(rb"(Busy|Idle|Special) one|tg_live", without_keys.body)
    assert "refused." not in await (await Visitor.of(node, tenant, env="test")).read("/usage")

    assert (await node.verify(idle))["code"] is None
    clock.advance(59 * 60_000)
    later = await Visitor.of(node, tenant)
    clock.advance(3 * 60_000)
    page = await later.read("/usage")
    assert "Calls are being refused" not in page and "Requests per month 94 of 100 left" in page


@pytest.mark.shared_node
async def test_a_spent_quota_says_whether_waiting_helps(node):
    tenant = await on_plan(node, quotas=["2/month"])
    key, visitor = await node.new_key(tenant), await Visitor.of(node, tenant)
    for _ in range(3):
        await node.verify(key)
    page = await visitor.read("/usage")
    assert "Your quota is 2 requests per month, and none is left. It resets in" in page
    assert "Your quota of requests per month was used up 1" in page

    await node.ok("PATCH", f"/v1/tenants/{tenant['id']}", {"quotas": ["0/month"]})
    assert "Waiting won't help" in await visitor.read("/usage")
    await node.ok("POST", f"/v1/tenants/{tenant['id']}/credits", {"id": "a", "amount": 5})
    assert "being refused" not in await visitor.read("/usage")
    await node.ok("PATCH", f"/v1/tenants/{tenant['id']}", {"disabled": True, "limits": "1/hour"})
    page = await visitor.read("/usage")
    assert "Your account is disabled" in page and "can pass" not in page


@pytest.mark.shared_node
async def test_a_call_that_costs_more_than_is_left_is_explained(node):
    tenant = await on_plan(node)
    key = await node.new_key(tenant)
    for _ in range(2):
        await node.verify(key, cost=3)
    page = await (await Visitor.of(node, tenant)).read("/usage")
    assert "4 requests per hour, and 1 is left. Such a call needs 3. The next can pass in" in page


async def test_it_shows_no_figure_while_the_counter_store_is_down(tmp_path, clock, redis):
    async with Node(tmp_path, clock.time, redis_url=redis.url) as node:
        visitor = await Visitor.of(node, await on_plan(node))
        redis.stop()
        page = await visitor.read("/usage")
        assert "These figures can't be read right now" in page and " left" not in page


@pytest.mark.shared_node
async def test_a_partner_sees_its_fullest_client_under_a_boost(node):
    tenant = await on_plan(node, boost={"factor": 3, "until": "2200-01-01T00:00:00Z"})
    for client in ("birch", "oak"):
        await node.ok("PUT", f"/v1/tenants/{tenant['id']}/clients/{client}")
    await node.verify(await node.new_key(tenant, kind="partner"), client_id="oak")
    page = await (await Visitor.of(node, tenant)).read("/usage")
    assert "Each key or client: 12 requests per hour 11 of 12 left Client oak has the least" in page

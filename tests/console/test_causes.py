"""What a page says of a tenant's calls is what the enforcer does with them."""

import re

import pytest

from tests.console.operators import apply, link, on_both_engines, text_of
from tidegate._server.console.rendering import duration


async def diagnosis(operator, key):
    answer = await operator.get(f"/tenants/{key['tenant_id']}")
    banner = re.search(rb'<div id="diagnosis".*?</div>', answer.body, re.S)[0]
    return text_of(answer._replace(body=banner))


@pytest.mark.parametrize(
    "limit",
    [
        "13/minute",
        "1/minute burst 13",
        {"limit": 13, "window_ms": 60_000, "algorithm": "fixed"},
        {"limit": 13, "period": "day", "algorithm": "calendar"},
    ],
)
async def test_the_wait_is_the_one_that_a_call_of_that_cost_gets(node, operator, clock, limit):
    key = await node.new_key(await node.new_tenant(limits=[limit]), name="Shop")
    for cost in (1, 9):
        await node.verify(key, cost=cost)
        clock.advance(5_000)
    verdict = (await node.verify(key, cost=5))["verdict"]
    text = await diagnosis(operator, key)
    assert f"Limited by {verdict['denied_by']} . Key Shop" in text
    assert "has 3 left, and a call costs 5" in text
    assert f"The next passes in {duration(verdict['retry_after_ms'])}." in text
    assert "Limited" in await operator.read()
    assert (await node.verify(key, cost=3))["verdict"]["allowed"]  # Looking spent nothing.


async def test_only_the_cause_that_calls_meet_is_named(node, operator, receiver, clock):
    tenant = await node.new_tenant(limits="1/minute", workflows={"async": "1/hour"})
    idle = await node.new_key(tenant, name="Idle", limits="1/day")
    key = await node.new_key(tenant, name="Shop")
    new = {"tenant_id": tenant["id"], "url": receiver.url, "name": "w", "mode": "async"}
    await node.ok("POST", (await node.ok("POST", "/v1/workflows", new))["run_url"], {})
    text = await diagnosis(operator, key)
    assert "holds back no call to the API" in text and "Limited by" not in text
    for each in (idle, key, key):
        await node.verify(each)
    text = await diagnosis(operator, key)
    assert "Key Shop" in text and "Idle" not in text and "budget" not in text

    await node.ok("PATCH", f"/v1/tenants/{tenant['id']}", {"disabled": True})
    text = await diagnosis(operator, key)
    assert "403" in text and "429" not in text


@pytest.mark.shared_node
async def test_each_kind_of_limit_says_whether_waiting_helps(node, operator):
    await apply(node, {"units": ["tokens"]})
    for fields, calls, words in (
        (
            {"limits": "3/minute"},
            [{"cost": 4}],
            "more than 3/minute ever admits. Waiting won't help",
        ),
        (
            {"limits": "1/hour burst 1"},
            [{}, {}],
            "is empty, so more are refused with a 429. Waiting",
        ),
        (
            {"limits": "100 tokens/minute"},
            [{"amounts": {"tokens": 70}}] * 2,
            "has 30 left, and only calls that need more get a 429. Waiting helps",
        ),
        ({"quotas": "1/month"}, [{}, {}], "Waiting helps only when the period ends, in 31 d"),
        (
            {"quotas": "8/month"},
            [{"cost": 5}] * 2,
            "has 3 left with its credits, and a call needs 5",
        ),
        ({"quotas": "0/month"}, [{}], "QUOTA_EXCEEDED . Waiting won't help"),
    ):
        key = await node.new_key(await node.new_tenant(**fields))
        verdicts = [(await node.verify(key, **call))["verdict"] for call in calls]
        text = await diagnosis(operator, key)
        assert words in text and verdicts[-1]["denied_by"] in text

    key = await node.new_key(await node.new_tenant(limits="1 concurrent"))
    slot = {"id": "key.concurrent", "limit": 1, "algorithm": "concurrent"}
    subjects = {"project_id": key["project_id"], "tenant_id": key["tenant_id"], "key_id": key["id"]}
    check = subjects | {"env": "live", "limits": [slot | {"scope": "key"}]}
    await node.ok("POST", "/v1/ratelimit/reserve", check)
    assert "passes when a running call ends" in await diagnosis(operator, key)

    key = await node.new_key(await node.new_tenant(quotas=[{"rate": "1/day", "overage": "allow"}]))
    await node.verify(key, cost=5)
    assert await diagnosis(operator, key) == ""


async def test_a_cause_goes_once_calls_pass_again(node, operator, clock):
    await apply(node, {"units": ["tokens"]})
    key = await node.new_key(await node.new_tenant(limits="3/hour", quotas="50 tokens/month"))
    await node.verify(key, cost=4)
    clock.advance(60_000)
    await node.verify(key, amounts={"tokens": 50})
    assert "Out of quota" in await diagnosis(operator, key)
    await node.verify(key, amounts={"tokens": 5})
    grant = {"id": "1", "amount": 900, "unit": "tokens"}
    await node.ok("POST", f"/v1/tenants/{key['tenant_id']}/credits", grant)
    text = await diagnosis(operator, key)
    assert "now has 900 left" in text and "Out of quota" not in text and "Limited" not in text
    clock.advance(120_000)
    assert "No limit refuses its calls right now" in await diagnosis(operator, key)


@pytest.mark.shared_node
async def test_a_change_of_limits_says_which_counters_carry_over(node, operator):
    plans = {"hourly": {"limits": "100/hour"}, "fast": {"limits": "10/minute"}}
    await apply(node, {"default": {"tenant_multiplier": 0}, "plans": plans})
    key = await node.new_key(await node.new_tenant(plan="hourly"))
    page = f"/tenants/{key['tenant_id']}"
    await node.verify(key, cost=40)

    effects, _ = await (await operator.tab(page, "overrides")).review({"limits": "200/hour"})
    assert effects == "100/hour per key becomes 200/hour, and its usage carries over."
    effects, confirming = await (await operator.tab(page, "plan")).review({"plan": "fast"})
    assert "10/minute per key is another counter, and starts from 0." in effects
    assert "100/hour per key no longer applies, and its usage does not carry over." in effects
    text = await operator.follow(await confirming.send())
    assert "0 of 10" in text and "still counts" not in text
    effects, _ = await (await operator.tab(page, "plan")).review({"plan": "hourly"})
    assert "goes on from the 40 that it counted before" in effects


@on_both_engines
async def test_the_overview_leads_to_every_tenant_that_was_refused(node, operator):
    for number in range(1, 12):
        # The one that is refused most has the shortest wait.
        key = await node.new_key(
            await node.new_tenant(name=f"T{number}", limits=f"1/{20 - number}m")
        )
        await node.verify(key)
        event = {"at": "2100-01-01T00:00:00Z", "tenant_id": key["tenant_id"], "key_id": key["id"]}
        event |= {"route": "", "allowed": False, "count": number, "denied_by": "key"}
        batch = {"batch_id": str(number), "project_id": key["project_id"], "events": [event]}
        await node.ok("POST", "/v1/ingest", batch)
    overview = await operator.get()
    assert re.findall(r"T\d+", text_of(overview)) == [f"T{n}" for n in range(11, 3, -1)]
    every = await operator.read(link(overview, "11 tenants were refused"))
    assert re.findall(r"T(\d+) key (\d+)", every) == [(str(n), str(n)) for n in range(11, 0, -1)]


@pytest.mark.shared_node
async def test_the_guide_stays_until_the_first_call(node, operator):
    assert link(await operator.get(), "Create a tenant").endswith("/tenants#new-tenant")
    key = await node.new_key()
    assert link(await operator.get(), "Create a key").endswith(f"{key['tenant_id']}#new-key")
    await node.verify(key)
    assert "Get started" not in await operator.read()

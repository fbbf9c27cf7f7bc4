import asyncio
import re

import pytest

from tests.console.operators import Operator, apply, field, link, text_of
from tests.support.node import Node
from tests.support.processes import eventually
from tidegate._server.console import ranking


async def test_meters_name_the_refusing_limit_and_spend_nothing(node, operator, clock):
    await apply(node, {"default": {"limits": "3/minute; 4/hour", "tenant_multiplier": 2}})
    key = await node.new_key(name="Shop")
    page = f"/tenants/{key['tenant_id']}"
    await node.verify(key, cost=3)
    clock.advance(15_000)
    for _ in range(3):
        text = await operator.read(page)
        assert "Limited by key.1m . Key Shop" in text and "The next passes in 45 s." in text
        assert "Key Shop 3 of 4 4/hour · key.1h All back in 59 min 45 s" in text
        assert "All keys together 3 of 6" in text
    assert not (await node.verify(key))["verdict"]["allowed"]
    clock.advance(45_000)
    assert "1 call was denied, most often by key.1m" in await operator.read(page)
    assert (await node.verify(key))["verdict"]["allowed"]
    assert "Limited by key.1h" in await operator.read(page)
    assert "Limited by" not in await operator.read(operator.home[:-4] + "test" + page)


async def test_meters_cover_clients_own_limits_and_routes(node, operator):
    await apply(node, {"routes": {"POST /exports": {"limits": "1/minute"}}})
    tenant = await node.new_tenant(limits="2/minute")
    page = f"/tenants/{tenant['id']}"
    await operator.submit(f"{page}/clients", {"client_id": " oak/dental "})
    await node.verify(await node.new_key(tenant, kind="partner"), client_id="oak/dental", cost=2)
    text = await operator.read(page)
    assert "Client oak/dental 2 of 2" in text and "This limit is an override" in text
    await operator.submit(f"{page}/clients/remove", {"client_id": "oak/dental"})

    key = await node.new_key(tenant, name="Batch", limits="7/day")
    headers = {"X-Tidegate-Secret": node.workspace.secret_key, "X-API-Key": key["key"]}
    headers |= {"X-Forwarded-Method": "POST", "X-Forwarded-Uri": "/exports"}
    await node.ok("GET", f"/v1/forward-auth/{tenant['project_id']}", key=None, headers=headers)
    text = await operator.read(page)
    assert "Key Batch 1 of 7" in text and "Key Batch, on POST /exports 1 of 1" in text
    assert "This limit is the route's" in text and "oak/dental" not in text


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
@pytest.mark.shared_node
async def test_a_small_plan_near_its_limit_is_not_hidden_by_busier_tenants(node, operator):
    for number in range(12):
        tenant = await node.new_tenant(name=f"Large {number}", plan="enterprise")
        await node.verify(await node.new_key(tenant), cost=500 + number)
    await node.verify(await node.new_key(await node.new_tenant(name="Near", plan="trial")), cost=90)
    limited = await node.new_key(await node.new_tenant(name="Full", limits="1/hour"))
    for _ in range(3):
        await node.verify(limited)
    text = await operator.read()
    assert re.search("Full default .* 100% 2 Limited Near trial .* 90% 0 Near limit Large 11", text)
    assert "Allowed 14 Denied 2 Denied by key.1h 2" in text


async def test_the_overview_never_calls_a_refused_tenant_passing(node, operator):
    await apply(node, {"routes": {"POST /exports": {"limits": "1/hour"}}})
    key = await node.new_key(name="Batch")
    headers = {"X-Tidegate-Secret": node.workspace.secret_key, "X-API-Key": key["key"]}
    headers |= {"X-Forwarded-Method": "POST", "X-Forwarded-Uri": "/exports"}
    path = f"/v1/forward-auth/{node.workspace.project_id}"
    for status in (200, 429):
        assert (await node.call("GET", path, key=None, headers=headers)).status == status
    assert "1/hour Key Batch, on POST /exports 100% 1 Limited" in await operator.read()
    await operator.submit(f"/tenants/{key['tenant_id']}/disable")
    assert "100% 1 Disabled" in await operator.read()


@pytest.mark.shared_node
async def test_changes_are_validated_and_audited_as_the_apis_are(node, operator):
    page = await operator.submit("/tenants", {"name": " Acme ", "external_id": "", "plan": "trial"})
    refused = await operator.post(f"{page}/overrides", {"limits": "5/minuet", "caps.api_keys": "x"})
    assert refused.status == 400 and field(refused, "caps.api_keys") == "x"
    assert "minuet" in text_of(refused) and "Must be an integer" in text_of(refused)
    await operator.submit(f"{page}/overrides", {"limits": "5/minute", "caps.api_keys": "1,000"})
    await operator.submit(f"{page}/plan", {"plan": "starter"})
    await operator.submit(f"{page}/details", {"name": "Acme", "external_id": "a"})
    await operator.submit(f"{page}/disable")
    await operator.submit(f"{page}/enable")
    await operator.submit(f"{page}/delete")

    path = f"/v1/tenants/{(await node.new_tenant(plan='trial'))['id']}"
    await node.ok("PATCH", path, {"limits": "5/minute", "caps": {"api_keys": 1000}})
    for edit in (
        {"plan": "starter"},
        {"external_id": "a"},
        *({"disabled": e} for e in (True, False)),
    ):
        await node.ok("PATCH", path, edit)
    await node.ok("DELETE", path)
    entries = (await node.ok("GET", "/v1/audit"))["data"][3:]
    told = [(entry["actor"], entry["action"], entry["details"]) for entry in entries]
    assert len(told) == 14 and told[:7] == told[7:]


@pytest.mark.shared_node
async def test_saving_overrides_unchanged_keeps_limits_that_no_rate_expresses(node, operator):
    burst = {"id": "burst", "limit": 9, "window_ms": 1500, "algorithm": "fixed"}
    budgets = {"sync": "2/second; 1,000/day"}
    tenant = await node.new_tenant(
        limits=[burst, "5/hour"], workflows=budgets, caps={"webhooks": 0}
    )
    shown = await operator.get(f"/tenants/{tenant['id']}")
    fields = {name: field(shown, name) for name in ("limits", "workflows.sync", "caps.webhooks")}
    assert fields["workflows.sync"] == "2/second; 1,000/day"
    await operator.submit(f"/tenants/{tenant['id']}/overrides", fields)
    assert await node.ok("GET", f"/v1/tenants/{tenant['id']}") == tenant


@pytest.mark.shared_node
async def test_a_key_is_shown_once_and_counts_against_the_cap(node, operator):
    page = f"/tenants/{(await node.new_tenant(caps={'api_keys': 1}))['id']}"

    async def secret_from(path, fields):
        return {"key": re.search(r"tg_live_\w{40}", text_of(await operator.post(path, fields)))[0]}

    first = await secret_from(f"{page}/keys", {"name": "One", "days": "7"})
    text = await operator.read(page)
    assert "1 of 1 active keys used" in text and "until 8 Jan 2100, 00:00:00 UTC" in text
    assert first["key"] not in text
    refused = await operator.post(f"{page}/keys")
    assert refused.status == 409 and "may have 1 active keys" in text_of(refused)
    key_id = (await node.verify(first))["key_id"]
    second = await secret_from(f"{page}/keys/{key_id}/rotate", {"grace_seconds": "0"})
    assert [(await node.verify(key))["valid"] for key in (first, second)] == [False, True]


async def test_the_table_is_searched_and_paged(node, operator, monkeypatch):
    monkeypatch.setattr("tidegate._server.console.page_context.ROWS_PER_PAGE", 2)
    assert "No tenants yet" in await operator.read("/tenants")
    for name in ("Oak 1", "Ølm a/b", "Oak 2", "Oak 100%"):
        await node.new_tenant(name=name)
    first = await operator.get("/tenants?search=+oak+")
    assert "Showing 2 tenants, oldest first. There are more." in text_of(first)
    last = await operator.read(link(first, "Next page"))
    assert "Oak 100%" in last and "Oak 2" not in last and "Next page" not in last
    for search, name in (("%25", "Oak 100%"), ("ølm", "Ølm"), ("A/B", "Ølm")):
        text = await operator.read(f"/tenants?search={search}")
        assert name in text and "1 tenant" in text
    assert "No tenant matches “Ash”" in await operator.read("/tenants?search=Ash")


async def test_a_banner_shows_while_metering_is_off(tmp_path, clock, redis):
    async with Node(tmp_path, clock.time, redis_url=redis.url, store_timeout_ms=30_000) as node:
        operator, key = await Operator.signed_in(node), await node.new_key()
        page = f"/tenants/{key['tenant_id']}"
        await node.verify(key)
        assert "1 of 1,000" in await operator.read(page)
        assert "Metering is off" not in await operator.read()
        redis.stop()
        for _ in range(3):
            await node.verify(key)
        for path in ("", page, ""):  # Looking adds no uncounted call.
            text = await operator.read(path)
            assert "at 1 Jan 2100, 00:00:00 UTC , and has had 3 uncounted calls" in text
            assert "Metering is off" in text and "No readings" in text


async def test_a_slow_ranking_does_not_hold_up_the_overview(node, operator, monkeypatch):
    ranked, rank = asyncio.Event(), ranking.TenantRanking._refresh_candidates

    async def slowly(*arguments):
        await ranked.wait()
        await rank(*arguments)

    async def shows_the_tenant():
        return "Near limit" in await operator.read()

    monkeypatch.setattr(ranking, "_REFRESH_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(ranking, "_MAX_CANDIDATE_AGE_SECONDS", 0)
    monkeypatch.setattr(ranking.TenantRanking, "_refresh_candidates", slowly)
    await node.verify(await node.new_key(await node.new_tenant(plan="trial")), cost=90)
    text = await operator.read()
    monkeypatch.setattr(ranking, "_MAX_CANDIDATE_AGE_SECONDS", 60)
    ranked.set()
    assert "Ranking the tenants" in text and "Allowed 1" in text
    await eventually(shows_the_tenant)


async def test_pages_show_buckets_units_shadows_and_unlimited_tenants(node, operator):
    limits = ["1/hour burst 9", "100 tokens/hour", {"rate": "1/hour", "shadow": True}]
    policy = {"units": ["tokens"], "default": {"limits": limits, "tenant_multiplier": 0}}
    await apply(node, policy | {"routes": {"POST /chat": {"amounts": {"tokens": 4_000}}}})
    key, free = await node.new_key(), await node.new_key(await node.new_tenant(limits="unlimited"))
    for each in (key, key, free):
        await node.verify(each, amounts={"tokens": 30})
    page = await operator.read(f"/tenants/{key['tenant_id']}")
    for words in ("2 of 9", "60 of 100", "Would refuse, but is a shadow", "Amounts tokens 60"):
        assert words in page
    assert f"shadow-key.1h would have refused 1 call of {key['hint']}" in page
    assert "would have refused Tenant By Would be denied Acme" in await operator.read()
    assert "shadow-key.1h 1" in await operator.read("/shadowed")
    assert "Shadows would deny shadow-key.1h 1" in page and "Limited by" not in page
    assert "UTC: 90 tokens" in await operator.read(link(await operator.get(), "tokens"))
    assert "Per key Override unlimited" in await operator.read(f"/tenants/{free['tenant_id']}")
    assert "Limited" not in await operator.read()
    assert "with overrides unlimited" in await operator.read("/tenants")
    for words in ("4,000 tokens", "1/hour burst 9"):
        assert words in await operator.read("/policy")
    draft = {"draft": 'units = ["tokens", "pages"]\n[default]\nlimits = "unlimited"'}
    assert "tokens, pages" in text_of(await operator.post("/policy/edit", draft))

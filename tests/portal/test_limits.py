"""The portal's own limits."""

import asyncio

from tests.console.operators import Operator, text_of
from tests.portal.visitors import Visitor, anonymous
from tidegate import Limit
from tidegate._server.portal import admission


async def test_a_tenant_that_reloads_is_refused_without_a_query(node, tenant, clock):
    visitor, again = [await Visitor.of(node, tenant) for _ in range(2)]
    key, neighbour = await node.new_key(tenant), await Visitor.of(node, await node.new_tenant())
    clock.advance(1_000)
    answers = await asyncio.gather(*(visitor.get("") for _ in range(210)))
    assert [answer.status for answer in answers].count(303) == 200

    with node.recording_sql() as statements:
        refused = await again.get("/usage")
    assert (refused.status, refused.headers["Retry-After"], statements) == (429, "1", [])
    assert "Try again in 1 s" in text_of(refused)
    await neighbour.read("/usage")
    assert (await node.verify(key))["code"] is None
    clock.advance(200)
    await visitor.read("/usage")


async def test_changes_have_a_limit_that_never_stops_a_revocation(node, tenant, monkeypatch):
    monkeypatch.setattr(admission, "CHANGES", Limit.parse("2/hour"))
    visitor = await Visitor.of(node, tenant)
    assert [(await visitor.submit("/keys")).status for _ in range(3)] == [200, 200, 429]
    first, _ = (await node.ok("GET", "/v1/keys"))["data"]
    assert (await visitor.submit("/keys", f"/{first['id']}/revoke")).status == 303
    assert (await visitor.post("/sign-out")).status == 303


async def test_wrong_tokens_cost_few_queries_and_keep_nobody_else_out(node, tenant, visitor):
    def guess(number):
        return anonymous(node, "GET", f"/portal/link?token={number:064}")

    with node.recording_sql() as statements:
        answers = await asyncio.gather(*map(guess, range(150)))
    assert [answer.status for answer in answers].count(404) == 120
    assert sum("portal_links" in each for each in statements) <= 122
    await visitor.read("/keys")
    await (await Visitor.of(node, tenant)).read("/keys")
    await (await Operator.signed_in(node)).read("/tenants")


async def test_an_ended_session_cannot_spend_its_tenants_requests(node, tenant, visitor):
    await visitor.post("/sign-out")
    current = await Visitor.of(node, tenant)
    await asyncio.gather(*(visitor.get("") for _ in range(210)))
    await current.read("/keys")


async def test_a_large_form_is_refused(visitor):
    assert (await visitor.submit("/keys", name="x" * 70_000)).status == 413

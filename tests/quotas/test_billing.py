"""Quotas, credits and statements on one server, as a vendor uses them."""

import csv
import io

import pytest

from tests.proxies.test_forward_auth import ask
from tests.quotas.conftest import new_customer, post
from tests.support.checks import DAY, check_body
from tests.support.periods import ms
from tidegate._core.periods import time_text

shared = pytest.mark.shared_node


@shared
async def test_use_comes_from_the_quota_and_then_from_credits(node):
    customer = await new_customer(node, "small")
    assert await customer.calls(12) == 10
    assert (await customer.grant(5)).status == 201
    assert await customer.calls(1, cost=3) == 1
    assert await customer.status("used", "remaining", "credits", "overage") == (13, 0, 2, 0)
    assert await customer.calls(3) == 2
    assert await customer.splits() == [(10, 5, 0)]
    thresholds = await customer.events("quota.threshold")
    assert sorted(each["percent"] for each in thresholds) == [80, 100]
    assert thresholds[0].keys() == {"unit", "period", "percent", "used", "limit", "period_end"}
    assert await customer.events("credits.exhausted") == [{"unit": None}]
    await customer.grant(1, "another")
    assert await customer.calls(2) == 1
    await customer.splits()
    assert len(await customer.events("credits.exhausted")) == 2


@shared
async def test_one_amount_spans_the_quota_credits_and_overage(node):
    customer = await new_customer(node, "metered")
    await customer.grant(300, unit="Tokens")
    assert await customer.calls(1, amounts={"tokens": 1_500}) == 1
    await customer.grant(1_000, "later", unit="tokens")
    assert await customer.splits() == [(1_000, 300, 200)]
    assert await customer.status("credits", "overage") == (1_000, 200)


@shared
async def test_a_payment_webhook_that_is_sent_twice_grants_once(node):
    customer, neighbour = [await new_customer(node, "prepaid") for _ in range(2)]
    answers = [await customer.grant(amount) for amount in (5, 5, 6)]
    assert [each.status for each in answers] == [201, 200, 409]
    assert answers[0].json == answers[1].json
    assert (await neighbour.grant(5)).status == 201
    assert (await customer.grant(-2, "refund", note="One was unused")).status == 201
    assert (await customer.grant(9, "trial", env="test")).status == 201
    assert await customer.calls(4) == 3
    listed = (await node.ok("GET", f"{customer.path}/credits?env=live"))["data"]
    assert [(each["id"], each["amount"]) for each in listed] == [("pack", 5), ("refund", -2)]
    audited = (await node.ok("GET", "/v1/audit"))["data"]
    assert [each["action"] for each in audited].count("credits.granted") == 4


@shared
async def test_bad_input_names_its_field_and_changes_nothing(node):
    customer = await new_customer(node, "prepaid")
    for amount in (0, -1, 1.5, True, "5", 10**15):
        assert list((await customer.grant(amount)).bad_fields) == ["amount"]
    assert "did you mean 'tokens'" in (await customer.grant(1, unit="token")).bad_fields["unit"][0]
    for fields, place in [
        ({"billing_anchor": "2030-02-30T00:00:00Z"}, "billing_anchor"),
        ({"quotas": "5/hour"}, "quotas"),
        ({"quotas": "5 pages/day"}, "quotas"),
        ({"quotas": ["5/day", "6 per day"]}, "quotas.1"),
        ({"quotas": [{"rate": "5/day", "notify": [0]}]}, "quotas.0.notify"),
        ({"quotas": [{"rate": "5/day", "overage": "bill"}]}, "quotas.0.overage"),
        ({"quotas": [{"limit": 5}]}, "quotas.0.period"),
    ]:
        assert list((await node.call("PATCH", customer.path, fields)).bad_fields) == [place]
    assert await customer.calls(1) == 0


@shared
async def test_overrides_of_limits_and_of_quotas_leave_each_other_alone(node):
    customer = await new_customer(node, "small", limits="12/hour")
    assert await customer.calls(11) == 10
    assert (await customer.edit(quotas=[]))["quotas"] == []
    assert await customer.calls(3) == 2


@shared
async def test_the_check_and_reset_routes_cannot_reach_a_quota(node):
    customer = await new_customer(node, "small")
    await customer.calls(4)
    alike = {"id": "quota.month", "limit": 10, "algorithm": "calendar", "period": "month"}
    alike |= {"scope": "tenant", "takes_credits": True}
    body = check_body(project_id=node.workspace.project_id, tenant_id=customer.id, limits=[alike])
    await node.ok("POST", "/v1/ratelimit/check", body)
    await node.ok("POST", "/v1/ratelimit/reset", body)
    await node.ok("POST", "/v1/ratelimit/operations", {"operations": [body | {"kind": "reset"}]})
    assert await customer.status("used") == (4,)


@shared
async def test_another_workspace_cannot_write_to_the_books(node):
    customer, stranger = await new_customer(node, "small"), await node.new_workspace()
    quota = {"limit": 10, "period": "month", "takes_credits": True}
    body = check_body(project_id=node.workspace.project_id, tenant_id=customer.id, limits=[quota])
    call = {"operations": [body]}
    await node.ok("POST", "/v1/ratelimit/operations", call, key=stranger.secret_key)
    path = f"/v1/statements?project_id={stranger.project_id}"
    assert (await node.ok("GET", path, key=stranger.secret_key))["data"] == []
    assert await customer.splits() == []


@shared
async def test_statements_are_paged_and_a_csv_never_holds_a_formula(node):
    names = ["=1+1", " @SUM(A1)", "a;+2", 'Zoë, "Z"']
    for name in names:
        await (await new_customer(node, "small", external_id=name)).calls(1)
    path = f"/v1/statements?project_id={node.workspace.project_id}"
    first = await node.ok("GET", f"{path}&limit=3&totalCount=true")
    rest = await node.ok("GET", f"{path}&cursor={first['meta']['nextCursor']}")
    assert first["meta"]["totalCount"] == 4
    assert {row["external_id"] for row in first["data"] + rest["data"]} == set(names)
    rows = list(
        csv.DictReader(io.StringIO((await node.call("GET", f"{path}&format=csv")).body.decode()))
    )
    assert {row["external_id"] for row in rows} == {"'=1+1", "' @SUM(A1)", "a;'+2", names[3]}
    assert rows[0].keys() == first["data"][0].keys()
    assert len((await node.ok("GET", f"{path}&external_id=a;%2B2"))["data"]) == 1
    assert (await node.call("GET", f"{path}&cursor=x")).bad_fields.keys() == {"cursor"}


async def test_a_refusal_says_when_the_quota_resets(node, clock):
    customer = await new_customer(node, "small", billing_anchor="2099-01-31T09:30:45Z")
    await customer.calls(10)
    answer = await ask(node, customer.key)
    assert answer.error == (429, "QUOTA_EXCEEDED")
    assert (
        answer.json["details"] | {"unit": None, "resetsAt": "2100-01-31T09:30:00Z"}
        == answer.json["details"]
    )
    assert int(answer.headers["Retry-After"]) * 1000 == ms("2100-01-31T09:30:00Z") - clock()
    await customer.edit(plan="prepaid")
    answer = await ask(node, customer.key)
    assert answer.error == (429, "QUOTA_EXCEEDED") and "Retry-After" not in answer.headers


async def test_a_statement_stays_right_through_changes(node, clock):
    customer = await new_customer(node, "large", external_id="cus_1")
    assert await customer.calls(1, cost=60) == 1
    await customer.edit(plan="small")
    await customer.grant(7)
    assert await customer.calls(2, cost=4) == 1
    clock.advance(DAY)
    await customer.edit(billing_anchor="2100-01-20T00:00:00Z")
    assert await customer.status("used", "credits", "period_start", "period_end") == (
        0,
        3,
        "2100-01-02T00:00:00Z",
        "2100-01-20T00:00:00Z",
    )
    assert await customer.calls(2, cost=6) == 2
    clock.advance(20 * DAY)
    assert await customer.calls(1) == 1
    await node.ok("DELETE", customer.path)
    assert await customer.splits() == [(60, 4, 0), (10, 2, 0), (1, 0, 0)]
    rows = await customer.statements()
    assert [(row["period_end"][5:10], row["closed"], row["external_id"]) for row in rows[:2]] == [
        ("01-02", True, "cus_1"),
        ("01-20", True, "cus_1"),
    ]


async def test_ingested_calls_count_once_in_the_period_of_their_time(node, clock):
    customer = await new_customer(node, "small")
    await customer.grant(2)
    for _ in range(2):
        await customer.ingest("now", time_text(clock()), 13)
    await customer.ingest("charged", time_text(clock()), 50, metered=True)
    await customer.ingest("denied", time_text(clock()), 50, allowed=False)
    await customer.ingest("late", time_text(clock() - DAY), 14)
    assert await customer.status("used", "credits", "overage") == (13, 0, 1)
    await post(node)
    assert await customer.calls(1) == 0
    assert await customer.splits() == [(10, 0, 4), (10, 2, 1)]
    clock.advance(DAY)
    await customer.edit(billing_anchor="2100-01-20T00:00:00Z")
    await customer.ingest("before the anchor", time_text(clock() - 3_600_000), 1)
    assert (await customer.splits())[1:] == [(10, 2, 2), (0, 0, 0)]


async def test_calls_make_no_sql_and_one_round_writes_each_tenant_once(node):
    customer = await new_customer(node, "large")
    await customer.calls(1)
    await post(node)
    keeper = node.app.state.quotas.bookkeeper
    async with keeper._workspaces[node.workspace.workspace_id].lock:
        with node.recording_sql() as statements:
            await customer.calls(50)
        assert statements == []
    with node.recording_sql() as statements:
        await post(node)
    assert sum(each.startswith("UPDATE quota_periods") for each in statements) == 1


@shared
async def test_a_reset_forgets_quotas_only_if_asked_and_statements_keep_the_use(node):
    daily = {"rate": "10/day", "algorithm": "calendar"}
    customer = await new_customer(node, "small", limits=[daily])
    await customer.calls(10)
    await node.ok("POST", f"{customer.path}/reset", {})
    assert (await node.verify(customer.key))["verdict"]["limits"][0]["remaining"] == 10
    assert await customer.calls(1) == 0
    await node.ok("POST", f"{customer.path}/reset", {"quotas": True})
    assert await customer.status("used", "remaining") == (0, 10)
    assert await customer.calls(9) == 9
    assert await customer.splits() == [(19, 0, 0)]
    assert len(await customer.events("quota.threshold")) == 2

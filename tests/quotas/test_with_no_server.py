"""Quotas through the middleware, counted on the gate's own store."""

import re
import uuid
from datetime import date, datetime

import pytest

from tests.quotas.shop import POLICY, Shop, refusal
from tidegate import Caller, Gate, Policy, TidegateError
from tidegate._counters.opening import open_store


@pytest.fixture(params=["asgi-memory", "wsgi-memory", "asgi-redis", "wsgi-redis"])
def shop(request, clock):
    interface, store = request.param.split("-")
    url = request.getfixturevalue("shared_redis").url if store == "redis" else "memory://"
    with Gate(namespace=uuid.uuid4().hex) as gate:
        gate._backend.store = open_store(url, "open", 20, clock.time)
        policy = Policy.from_dict(POLICY)
        shop = Shop(interface, gate=gate, policy=policy, identify=lambda request: shop.caller)
        yield shop


def caller(plan, **fields):
    usual = {"key": "k1", "tenant": "acme", "billing_anchor": "2096-01-31T09:30:45Z"}
    return Caller(plan=plan, **usual | fields)


def move_to(clock, time):
    clock.advance(round(datetime.fromisoformat(time).timestamp() * 1000) - clock.ms)


def test_a_month_runs_from_the_caller_s_anchor_over_all_of_its_keys(shop, clock):
    shop.caller = caller("small")
    assert shop("POST /export").quota == (3, 1)
    shop.caller = caller("small", key="k2")
    assert (shop.passes(1, "POST /export"), shop.passes(2)) == (0, 1)
    refused = shop()
    assert refusal(refused) == ("QUOTA_EXCEEDED", None)
    assert refused.json()["details"]["resetsAt"] == "2100-01-31T09:30:00Z"
    assert refused.headers["Retry-After"] == str(30 * 86_400 + 9 * 3_600 + 1_800)
    assert shop("GET /free").quota == (3, 0)
    move_to(clock, "2100-01-31T09:29:59.999Z")
    assert shop.passes(1) == 0
    clock.advance(1)
    assert shop.passes(4) == 3
    assert shop().json()["details"]["resetsAt"] == "2100-02-28T09:30:00Z"


def test_each_tenant_has_its_own_anchor_and_use(shop):
    for tenant, anchor, resets_at in [
        ("a", date(2099, 6, 15), "2100-01-15T00:00:00Z"),
        ("b", None, "2100-02-01T00:00:00Z"),
        ("c", "2150-03-10T01:00:00+02:00", "2100-01-09T23:00:00Z"),
    ]:
        shop.caller = Caller(external_id=tenant, plan="small", billing_anchor=anchor)
        assert shop.passes(4) == 3
        assert shop().json()["details"]["resetsAt"] == resets_at


def test_a_plan_change_keeps_the_use_and_a_limit_s_refusal_spends_none(shop):
    shop.caller = caller("hurried")
    assert shop.passes(4) == 2
    assert refusal(shop()) == ("RATE_LIMITED", None)
    shop.caller = caller("large")
    assert shop.passes(5) == 3
    shop.caller = caller("prepaid")
    assert "Retry-After" not in shop().headers


def test_only_what_was_settled_stays_charged(shop):
    shop.caller = caller("tokens")
    assert shop.passes(3, "POST /chat", status=500) == 3
    assert shop.passes(7, "POST /chat", settle=100) == 7
    assert refusal(shop("POST /chat")) == refusal(shop(reserve=301)) == ("QUOTA_EXCEEDED", "tokens")
    assert "Retry-After" not in shop(reserve=1_001).headers
    assert shop(reserve=300).quota == (10, 2)
    assert shop.passes(1, reserve=1) == 0


def test_overage_is_never_refused(shop):
    shop.caller = caller("metered")
    assert shop.passes(4, "POST /chat") + shop.passes(1, reserve=5_000) == 5


@pytest.mark.parametrize(("used", "left"), [(0, 1_000), (450, 950)])
def test_a_late_settle_refunds_the_old_period_and_charges_the_new_one(shop, clock, used, left):
    shop.caller = caller("tokens")
    move_to(clock, "2100-01-31T09:29:59.999Z")
    assert shop.passes(1, "POST /chat", meanwhile=lambda: clock.advance(1), settle=used) == 1
    assert [shop.passes(1, reserve=amount) for amount in (left + 1, left)] == [0, 1]


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("", "like '1,000/month'"),
        ("1000 monthly", "like '1,000/month'"),
        ("1000/quarter", "use day, week, month, year"),
        ("1000/yaer", "did you mean 'year'?"),
    ],
)
def test_the_advice_for_a_bad_quota_is_a_valid_quota(given, advice):
    with pytest.raises(TidegateError, match=re.escape(advice)):
        Policy.from_dict({"default": {"quotas": given}})

"""Quotas and credits through the middleware against a server, and the statements that follow."""

import json
from contextlib import ExitStack, suppress

import pytest

from tests.compatibility.test_mixed_versions import OLD_MIDDLEWARE
from tests.quotas.shop import POLICY, Shop, refusal
from tests.support import released
from tests.support.processes import wait_until
from tests.support.project import bearer
from tidegate import Caller, Gate, Policy
from tidegate._sdk.remote import feed


class Customer:
    def __init__(self, project, plan):
        project.set_policy(POLICY)
        self.project = project
        self.tenant = project.new_tenant(plan=plan, external_id="cus_42")
        self.key, self.path = project.new_key(self.tenant), f"/v1/tenants/{self.tenant['id']}"

    def grant(self, amount, **fields):
        self.project.ok(
            "POST", f"{self.path}/credits", {"id": str(amount), "amount": amount} | fields
        )

    def status(self, name):
        return [quota[name] for quota in self.project.ok("GET", f"{self.path}/status")["quotas"]]

    def splits(self):
        """Returns each statement's unit, `included`, `credits_used` and `overage`."""
        rows = self.project.ok("GET", f"/v1/statements?project_id={self.project.id}")["data"]
        return [
            (r["unit"], r["included"], r["credits_used"], r["overage"]) for r in rows if r["used"]
        ]

    def expect_statements(self, *splits):
        with suppress(AssertionError):
            wait_until(lambda: self.splits() == list(splits))
        assert self.splits() == list(splits)


@pytest.fixture(params=["asgi-api_keys", "wsgi-api_keys", "asgi-external_id", "wsgi-external_id"])
def sell(request, project, relay, cooldown, monkeypatch):
    """Gives a tenant on a plan, and an application that it calls."""
    interface, naming = request.param.split("-")
    monkeypatch.setattr(feed, "START_WAIT_SECONDS", 60)
    monkeypatch.setattr(feed, "_RETRY_SECONDS", (0.02, 0.02))

    def sell(plan, **options):
        customer, gate = (
            Customer(project, plan),
            gates.enter_context(Gate(relay.url, **project.options)),
        )
        if naming == "api_keys":
            options["api_keys"] = True
        else:
            options["identify"] = lambda request: Caller(external_id="cus_42", key="k1")
        shop = Shop(interface, gate=gate, **options)
        shop.headers, shop.gate = bearer(customer.key), gate
        return customer, shop

    with ExitStack() as gates:
        yield sell


def report_usage(shop):
    assert shop.gate._backend.store.reporter.flush() is None


def test_a_grant_reaches_the_sdk_and_reported_usage_is_not_counted_again(sell, project):
    customer, shop = sell("small")
    project.verify(customer.key)
    assert shop.passes(3, "GET /plain") == 2
    assert refusal(shop()) == ("QUOTA_EXCEEDED", None)
    customer.grant(3)
    wait_until(lambda: shop("GET /free").quota == (3, 3))
    assert shop.passes(2, status=503) == 2
    assert (shop.passes(2, "POST /export"), shop.passes(2)) == (1, 1)
    report_usage(shop)
    assert project.usage(f"tenant_id={customer.tenant['id']}")[1] == 4
    customer.expect_statements((None, 3, 3, 0))
    assert (customer.status("used"), customer.status("credits")) == ([6], [0])


def test_a_statement_has_what_was_settled(sell):
    customer, shop = sell("tokens")
    customer.grant(500, unit="tokens")
    wait_until(lambda: shop.passes(1, reserve=1_500, status=500))
    assert shop.passes(1, "POST /chat", settle=100) + shop.passes(1, reserve=1_300, settle=950) == 2
    assert refusal(shop(reserve=451)) == ("QUOTA_EXCEEDED", "tokens")
    assert shop.passes(1, "POST /chat", settle=470) == 1  # What is above its estimate is owed.
    report_usage(shop)
    customer.expect_statements((None, 3, 0, 0), ("tokens", 1_000, 500, 20))
    assert customer.status("used") == [3, 1_520]


def test_a_settle_after_the_period_has_closed_corrects_its_statement(sell, project):
    customer, shop = sell("metered")
    assert shop.passes(1, "POST /chat", settle=900) == 1

    def start_a_new_period():
        project.ok("PATCH", customer.path, {"billing_anchor": "2020-01-17T05:43:00Z"})
        customer.expect_statements(("tokens", 1_000, 0, 300))

    assert shop.passes(1, "POST /chat", meanwhile=start_a_new_period, settle=150) == 1
    report_usage(shop)
    customer.expect_statements(("tokens", 1_000, 0, 50))
    assert customer.status("used") == [0]


def test_calls_that_passed_in_an_outage_count_once_it_is_over(sell, relay, cooldown):
    customer, shop = sell("tokens")
    customer.grant(100, unit="tokens")
    assert shop.passes(1, "POST /chat") == 1
    relay.go_down()
    shop("GET /free")  # A call whose answer is lost may have been charged, and isn't reported.
    assert shop.passes(3, "POST /chat", settle=300) == 3
    assert (shop("POST /chat", status=500).status, shop("POST /pay").status) == (500, 503)
    relay.mode = "up"
    wait_until(lambda: cooldown() or "X-RateLimit-Limit" in shop("GET /free").headers)
    report_usage(shop)
    customer.expect_statements((None, 4, 0, 0), ("tokens", 1_000, 100, 200))
    wait_until(lambda: customer.status("used") == [4, 1_300])
    assert refusal(shop("POST /chat")) == ("QUOTA_EXCEEDED", "tokens")


def test_a_call_whose_answer_was_lost_counts_once(sell, relay):
    customer, shop = sell("large")
    assert shop.passes(1, "GET /plain") == 1
    relay.mode = "lose"
    assert "X-RateLimit-Limit" not in shop("GET /plain").headers
    relay.mode = "up"
    report_usage(shop)
    customer.expect_statements((None, 2, 0, 0))


def test_an_application_with_its_own_policy_is_still_billed_once(project):
    customer = Customer(project, "small")
    caller = Caller(external_id="cus_42", key="k1")
    for plan in ({}, {"quotas": "3/month"}):
        policy = Policy.from_dict({"plans": {"small": plan}})
        with Gate(project.server.url, **project.options) as gate:
            assert Shop("wsgi", gate=gate, policy=policy, identify=lambda _: caller).passes(1) == 1
    customer.expect_statements((None, 2, 0, 0))


def test_a_0_1_sdk_refuses_nothing_for_a_quota_but_its_calls_are_billed(project):
    customer = Customer(project, "small")
    customer.grant(1)
    project.ok(
        "PATCH", customer.path, {"quotas": "2/month", "billing_anchor": "2020-01-17T05:43:00Z"}
    )
    given = project.server.url, project.options, [("/", customer.key["key"])] * 5
    assert json.loads(released.run(OLD_MIDDLEWARE, *map(json.dumps, given))) == [[200, 1000]] * 5
    customer.expect_statements((None, 2, 1, 2))
    wait_until(lambda: customer.status("used") == [5])
    assert project.verify(customer.key)["verdict"]["denied_by"] == "quota.month"

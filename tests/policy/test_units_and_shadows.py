"""Units, buckets, shadows and `unlimited` in a policy and in overrides."""

import pytest

from tidegate import Policy, TidegateError
from tidegate._core.policy import key_overrides, parse_policy, resolve, tenant_overrides
from tidegate._core.policy.routes import combine
from tidegate._server.console.policy_toml import policy_toml

POLICY = parse_policy(b"""
units = ["Tokens", "pages"]

[default]
limits = [
  "600/minute", "200,000 tokens/minute", "10/second burst 50", { rate = "5/minute", shadow = true }
]

refund_on = ["5XX", "404"]

[plans.streams]
limits = "8 concurrent"

[plans.internal]
limits = "Unlimited"

[plans.huge]
limits = [{ rate = "999,999,999,999,999 tokens/day", algorithm = "fixed" }, "1/s burst 999,999,999"]

[routes."POST /chat"]
amounts = { tokens = 4000 }
limits = ["9 pages/day", "3/hour"]

[routes."POST /free"]
cost = 0
refund_on = []
amounts = { tokens = 1 }
""")


def sizes(allowance):
    return {limit.id: limit.burst or limit.limit for limit in allowance.limits}


def test_each_kind_gets_an_id_and_a_twin_of_its_own():
    assert sizes(resolve(POLICY)) == {
        "key.1m": 600,
        "key-tokens.1m": 200_000,
        "key-bucket.1s": 50,
        "shadow-key.1m": 5,
        "tenant.1m": 3_000,
        "tenant-tokens.1m": 1_000_000,
        "tenant-bucket.1s": 250,
        "shadow-tenant.1m": 25,
    }
    assert list(sizes(resolve(POLICY, "huge")).values())[2:] == [10**15 - 1, 10**9]


def test_a_policy_reads_back_from_its_document_and_from_the_editors_text():
    assert Policy.from_dict(POLICY.document()) == POLICY
    assert parse_policy(policy_toml(POLICY).encode()) == POLICY
    assert '{ rate = "5/minute", shadow = true }' in policy_toml(POLICY)
    assert "units" not in Policy.from_dict({}).document()


def test_unlimited_inherits_nothing_but_leaves_other_levels_alone():
    unlimited, chat = {"limits": "unlimited"}, POLICY.routes[0]
    assert resolve(POLICY, "internal").limits == ()
    assert resolve(POLICY, None, tenant_overrides(unlimited)).limits == ()
    assert len(resolve(POLICY, "internal", route=chat).limits) == 2
    own_key = resolve(POLICY, "internal", None, key_overrides({"limits": "5/hour"}))
    assert sizes(own_key) == {"key.1h": 5}
    free_key = resolve(POLICY, None, None, key_overrides(unlimited))
    assert {limit.scope for limit in free_key.limits} == {"tenant"}
    assert tenant_overrides(unlimited).document() == unlimited


def test_a_free_route_still_charges_its_amounts():
    allowance = resolve(POLICY, route=POLICY.routes[1])
    assert (list(sizes(allowance)), allowance.cost) == (["key-tokens.1m", "tenant-tokens.1m"], 1)


def route(**fields):
    return {"routes": {"POST /a": fields}}


def limits(*items):
    return {"plans": {"a": {"limits": list(items)}}}


@pytest.mark.parametrize(
    ("given", "place", "cause"),
    [
        (limits("5 token/day"), "plans.a.limits", "did you mean 'tokens'"),
        (limits("5 pages/day"), "plans.a.limits", "add it to the policy's units"),
        (route(limits="5 token/day"), "routes.POST /a.limits", "did you mean 'tokens'"),
        (route(amounts={"token": 1}), "routes.POST /a.amounts.token", "did you mean 'tokens'"),
        (route(amounts={"tokens": -1}), "routes.POST /a.amounts.tokens", "must be an integer"),
        (route(amounts={"tokens": True}), "routes.POST /a.amounts.tokens", "must be an integer"),
        (route(amounts=5), "routes.POST /a.amounts", "must be a table"),
        (route(amounts={"tokens": 1}, exempt=True), "routes.POST /a.exempt", "amounts"),
        (route(ip="5 tokens/day"), "routes.POST /a.ip", "can't have a unit"),
        (route(limits="unlimited"), "routes.POST /a.limits", "of a plan"),
        ({"default": {"workflows": {"sync": "1 tokens/s"}}}, "default.workflows.sync", "a unit"),
        ({"default": {"units": ["tokens"]}}, "default.units", "top of the file"),
        (limits({"rate": "1/s burst 5", "algorithm": "fixed"}), "plans.a.limits.0.burst", "bucket"),
        (limits({"rate": "1/s", "limit": 2}), "plans.a.limits.0.limit", "differs"),
        (limits({"rate": "1/s; 2/m"}), "plans.a.limits.0.rate", "several"),
        (limits("unlimited", "1/s"), "plans.a.limits.0", "whole `limits`"),
        (limits(), "plans.a.limits", "not 0"),
        (
            {"default": {"workflows": {"sync": "1 concurrent"}}},
            "default.workflows.sync",
            "concurrent",
        ),
        (route(refund_on=["5xx", 600]), "routes.POST /a.refund_on.1", "200 to 599"),
        ({"default": {"refund_on": True}}, "default.refund_on", "200 to 599"),
        ({"plans": {"a": {"refund_on": 500}}}, "plans.a.refund_on", "not set per plan"),
        ({"units": ["requests"]}, "units.0", "is not a unit"),
        ({"units": {"tokens": 1}}, "units", "must be a list"),
    ],
)
def test_an_error_names_its_place_and_cause(given, place, cause):
    with pytest.raises(TidegateError) as raised:
        Policy.from_dict({"units": ["tokens"]} | given)
    ((found, (problem,)),) = raised.value.details["fieldErrors"].items()
    assert found == place and cause in problem


def test_limits_must_fit_beside_the_route_with_most_of_their_unit():
    routes = {
        "/many": {"limits": [f"1/{n}s" for n in range(1, 7)]},
        "/tokens": {"limits": [f"1 tokens/{n}s" for n in range(1, 6)]},
    }
    policy = Policy.from_dict({"units": ["tokens"], "routes": routes})
    with pytest.raises(TidegateError, match=r"'\* /tokens', must hold at most 8 limits on tokens"):
        resolve(policy, None, tenant_overrides({"limits": "1 tokens/hour; 1 tokens/day"}))


def test_a_concurrent_limit_gets_a_twin_and_holds_on_a_free_route():
    allowance = resolve(POLICY, "streams", route=POLICY.routes[1])
    assert (sizes(allowance), allowance.cost) == ({"key.concurrent": 8, "tenant.concurrent": 40}, 1)


def test_two_buckets_under_one_id_keep_the_smaller_rate_and_the_smaller_burst():
    first, second = (
        Policy.from_dict(route(limits=rate)).routes[0] for rate in ("20/h burst 2", "10/h burst 99")
    )
    for both in (combine(first, second), combine(second, first)):
        assert [(limit.limit, limit.burst) for limit in both.limits] == [(10, 2)]

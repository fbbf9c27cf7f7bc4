import uuid

import pytest

from tidegate import Caller, Policy, TidegateError
from tidegate._core.policy import (
    BUILT_IN_POLICY,
    key_overrides,
    partner_subject,
    resolve,
    tenant_overrides,
)


def sizes(limits):
    return {limit.id: limit.limit for limit in limits}


@pytest.mark.parametrize(
    ("plan", "hourly", "sync"),
    [
        (None, 1_000, 30),
        ("trial", 100, 30),
        ("Starter", 500, 1_500),
        ("ESSENTIALS", 2_000, 1_500),
        ("command", 10_000, 1_500),
        ("enterprise", 20_000, 1_500),
    ],
)
def test_the_built_in_plans(plan, hourly, sync):
    allowance = resolve(BUILT_IN_POLICY, plan)
    assert sizes(allowance.limits) == {"key.1h": hourly, "tenant.1h": 5 * hourly}
    assert sizes(allowance.workflows["sync"]) == {"workflow-sync.1m": sync}
    assert sizes(allowance.workflows["async"]) == {"workflow-async.1m": 10 * sync}
    assert allowance.caps == {"api_keys": 25, "webhooks": 50}


def test_an_unknown_plan_is_refused_with_the_nearest():
    with pytest.raises(TidegateError, match="did you mean 'starter'"):
        resolve(BUILT_IN_POLICY, "startr")


def test_overrides_replace_field_by_field_and_twins_come_from_the_tenant():
    tenant = tenant_overrides({"limits": "10/minute", "caps": {"api_keys": 2}, "workflows": None})
    allowance = resolve(BUILT_IN_POLICY, "starter", tenant, key_overrides({"limits": "7/day"}))
    assert sizes(allowance.limits) == {"key.1d": 7, "tenant.1m": 50}
    assert allowance.caps == {"api_keys": 2, "webhooks": 50}
    assert sizes(allowance.workflows["sync"]) == {"workflow-sync.1m": 1_500}
    assert tenant_overrides(tenant.document()) == tenant


def test_a_key_cannot_set_a_tenant_limit():
    with pytest.raises(TidegateError, match=r"limits\.0\.scope"):
        key_overrides({"limits": [{"limit": 1, "window_ms": 1000, "scope": "tenant"}]})


@pytest.mark.parametrize(
    ("default", "expected"),
    [
        ({"limits": "9/s", "tenant_multiplier": 0}, {"key.1s": 9}),
        ({"limits": "900000000/s"}, {"key.1s": 900_000_000, "tenant.1s": 1_000_000_000}),
        (
            {"limits": ["2/s", {"limit": 3, "window_ms": 1000, "scope": "tenant"}]},
            {"key.1s": 2, "tenant.1s": 3},
        ),
        (
            {"limits": ["2/s", {"id": "burst", "limit": 3, "window_ms": 1000}]},
            {"key.1s": 2, "burst": 3, "tenant.1s": 10, "tenant-2.1s": 15},
        ),
    ],
)
def test_twins(default, expected):
    assert sizes(resolve(Policy.from_dict({"default": default})).limits) == expected


def test_overrides_must_fit_beside_every_route():
    shared = {"id": "shared", "limit": 1, "window_ms": 1000}
    policy = Policy.from_dict({"routes": {"/a": {"limits": "1/s;1/m"}, "/b": {"limits": [shared]}}})
    with pytest.raises(TidegateError, match=r"/a.*not 10"):
        resolve(policy, None, tenant_overrides({"limits": "1/s;1/m;1/h;1/d"}))
    with pytest.raises(TidegateError, match=r"/b.*repeated"):
        resolve(policy, None, None, key_overrides({"limits": [shared]}))


def test_stored_names_never_change():
    policy = Policy.from_dict({"routes": {"POST /exports/{id}": {"limits": "3/minute"}}})
    assert policy.routes[0].limits[0].id == "post-exports-id-06a9e045.1m"
    practice, client = uuid.UUID(int=2**127 - 1), str(uuid.UUID(int=2**126 - 1))
    expected = str(uuid.uuid5(practice, client))
    assert partner_subject(str(practice).upper(), client.upper()) == expected
    assert partner_subject("a", "b") == str(uuid.uuid5(uuid.uuid5(uuid.NAMESPACE_URL, "a"), "b"))


@pytest.mark.parametrize("fields", [{"key": 7}, {}, {"key": "k", "client": "c"}])
def test_a_caller_that_cannot_be_counted_is_refused(fields):
    with pytest.raises(TidegateError, match="VALIDATION_FAILED"):
        Caller(**fields)

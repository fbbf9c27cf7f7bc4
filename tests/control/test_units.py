"""Units, buckets, shadows and `unlimited` on a server, from its policy to its usage."""

import pytest

from tests.proxies.test_forward_auth import ask
from tests.support.node import Node

LARGEST, MAX_TOTAL = 10**15 - 1, 2**53 - 1
POLICY = {
    "units": ["tokens"],
    "default": {
        "limits": ["1/hour burst 9", "100 tokens/hour", {"rate": "1/hour", "shadow": True}],
        "tenant_multiplier": 0,
        "ip": [{"rate": "2/hour", "shadow": True}],
    },
    "plans": {"internal": {"limits": "unlimited"}},
    "routes": {"POST /chat": {"amounts": {"tokens": 40}}},
}


@pytest.fixture
async def node(node):
    await node.ok("PUT", f"/v1/projects/{node.workspace.project_id}/policy", POLICY)
    return node


async def usage(node, query=""):
    path = f"/v1/usage?project_id={node.workspace.project_id}&{query}"
    (row,) = (await node.ok("GET", path))["data"]
    return row


def remaining(answer):
    return [state["remaining"] for state in answer["verdict"]["limits"]]


@pytest.mark.shared_node
async def test_verify_charges_amounts_and_usage_records_them(node):
    key, other = await node.new_key(), await node.new_key()
    answers = [await node.verify(key, amounts={"tokens": amount}) for amount in (60, 30, 11)]
    assert [remaining(each) for each in answers] == [[8, 40, 0], [7, 10, 0], [7, 10, 0]]
    assert answers[1]["verdict"]["shadow_denied_by"] == ["shadow-key.1h"]
    assert (await node.verify(key, cost=0))["verdict"]["skipped"] == ["key-tokens.1h"]
    await node.verify(other, amounts={"tokens": 5})
    row = await usage(node, f"key_id={key['id']}")
    assert (row["allowed"], row["denied_by"]) == (2, {"key-tokens.1h": 1})
    assert (row["amounts"], row["shadow_denied_by"]) == ({"tokens": 90}, {"shadow-key.1h": 2})
    assert (await usage(node))["amounts"] == {"tokens": 95}


@pytest.mark.shared_node
async def test_verify_refuses_a_bad_amount_and_charges_nothing(node):
    key = await node.new_key()
    body = {"project_id": node.workspace.project_id, "key": key["key"]}
    for unit, amount, cause in [
        ("token", 1, "did you mean 'tokens'"),
        ("Tokens", 1, "the name must be"),
        *(("tokens", bad, "must be an integer") for bad in (-1, 0.5, True, LARGEST + 1, None)),
    ]:
        answer = await node.call("POST", "/v1/keys/verify", body | {"amounts": {unit: amount}})
        assert cause in answer.bad_fields[f"amounts.{unit}"][0]
    assert remaining(await node.verify(key, amounts={"tokens": 1.0})) == [8, 99, 0]


@pytest.mark.shared_node
async def test_forward_auth_charges_a_routes_amounts_and_counts_both_shadows(node):
    key = await node.new_key()
    assert [(await ask(node, key, line="POST /chat")).status for _ in range(3)] == [200, 200, 429]
    row = await usage(node)
    assert row["amounts"] == {"tokens": 80}
    assert row["shadow_denied_by"] == {"shadow-key.1h": 2, "shadow-ip.1h": 1}


@pytest.mark.shared_node
async def test_overrides_take_every_kind_and_only_declared_units(node, project):
    tenant = await node.new_tenant(limits="unlimited")
    free = await node.new_key(tenant)
    own = await node.new_key(tenant, limits=f"{LARGEST} tokens/day burst 5")
    unbound = await node.new_key(limits="Unlimited")
    on_plan = await node.new_key(await node.new_tenant(plan="internal"))
    assert (tenant["limits"], unbound["limits"]) == ("unlimited", "unlimited")
    for key in (free, unbound, on_plan):
        verdict = (await node.verify(key))["verdict"]
        assert (verdict["allowed"], verdict["limits"], verdict["headers"]) == (True, [], {})
        assert (await ask(node, key)).status == 200
    assert remaining(await node.verify(own, amounts={"tokens": 2})) == [3]
    for path in (f"/v1/tenants/{tenant['id']}", f"/v1/keys/{free['id']}"):
        answer = await node.call("PATCH", path, {"limits": "5 token/day"})
        assert "did you mean 'tokens'" in answer.bad_fields["limits"][0]
    dropped = await node.call("PUT", f"{project}/policy", {"plans": POLICY["plans"]})
    assert (dropped.status, dropped.json["details"]) == (409, {"keyId": own["id"]})


@pytest.mark.shared_node
async def test_totals_saturate_and_a_denied_calls_amounts_are_left_out(node):
    at = "2100-01-01T00:00:00Z"
    event = {"at": at, "route": "", "allowed": True, "count": 1, "amounts": {"bytes": LARGEST}}
    denied = event | {"allowed": False, "amounts": {"pages": 1}}
    batch = {"project_id": node.workspace.project_id, "events": [*[event] * 5, denied]}
    for batch_id, total in (("a", 5 * LARGEST), ("b", MAX_TOTAL)):
        await node.ok("POST", "/v1/ingest", batch | {"batch_id": batch_id})
        assert (await usage(node))["amounts"] == {"bytes": total}
    bad = batch | {"batch_id": "c", "events": [event | {"amounts": {"bytes": -1}}]}
    assert list((await node.call("POST", "/v1/ingest", bad)).bad_fields) == [
        "events.0.amounts.bytes"
    ]


async def test_a_metric_counts_what_shadows_would_have_refused(tmp_path, clock):
    async with Node(tmp_path, clock.time, metrics_token="t" * 32) as node:
        key = await node.new_key(limits=[{"rate": "1/hour", "shadow": True}])
        for cost in (1, 1, 0, 1):
            await node.verify(key, cost=cost)
        scrape = await node.call("GET", "/metrics", key="t" * 32)
    assert b"tidegate_shadow_denials_total 2.0" in scrape.body

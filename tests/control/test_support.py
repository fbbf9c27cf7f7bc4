"""What support and handlers need: resets, boosts, metadata, last use and external ids."""

import uuid

import pytest

from tests.support.node import Node
from tests.support.processes import eventually, free_port
from tidegate._server.db.schema import moment, rfc_3339


async def remaining(node, key, **fields):
    verdict = (await node.verify(key, **fields))["verdict"]
    return [limit["remaining"] for limit in verdict["limits"]]


async def last_use(node, key):
    return (await node.ok("GET", f"/v1/keys/{key['id']}"))["last_used_at"]


async def role_key(node, role):
    return (await node.ok("POST", "/v1/secret-keys", {"role": role}))["key"]


@pytest.fixture(params=["memory", "redis"])
async def counting_node(request, open_node):
    url = request.getfixturevalue("shared_redis").url if request.param == "redis" else None
    async with open_node(**({"redis_url": url, "store_timeout_ms": 20_000} if url else {})) as node:
        yield node


@pytest.mark.shared_node
async def test_a_reset_forgets_one_keys_usage_or_all_of_the_tenants(counting_node):
    node = counting_node
    tenant = await node.new_tenant(limits="10/day")
    first, bucket = await node.new_key(tenant), await node.new_key(tenant, limits="1/day burst 10")
    in_test, stranger = await node.new_key(tenant, env="test"), await node.new_key(limits="10/day")
    partner = await node.new_key(tenant, kind="partner")
    await node.ok("PUT", f"/v1/tenants/{tenant['id']}/clients/c")
    keys = [(first, {}), (bucket, {}), (partner, {"client_id": "c"})]
    keys += [(in_test, {"env": "test"}), (stranger, {})]
    for key, fields in keys:
        await node.verify(key, cost=4, **fields)
    # An application's own key id and limits, of which the server has no record.
    subject = {"project_id": tenant["project_id"], "tenant_id": tenant["id"], "env": "live"}
    limit = {"id": "x" * 60, "limit": 1, "window_ms": 86_400_000, "scope": "key"}
    kinds = ("sliding", "fixed", "bucket", "concurrent")
    limits = [limit | {"algorithm": kind} for kind in kinds]
    del limits[-1]["window_ms"]
    own = [subject | {"key_id": str(uuid.uuid4()), "limits": [each]} for each in limits]

    async def own_pass():
        return [(await node.ok("POST", "/v1/ratelimit/reserve", body))["allowed"] for body in own]

    async def after_reset(body):
        path = f"/v1/tenants/{tenant['id']}/reset"
        assert (await node.call("POST", path, body, key=support)).status == 204
        return [(await remaining(node, key, cost=0, **fields))[0] for key, fields in keys]

    support = await role_key(node, "support")
    assert await own_pass() == [True] * 4
    assert await after_reset({"key_id": bucket["id"]}) == [6, 10, 6, 6, 6]
    assert await after_reset({"key_id": partner["id"]}) == [6, 10, 10, 6, 6]
    assert (await remaining(node, first, cost=0), await own_pass()) == ([6, 38], [False] * 4)
    assert await after_reset(None) == [10, 10, 10, 6, 6]
    assert await remaining(node, first, cost=0) == [10, 50]
    assert await own_pass() == [True, True, True, False]
    assert await after_reset({"key_id": in_test["id"]}) == [10, 10, 10, 10, 6]
    entry = (await node.ok("GET", "/v1/audit"))["data"][-1]
    assert (entry["action"], entry["details"]["env"]) == ("tenant.reset", "test")
    path = f"/v1/tenants/{tenant['id']}/reset"
    assert (await node.call("POST", path, {"key_id": stranger["id"]})).status == 404
    assert (
        "env" in (await node.call("POST", path, {"key_id": first["id"], "env": "test"})).bad_fields
    )


@pytest.mark.shared_node
async def test_a_reservation_from_before_a_reset_refunds_nothing(counting_node):
    node = counting_node
    tenant = await node.new_tenant(limits="1/day burst 10")
    key = await node.new_key(tenant)
    subject = {"project_id": key["project_id"], "tenant_id": tenant["id"], "key_id": key["id"]}
    asked = subject | {"env": "live", "limits": tenant["limits"], "cost": 5}
    reservation = (await node.ok("POST", "/v1/ratelimit/reserve", asked))["reservation"]
    await node.ok("POST", f"/v1/tenants/{tenant['id']}/reset")
    assert (await remaining(node, key, cost=3))[0] == 7
    assert (await node.ok("POST", "/v1/ratelimit/cancel", {"reservation": reservation}))["applied"]
    assert (await remaining(node, key, cost=0))[0] == 7


async def test_a_reset_that_the_store_cannot_do_says_so_and_is_not_recorded(tmp_path, clock):
    async with Node(tmp_path, clock.time, redis_url=f"redis://127.0.0.1:{free_port()}") as node:
        answer = await node.call("POST", f"/v1/tenants/{(await node.new_tenant())['id']}/reset")
        assert answer.error == (503, "LIMITER_UNAVAILABLE") and "SCAN" in answer.json["message"]
        assert (await node.ok("GET", "/v1/audit"))["data"][-1]["action"] == "tenant.created"


async def test_a_boost_multiplies_limits_until_it_ends_and_is_all_that_support_may_edit(
    node, clock
):
    tenant, support = await node.new_tenant(limits="10/day"), await role_key(node, "support")
    key, own = await node.new_key(tenant), await node.new_key(tenant, limits="900,000,000/day")
    path, until = f"/v1/tenants/{tenant['id']}", rfc_3339(moment(clock() + 60_000))
    assert await remaining(node, key, cost=10) == [0, 40]
    boost = {"factor": 3, "until": until}
    for body in ({"boost": boost, "disabled": True}, {"plan": "trial"}):
        assert (await node.call("PATCH", path, body, key=support)).error == (403, "FORBIDDEN")
    for bad in ({"factor": 1}, {"factor": 1_001}, {"until": rfc_3339(moment(clock()))}):
        answer = await node.call("PATCH", path, {"boost": boost | bad}, key=support)
        assert list(answer.bad_fields) == [f"boost.{name}" for name in bad]
    assert (await node.ok("PATCH", path, {"boost": boost}, key=support))["boost"]["factor"] == 3
    assert (await node.ok("GET", "/v1/audit"))["data"][-1]["details"]["after"]["boost"][
        "factor"
    ] == 3
    await node.ok("PATCH", path, {"name": "Renamed"})
    clock.advance(59_999)
    assert await remaining(node, key) == [19, 139]
    assert await remaining(node, own, cost=0) == [1_000_000_000, 139]
    clock.advance(1)
    assert await remaining(node, key, cost=0) == [0, 39]
    assert (await node.ok("GET", path))["boost"] is None


@pytest.mark.shared_node
async def test_permissions_and_metadata_are_stored_bounded_and_given_to_verify(node):
    tenant = await node.new_tenant(metadata={"region": "eu", "tier": 1})
    key = await node.new_key(tenant, permissions=["b", "a:1", "b"], metadata={"tier": [2, "\0"]})
    path = f"/v1/keys/{key['id']}"

    async def seen(key):
        answer = await node.verify(key)
        return answer["permissions"], answer["metadata"]

    assert await seen(key) == (["b", "a:1"], {"region": "eu", "tier": [2, "\0"]})
    rotated = await node.ok("POST", f"{path}/rotate", {"grace_seconds": 60})
    for permissions in ([], None, ["c"]):
        await node.ok("PATCH", path, {"permissions": permissions, "metadata": None})
        assert await seen(key) == await seen(rotated) == (permissions, tenant["metadata"])
    assert (await node.ok("PATCH", path, {"metadata": {"a": "x" * 2_040}}))["permissions"] == ["c"]
    for bad in (
        *({"metadata": each} for each in ({"a": "é" * 1_021}, [], "a")),
        *({"permissions": each} for each in ("read", ["a b"], ["a\n"], [*map(str, range(65))])),
    ):
        assert (await node.call("PATCH", path, bad)).bad_fields
    assert await seen({"key": "nobody's"}) == ([], {})


async def test_last_use_is_kept_to_the_minute_with_no_write_for_each_call(node, clock):
    key, idle = await node.new_key(), await node.new_key()

    await node.verify(key)
    with node.recording_sql() as statements:
        await node.verify(key)
    assert statements == []
    this_minute = rfc_3339(moment(clock() // 60_000 * 60_000), "seconds")
    late = {"at": "2020-01-01T00:00:00Z", "route": "", "allowed": True, "count": 1}
    events = [late | {"key_id": key["id"]}]
    await node.ok("GET", f"/v1/usage?project_id={key['project_id']}")  # This stores the calls.
    await node.ok(
        "POST", "/v1/ingest", {"project_id": key["project_id"], "batch_id": "1", "events": events}
    )
    await eventually(lambda: last_use(node, key))
    assert (await last_use(node, key), await last_use(node, idle)) == (this_minute, None)


@pytest.mark.shared_node
async def test_every_list_that_filters_by_tenant_takes_an_external_id(node):
    acme, _ = [await node.new_key(await node.new_tenant(external_id=name)) for name in "ab"]
    await node.verify(acme)
    # Otherwise the time of that call could be stored between the two readings of the keys.
    await node.ok("GET", f"/v1/usage?project_id={acme['project_id']}")
    await eventually(lambda: last_use(node, acme))
    in_project, paths = f"project_id={acme['project_id']}", []
    for path, operations in (await node.ok("GET", "/openapi.json"))["paths"].items():
        parameters = operations.get("get", {}).get("parameters", [])
        if any((each["in"], each["name"]) == ("query", "tenant_id") for each in parameters):
            paths.append(path)
            by_id = await node.ok("GET", f"{path}?{in_project}&tenant_id={acme['tenant_id']}")
            by_name = await node.ok("GET", f"{path}?{in_project}&external_id=a")
            assert by_name["data"] == by_id["data"], path
            assert (await node.call("GET", f"{path}?{in_project}&external_id=c")).status == 404
    assert {"/v1/keys", "/v1/usage", "/v1/runs", "/v1/events", "/v1/webhooks"} <= set(paths)
    assert [k["id"] for k in (await node.ok("GET", "/v1/keys?external_id=a"))["data"]] == [
        acme["id"]
    ]
    both = await node.call("GET", f"/v1/keys?external_id=b&tenant_id={acme['tenant_id']}")
    assert "external_id" in both.bad_fields
    second = (await node.ok("POST", "/v1/projects", {"name": "b"}))["id"]
    await node.new_tenant(project_id=second, external_id="a")
    assert "project_id" in (await node.call("GET", "/v1/keys?external_id=a")).bad_fields
    stranger = (await node.new_workspace()).secret_key
    assert (await node.call("GET", "/v1/keys?external_id=b", key=stranger)).status == 404

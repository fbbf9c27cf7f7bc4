import asyncio
import logging
import uuid
from collections import Counter

import pytest
from sqlalchemy import select

from tidegate._server.db.schema import metadata, moment


def sizes(result):
    return [(each["id"], each["limit"], each["remaining"]) for each in result["verdict"]["limits"]]


@pytest.mark.shared_node
async def test_a_plan_change_holds_at_once_and_keeps_usage(node):
    tenant = await node.new_tenant(plan="TRIAL", external_id="acme")
    key = await node.new_key(tenant)
    first = await node.verify(key, cost=100)
    assert first | {"verdict": None} == {
        "permissions": None,
        "metadata": {},
        "valid": True,
        "code": None,
        "key_id": key["id"],
        "tenant_id": tenant["id"],
        "external_id": "acme",
        "plan": "trial",
        "verdict": None,
    }
    denied = await node.verify(key)
    assert (denied["valid"], denied["verdict"]["denied_by"]) == (True, "key.1h")
    await node.ok("PATCH", f"/v1/tenants/{tenant['id']}", {"plan": "starter"})
    assert sizes(await node.verify(key)) == [("key.1h", 500, 399), ("tenant.1h", 2500, 2399)]
    await node.ok("PATCH", f"/v1/keys/{key['id']}", {"limits": "200/hour"})
    assert sizes(await node.verify(key)) == [("key.1h", 200, 98), ("tenant.1h", 2500, 2398)]
    await node.ok("PATCH", f"/v1/keys/{key['id']}", {"limits": None})
    await node.ok("PATCH", f"/v1/tenants/{tenant['id']}", {"plan": None})
    assert sizes(await node.verify(key)) == [("key.1h", 1000, 897), ("tenant.1h", 5000, 4897)]


async def test_each_reason_for_refusing_a_key_has_its_code(node, clock):
    async def code(key, **fields):
        result = await node.verify(key, **fields)
        assert result["valid"] == (result["code"] is None) == (result["verdict"] is not None)
        return result["code"]

    tenant = await node.new_tenant()
    key = await node.new_key(tenant, expires_at=moment(clock.ms + 1000).isoformat())
    test_key = await node.new_key(tenant, env="test")
    second = await node.ok("POST", "/v1/projects", {"name": "second"})
    assert await code({"key": f" {key['key']}\n"}) is None
    for wrong in ("", "tg_live_é", node.workspace.secret_key, test_key["key"]):
        assert await code({"key": wrong}) == "API_KEY_INVALID"
    assert await code(key, env="test") == "API_KEY_INVALID"
    assert await code(key, project_id=second["id"]) == "API_KEY_INVALID"
    clock.advance(999)
    assert await code(key) is None
    clock.advance(1)
    assert await code(key) == "API_KEY_EXPIRED"
    await node.ok("DELETE", f"/v1/keys/{key['id']}")
    assert await code(key) == "API_KEY_REVOKED"
    assert (await node.call("POST", f"/v1/keys/{key['id']}/rotate")).error == (409, "CONFLICT")
    assert await code(test_key, env="test") is None
    await node.ok("PATCH", f"/v1/tenants/{tenant['id']}", {"disabled": True})
    assert await code(test_key, env="test") == "TENANT_DISABLED"
    await node.ok("DELETE", f"/v1/tenants/{tenant['id']}")
    assert await code(test_key, env="test") == "API_KEY_INVALID"


async def test_rotation_keeps_the_counters_and_one_earlier_secret(node, clock):
    async def codes(*keys):
        return [(await node.verify(key))["code"] for key in keys]

    first = await node.new_key(await node.new_tenant(caps={"api_keys": 1}))
    path = f"/v1/keys/{first['id']}/rotate"
    second = await node.ok("POST", path, {"grace_seconds": 60})
    assert await codes(first, second) == [None, None]
    third = await node.ok("POST", path, {"grace_seconds": 60})
    assert await codes(first, second, third) == ["API_KEY_INVALID", None, None]
    clock.advance(60_000)
    assert await codes(second, third) == ["API_KEY_EXPIRED", None]
    fourth = await node.ok("POST", path)
    assert await codes(third) == ["API_KEY_EXPIRED"]
    assert sizes(await node.verify(fourth))[0] == ("key.1h", 1000, 994)


@pytest.mark.shared_node
async def test_partner_keys_count_each_client_under_one_practice_window(node):
    practice = await node.new_tenant(limits="1/hour")
    one, two = [await node.new_key(practice, kind="partner") for _ in range(2)]
    clients = [str(uuid.uuid4()), "a/b", "c", "d", "e", "f"]
    path = f"/v1/tenants/{practice['id']}/clients"
    assert (await node.verify(one))["code"] == "CLIENT_REQUIRED"
    assert (await node.verify(one, client_id="c"))["code"] == "CLIENT_NOT_ALLOWED"
    for client in [*clients, "c"]:
        await node.ok("PUT", f"{path}/{client}")
    assert [row["client_id"] for row in (await node.ok("GET", path))["data"]] == clients
    calls = [(one, clients[0]), (two, clients[0].upper()), *((one, each) for each in clients[1:])]
    denials = [(await node.verify(key, client_id=c))["verdict"]["denied_by"] for key, c in calls]
    assert denials == [None, "key.1h", None, None, None, None, "tenant.1h"]
    await node.ok("DELETE", f"{path}/c")
    assert (await node.verify(one, client_id="c"))["code"] == "CLIENT_NOT_ALLOWED"
    edit = await node.call("PATCH", f"/v1/keys/{one['id']}", {"limits": "5/hour"})
    assert list(edit.bad_fields) == ["limits"]


async def test_the_cap_is_exact_across_nodes(node, other, clock):
    tenant = await node.new_tenant()
    expired = await node.new_key(tenant, expires_at=moment(clock.ms).isoformat())
    body = {"tenant_id": tenant["id"]}
    answers = await asyncio.gather(*(n.call("POST", "/v1/keys", body) for n in [node, other] * 20))
    assert Counter(answer.status for answer in answers) == {201: 25, 409: 15}
    revive = ("PATCH", f"/v1/keys/{expired['id']}", {"expires_at": None})
    assert (await node.call(*revive)).error == (409, "API_KEY_LIMIT_REACHED")
    active = (await node.ok("GET", "/v1/keys", params=body | {"status": "active"}))["data"]
    assert len(active) == 25
    await node.ok("DELETE", f"/v1/keys/{active[0]['id']}")
    assert (await node.ok(*revive))["status"] == "active"
    assert (await node.call("POST", "/v1/keys", body)).error == (409, "API_KEY_LIMIT_REACHED")


async def test_no_secret_is_stored_logged_or_shown_again(node, project, caplog):
    caplog.set_level(logging.DEBUG)
    key = await node.new_key()
    rotated = await node.ok("POST", f"/v1/keys/{key['id']}/rotate")
    runtime = await node.ok("POST", "/v1/secret-keys", {"role": "runtime"})
    await node.verify(rotated)
    paths = ("/v1/keys", "/v1/secret-keys", "/v1/audit", f"{project}/feed")
    seen = [await node.ok("GET", path) for path in paths]
    async with node.database.read() as connection:
        for table in metadata.sorted_tables:
            seen += (await connection.execute(select(table))).all()
    everything = " ".join(str(tuple(each) if hasattr(each, "_fields") else each) for each in seen)
    assert key["id"] in everything
    for each in (key, rotated, runtime):
        assert each["key"][8:-8] not in everything + caplog.text


@pytest.mark.shared_node
async def test_the_last_admin_key_stays(node):
    (first,) = (await node.ok("GET", "/v1/secret-keys"))["data"]
    await node.ok("POST", "/v1/secret-keys", {"role": "runtime"})
    revoke = ("DELETE", f"/v1/secret-keys/{first['id']}")
    assert (await node.call(*revoke)).error == (409, "CONFLICT")
    second = await node.ok("POST", "/v1/secret-keys", {"role": "admin", "name": None})
    await node.ok(*revoke)
    assert (await node.call("GET", "/v1/projects")).status == 401
    assert len((await node.ok("GET", "/v1/secret-keys", key=second["key"]))["data"]) == 2


@pytest.mark.shared_node
async def test_a_key_is_listed_as_it_is_shown(node):
    key = await node.new_key(name="CI", limits="5/minute", expires_at="2101-01-01T00:00:00Z")
    await node.ok("POST", f"/v1/keys/{key['id']}/rotate", {"grace_seconds": 5})
    await node.ok("DELETE", f"/v1/keys/{key['id']}")
    shown = await node.ok("GET", f"/v1/keys/{key['id']}")
    assert (await node.ok("GET", "/v1/keys"))["data"] == [shown]

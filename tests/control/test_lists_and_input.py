from itertools import count

import pytest

from tidegate._core.lists import bounded_list


def test_a_list_is_cut_at_500_and_says_so():
    body, headers = bounded_list(count(), "things", 10_000)
    assert (len(body["data"]), headers) == (500, {"X-List-Truncated": "things"})
    whole = {"data": [0, 1], "meta": {"hasMore": False, "nextCursor": None}}
    assert bounded_list(range(2), "things", "2") == (whole, {})
    assert bounded_list([1, 2], "things", -5)[0]["data"] == [1]


@pytest.mark.shared_node
async def test_a_cursor_stays_right_while_rows_come_and_go(node):
    made = [await node.new_tenant(name=name) for name in ("a", "b", "c", "d%")]
    first = await node.call("GET", "/v1/tenants?limit=2&totalCount=true")
    assert (first.json["data"], first.json["meta"]["totalCount"]) == (made[:2], 4)
    assert first.headers["X-List-Truncated"] == "tenants"
    for tenant in made[:3]:
        await node.ok("DELETE", f"/v1/tenants/{tenant['id']}")
    await node.new_tenant(name="e")
    cursor = {"cursor": first.json["meta"]["nextCursor"]}
    rest = await node.call("GET", "/v1/tenants", params=cursor)
    assert [row["name"] for row in rest.json["data"]] == ["d%", "e"]
    assert "X-List-Truncated" not in rest.headers
    assert (await node.ok("GET", "/v1/tenants", params={"search": "%"}))["data"] == made[3:]
    for params in (cursor, {"cursor": "é"}, {"limit": "many"}, {"tenant_id": "1"}):
        assert list((await node.call("GET", "/v1/keys", params=params)).bad_fields) == [*params]


@pytest.mark.shared_node
async def test_a_bad_field_is_named_and_changes_nothing(node):
    tenant = await node.new_tenant(external_id="taken")
    key = await node.new_key(tenant)
    own = {"project_id": node.workspace.project_id}
    tenant_fields = "name external_id plan limits caps workflows disabled"
    calls = [
        ("POST", "/v1/projects", {"name": "a"}, "name"),
        ("POST", "/v1/secret-keys", {"role": "admin"}, "role name"),
        ("POST", "/v1/tenants", own | {"name": "a"}, f"project_id {tenant_fields}"),
        ("PATCH", f"/v1/tenants/{tenant['id']}", {}, tenant_fields),
        ("POST", "/v1/keys", {"tenant_id": tenant["id"]}, "tenant_id env kind name limits"),
        ("PATCH", f"/v1/keys/{key['id']}", {}, "name expires_at limits"),
        ("POST", f"/v1/keys/{key['id']}/rotate", {}, "grace_seconds"),
        ("POST", "/v1/ingest", own | {"batch_id": "1", "events": []}, "batch_id env events"),
    ]
    before = await node.ok("GET", "/v1/audit/verify")
    for method, path, good, fields in calls:
        for field in [*fields.split(), "unknown"]:
            for bad in ({"a": {}}, [1], 2**70, "a\0b", "x" * 2000):
                places = (await node.call(method, path, good | {field: bad})).bad_fields
                assert {place.split(".")[0] for place in places} == {field}
    for method, path, body in (
        ("PATCH", f"/v1/tenants/{tenant['id']}", {"name": None}),
        ("PATCH", f"/v1/tenants/{tenant['id']}", {"plan": "startr"}),
        ("PATCH", f"/v1/keys/{key['id']}", {"expires_at": "2030-01-01T00:00:00"}),
        ("PATCH", f"/v1/keys/{key['id']}", {"expires_at": "9999-12-31T23:59:59-01:00"}),
        ("POST", f"/v1/keys/{key['id']}/rotate", {"grace_seconds": 7 * 86_400 + 1}),
    ):
        assert list((await node.call(method, path, body)).bad_fields) == [*body]
    assert (await node.call("POST", "/v1/projects", {"name": "\ud800"})).bad_fields
    assert (await node.call("GET", "/v1/keys/not-an-id")).error == (404, "NOT_FOUND")
    repeated = await node.call("POST", "/v1/tenants", own | {"name": "a", "external_id": "taken"})
    assert repeated.error == (409, "CONFLICT")
    assert await node.ok("GET", "/v1/audit/verify") == before
    assert (await node.new_key(tenant, env=None, kind=None))["env"] == "live"

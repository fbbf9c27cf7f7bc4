"""The Keys page."""

import asyncio

import pytest

from tests.console.operators import link, text_of
from tests.portal.visitors import Visitor, forms_of, secret_of

pytestmark = pytest.mark.shared_node


async def keys_of(node, tenant):
    return (await node.ok("GET", f"/v1/keys?tenant_id={tenant['id']}"))["data"]


async def refusal(node, secret, **fields):
    return (await node.verify({"key": secret}, **fields))["code"]


async def test_a_key_is_created_renamed_rotated_and_revoked_as_the_tenant(node, tenant):
    visitor = await Visitor.of(node, tenant, env="test")
    first = secret_of(await visitor.submit("/keys", name=" <b>CI</b> ", days="30"))
    (key,) = await keys_of(node, tenant)
    assert (key["name"], key["env"], key["permissions"]) == ("<b>CI</b>", "test", None)
    assert key["expires_at"] and await refusal(node, first, env="test") is None
    page = (await visitor.get("/keys")).body.decode()
    assert first not in page and "<b>CI" not in page

    assert (await visitor.submit("/keys", f"/{key['id']}/rename", name="Nightly")).status == 303
    second = secret_of(await visitor.submit("/keys", f"/{key['id']}/rotate", grace_seconds="3600"))
    assert [await refusal(node, each, env="test") for each in (first, second)] == [None, None]
    page = await visitor.read("/keys")
    assert "Nightly" in page and "The old secret works until" in page and "it stops now" in page

    assert (await visitor.submit("/keys", f"/{key['id']}/revoke")).status == 303
    assert await refusal(node, second, env="test") == "API_KEY_REVOKED"
    assert "The old secret works" not in await visitor.read("/keys")
    entries = (await node.ok("GET", "/v1/audit"))["data"]
    own = [each["action"] for each in entries if each["actor"] == f"tenant:{tenant['id']}"]
    assert own == ["key.created", "key.updated", "key.rotated", "key.revoked"]


async def test_the_cap_holds_and_is_explained_to_a_customer(node):
    tenant = await node.new_tenant(caps={"api_keys": 2})
    await node.new_key(tenant, env="test")
    visitor = await Visitor.of(node, tenant)
    create = await visitor.form("/keys")
    answers = await asyncio.gather(*(create(name=f"Key {n}") for n in range(4)))
    assert sorted(answer.status for answer in answers) == [200, 409, 409, 409]
    refused = text_of(max(answers, key=lambda answer: answer.status))
    assert "Your plan allows 2 active keys" in refused and "caps." not in refused


async def test_a_key_gets_at_most_the_links_permissions(node, tenant):
    visitor = await Visitor.of(node, tenant, permissions=["read", "write"])
    await visitor.submit("/keys")
    await visitor.submit("/keys", permissions="read")
    await visitor.submit("/keys", permissions="")
    await visitor.post("/keys", kind="partner", limits="unlimited", env="test")
    refused = await visitor.submit("/keys", permissions="read, admin")
    assert refused.status == 400 and "May only name read, write" in text_of(refused)
    await (await Visitor.of(node, tenant, permissions=[])).submit("/keys")

    keys = await keys_of(node, tenant)
    both = ["read", "write"]
    assert [key["permissions"] for key in keys] == [both, ["read"], [], both, []]
    assert {(key["kind"], key["limits"], key["env"]) for key in keys} == {
        ("standard", None, "live")
    }


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"permissions": ["read"]}, 200),
        ({"permissions": []}, 200),
        ({"permissions": ["read", "admin"]}, 403),
        ({"permissions": None}, 403),
        ({"permissions": ["read"], "kind": "partner"}, 403),
        ({"permissions": ["read"], "limits": "9/second"}, 403),
        ({"permissions": ["read"], "limits": "unlimited"}, 403),
        ({"permissions": ["read"], "expires_at": "2001-01-01T00:00:00Z"}, 409),
    ],
)
async def test_a_rotation_gives_no_more_than_the_link(node, tenant, fields, status):
    key = await node.new_key(tenant, **fields)
    visitor = await Visitor.of(node, tenant, permissions=["read", "write"])
    action = f"/portal/keys/{key['id']}/rotate"
    assert (action in forms_of(await visitor.get("/keys"))) == (status == 200)
    answer = await visitor.post(action)
    assert answer.status == status and (b'id="secret"' in answer.body) == (status == 200)
    assert ((await keys_of(node, tenant))[0]["hint"] != key["hint"]) == (status == 200)


async def test_a_form_that_is_sent_twice_acts_once(node, tenant, visitor):
    create = await visitor.form("/keys")
    answers = await asyncio.gather(create(name="Once"), create(name="Once"))
    assert sorted(answer.status for answer in answers) == [200, 409]
    (key,) = await keys_of(node, tenant)

    rotate = await visitor.form("/keys", f"/{key['id']}/rotate")
    done, repeat = sorted(await asyncio.gather(rotate(), rotate()), key=lambda each: each.status)
    assert (done.status, repeat.status) == (200, 409)
    assert await refusal(node, secret_of(done)) is None


async def test_a_stale_form_overwrites_nothing(node, tenant, visitor):
    key = await node.new_key(tenant, name="Old")
    rename, rotate, revoke = [
        await visitor.form("/keys", f"/{key['id']}/{action}")
        for action in ("rename", "rotate", "revoke")
    ]
    await node.ok("PATCH", f"/v1/keys/{key['id']}", {"name": "Theirs"})
    secret = (await node.ok("POST", f"/v1/keys/{key['id']}/rotate"))["key"]
    refused = await rename(name="Mine")
    assert refused.status == 409 and "changed to Theirs" in text_of(refused)
    assert [(await rotate()).status, (await revoke()).status] == [409, 409]
    assert (await keys_of(node, tenant))[0]["name"] == "Theirs"
    assert await refusal(node, secret) is None

    action = f"/portal/keys/{key['id']}/rename"
    assert (await visitor.call("POST", action, data=forms_of(refused)[action])).status == 303
    assert (await keys_of(node, tenant))[0]["name"] == "Mine"


async def test_an_action_on_a_later_page_stays_there(node):
    tenant = await node.new_tenant(caps={"api_keys": 60})
    *_, last = [await node.new_key(tenant) for _ in range(51)]
    visitor = await Visitor.of(node, tenant)
    later = link(await visitor.get("/keys?status=active"), "Next page")
    page = await visitor.get(later)
    action = f"/portal/keys/{last['id']}/rename"
    assert f'action="{action}?status=active&amp;after=' in page.body.decode()
    query = later.partition("?")[2]
    done = await visitor.call("POST", f"{action}?{query}", data=forms_of(page)[action])
    assert done.headers["Location"].startswith(later)


async def test_an_old_secret_is_not_promised_past_the_keys_expiry(node, tenant, visitor):
    key = await node.new_key(tenant, expires_at="2100-01-01T12:00:00Z")
    rotated = await visitor.submit("/keys", f"/{key['id']}/rotate", grace_seconds="86400")
    assert "The old secret works until 1 Jan 2100, 12:00:00 UTC" in text_of(rotated)

import asyncio
import uuid

from tests.support.processes import eventually
from tidegate._core.events import OWN_TYPES
from tidegate._server.db.schema import moment
from tidegate._server.features.webhooks import fan_out


async def test_changes_are_reported_in_their_own_transaction(vendor, receiver, monkeypatch):
    webhook = await vendor.register(event_types=sorted(OWN_TYPES))
    tenant = f"/v1/tenants/{vendor.tenant['id']}"
    key = await vendor.new_key(vendor.tenant)
    rotated = await vendor.ok("POST", f"/v1/keys/{key['id']}/rotate")
    await vendor.ok("DELETE", f"/v1/keys/{key['id']}")
    for edit in ({"name": "B"}, {"plan": "starter"}):
        await vendor.ok("PATCH", tenant, edit)
    await vendor.until(webhook, pending=0)
    bodies = [each.json for each in receiver.at()]
    kinds = ["key.created", "key.rotated", "key.revoked", "tenant.plan_changed"]
    assert [each["type"] for each in bodies] == kinds
    assert bodies[0]["data"]["key_id"] == key["id"]
    assert bodies[3]["data"] == {"plan": "starter", "previous_plan": None}
    assert key["key"] not in str(bodies) and rotated["key"] not in str(bodies)

    monkeypatch.setattr(fan_out, "wants", None)
    assert (await vendor.call("PATCH", tenant, {"plan": "trial"})).status == 500
    assert (await vendor.ok("GET", tenant))["plan"] == "starter"
    assert len(await vendor.ledger()) == 4


async def test_denials_by_verify_on_two_nodes_are_reported_once(vendor, receiver):
    webhook = await vendor.register(event_types=["limit.exceeded"])
    key = await vendor.new_key(vendor.tenant, limits="1/minute")
    usage = {"project_id": vendor.workspace.project_id}
    async with vendor.peer() as peer:
        for node in [vendor, peer] * 3:
            await node.verify(key)
        await asyncio.gather(
            *(node.ok("GET", "/v1/usage", params=usage) for node in (vendor, peer))
        )
        await receiver.got(1)
    await vendor.until(webhook, pending=0, last_sequence=1)
    data = {"limit_id": "key.1m", "scope": "key", "key_id": key["id"], "limit": 1}
    data |= {"window_ms": 60_000, "at": "2100-01-01T00:00:00Z"}
    assert receiver.at()[0].json["data"] == data


async def test_denials_by_forward_auth_are_reported_once(vendor):
    key = await vendor.new_key(vendor.tenant, limits="1/minute")
    project_id, secret = vendor.workspace.project_id, vendor.workspace.secret_key
    path, headers = f"/v1/forward-auth/{project_id}/items", {"X-Tidegate-Secret": secret}
    for status in (200, 429, 429):
        assert (await vendor.call("GET", path, key=key["key"], headers=headers)).status == status
        await vendor.ok("GET", "/v1/usage", params={"project_id": project_id})
    [event] = await eventually(lambda: vendor.ledger(type="limit.exceeded"))
    assert event["tenant_id"] == vendor.tenant["id"]
    assert (event["data"]["limit_id"], event["data"]["key_id"]) == ("key.1m", key["id"])


async def test_ingested_denials_are_reported_once_per_subject_limit_and_window(vendor, clock):
    fixed = {"id": "daily", "limit": 9, "window_ms": 86_400_000, "algorithm": "fixed"}
    first = (await vendor.new_key(vendor.tenant))["id"]
    second = (await vendor.new_key(vendor.tenant, limits=[fixed | {"scope": "key"}]))["id"]

    async def reported(minute, key_id, limit_id, env="live", **fields):
        """How many events three copies of a denial make."""
        event = {"at": moment(clock.ms + minute * 60_000).isoformat(), "route": "", "count": 2}
        event |= {"tenant_id": vendor.tenant["id"], "key_id": key_id, "denied_by": limit_id}
        batch = {"project_id": vendor.workspace.project_id, "env": env}
        batch["events"] = [event | {"allowed": False} | fields]
        before = len(await vendor.ledger(type="limit.exceeded"))
        batches = [batch | {"batch_id": str(uuid.uuid4())} for _ in range(3)]
        await asyncio.gather(*(vendor.ok("POST", "/v1/ingest", each) for each in batches))
        return len(await vendor.ledger(type="limit.exceeded")) - before

    assert [await reported(at, first, "key.1h") for at in (30, 89, 0, 90, -30)] == [1, 0, 0, 1, 1]
    assert [await reported(30, key, "tenant.1h") for key in (first, second)] == [1, 0]
    assert [await reported(at, second, "daily") for at in (1_439, 0, 1_440)] == [1, 0, 1]
    assert [await reported(0, key, "unknown") for key in (first, first, second)] == [1, 0, 1]
    assert await reported(30, first, "key.1h", env="test") == 1
    assert await reported(500, None, "ip.1m", tenant_id=None) == 0
    assert await reported(500, first, None) == 0

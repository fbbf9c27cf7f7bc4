import asyncio
import uuid

import pytest
from sqlalchemy import func, select

from tests.support.processes import eventually
from tests.webhooks.vendor import Vendor
from tidegate._server.db.engines import lock_workspace
from tidegate._server.db.schema import metadata
from tidegate._server.features.events import service
from tidegate._server.features.usage import ingest
from tidegate._server.features.webhooks import fan_out, retention

DAY_MS = 86_400_000


async def test_an_id_is_published_once_and_with_no_audit_entry(vendor):
    webhook = await vendor.register()
    event = vendor.event(id=str(uuid.uuid4()), data={"a": 1, "b": 2})
    audited = await vendor.ok("GET", "/v1/audit/verify")
    async with vendor.peer() as peer:
        calls = [node.call("POST", "/v1/events", event) for node in [vendor, peer] * 5]
        answers = await asyncio.gather(*calls)
        await vendor.until(webhook, pending=0, last_sequence=1)
    assert sorted(each.status for each in answers) == [200] * 9 + [202]
    respelled = event | {"id": event["id"].upper(), "data": {"b": 2, "a": 1}, "env": None}
    answer = await vendor.call("POST", "/v1/events", respelled)
    assert (answer.status, answer.json) == (200, {"id": event["id"]})
    for other in ({"data": {"a": True, "b": 2}}, {"type": "x"}, {"env": "test"}):
        assert (await vendor.call("POST", "/v1/events", event | other)).error == (409, "CONFLICT")
    assert await vendor.ok("GET", "/v1/audit/verify") == audited

    project = await vendor.ok("POST", "/v1/projects", {"name": "other"})
    event["tenant_id"] = (await vendor.new_tenant(project_id=project["id"]))["id"]
    assert (await vendor.call("POST", "/v1/events", event)).status == 202
    assert [len(await vendor.ledger(**q)) for q in ({}, {"project_id": project["id"]})] == [2, 1]


async def test_events_flow_while_the_workspace_is_locked(tmp_path, clock, receiver, postgres):
    async with Vendor(tmp_path, clock, receiver, database_url=postgres.new_database()) as vendor:
        webhook = await vendor.register()
        async with vendor.database.write() as connection:
            await lock_workspace(connection, vendor.workspace.workspace_id)
            await vendor.publish()
            await vendor.until(webhook, pending=0, last_sequence=1)


async def test_a_bad_event_names_its_field(vendor):
    bad = [("type", "key.created"), ("type", "a b"), ("data", "x" * 300_000), ("id", "1"), ("x", 1)]
    for field, value in bad:
        answer = await vendor.call("POST", "/v1/events", vendor.event(**{field: value}))
        assert list(answer.bad_fields) == [field]
    assert await vendor.ledger() == []


async def test_a_rollback_leaves_no_gap_and_fails_no_neighbour(vendor, receiver, monkeypatch):
    def wants(event_types, type):
        assert type != "poison"
        return True

    monkeypatch.setattr(fan_out, "wants", wants)
    webhook = await vendor.register()
    events = [vendor.event(), vendor.event(type="poison"), vendor.event(tenant_id=webhook["id"])]
    answers = await asyncio.gather(*(vendor.call("POST", "/v1/events", e) for e in events * 4))
    assert [each.status for each in answers] == [202, 500, 404] * 4
    await vendor.until(webhook, pending=0)
    assert receiver.sequences() == [1, 2, 3, 4]
    assert [each.json["id"] for each in receiver.at()] == [e["id"] for e in await vendor.ledger()]


async def test_a_page_of_large_events_is_cut_and_says_so(vendor, monkeypatch):
    monkeypatch.setattr(service, "MAX_LEDGER_PAGE_BYTES", 2_500)
    for _ in range(3):
        await vendor.publish(data="x" * 1_000)
    answer = await vendor.call("GET", "/v1/events?totalCount=true")
    assert (len(answer.json["data"]), answer.json["meta"]["totalCount"]) == (2, 3)
    assert answer.headers["X-List-Truncated"] == "events"
    assert len(await vendor.ledger(cursor=answer.json["meta"]["nextCursor"])) == 1


async def test_retention_keeps_what_a_backlog_needs(vendor, receiver, clock, monkeypatch):
    monkeypatch.setattr(retention, "_EVENTS_PER_STEP", 2)
    receiver.answers["/stuck"] = 410
    stuck, well = await vendor.register("/stuck", event_types=["held"]), await vendor.register()
    start = (await vendor.ok("GET", "/v1/events"))["meta"]["resumeCursor"]
    ids = [await vendor.publish(type=kind) for kind in ("held", "held", "a", "held", "b")]
    await vendor.until(stuck, circuit="open")  # Its own event must be as old as those.
    clock.advance(1)
    ids.append(await vendor.publish())
    await vendor.until(well, pending=0)
    clock.advance(30 * DAY_MS)
    await retention.prune(vendor.database, clock)
    page = await vendor.ok("GET", "/v1/events", params={"cursor": start})
    assert [each["id"] for each in page["data"]] == [ids[n] for n in (0, 1, 3, 5)]
    assert page["meta"]["pruned"]
    assert [each["sequence"] for each in await vendor.deliveries(well)] == [6]

    receiver.answers.clear()
    await vendor.ok("POST", f"{stuck['at']}/redeliver")
    await vendor.until(stuck, pending=0)
    assert receiver.sequences("/stuck") == [1, 1, 2, 3]
    clock.advance(1)
    await retention.prune(vendor.database, clock)
    assert await vendor.ledger() == []
    last = await vendor.publish()
    assert [e["id"] for e in await vendor.ledger(cursor=page["meta"]["resumeCursor"])] == [last]
    assert (await receiver.got(7))[-1].sequence == 7


@pytest.mark.slow
async def test_deleting_while_publishing_leaves_nothing_behind(vendor, receiver):
    project_id = vendor.workspace.project_id
    tenants = [await vendor.new_tenant() for _ in range(3)]
    own = [await vendor.register(tenant_id=each["id"]) for each in tenants]
    await vendor.register("/all", project_id=project_id, event_types=["a", "tenant.plan_changed"])

    async def publish_until_gone(node, tenant):
        event = vendor.event(tenant_id=tenant["id"], type="a")
        while (status := (await node.call("POST", "/v1/events", event)).status) == 202:
            pass
        return status

    async with vendor.peer() as peer:
        publishing = asyncio.gather(
            *(publish_until_gone(node, each) for node in (vendor, peer) for each in tenants)
        )
        await receiver.got(6)
        edit = {"plan": "starter", "external_id": "x"}
        await vendor.ok("PATCH", f"/v1/tenants/{tenants[2]['id']}", edit)
        await peer.ok("DELETE", own[0]["at"])
        await vendor.ok("DELETE", f"/v1/tenants/{tenants[1]['id']}")
        assert [(await vendor.call("GET", each["at"])).status for each in own] == [404, 404, 200]
        await peer.ok("DELETE", f"/v1/projects/{project_id}")
        assert await publishing == [404] * 6
    assert await vendor.ledger() == []
    # Recording a last attempt locks its delivery, and retention leaves locked rows for next time.
    await eventually(lambda: not vendor.app.state.delivery_worker.worker._tasks)
    await retention.prune(vendor.database, vendor.clock)
    async with vendor.database.read() as connection:
        for name in ("events", "webhooks", "deliveries"):
            assert not await connection.scalar(
                select(func.count()).select_from(metadata.tables[name])
            )


async def test_a_deleted_tenant_s_reader_still_gets_its_last_events(vendor):
    last, query = await vendor.publish(), {"tenant_id": vendor.tenant["id"]}
    await vendor.ok("DELETE", f"/v1/tenants/{vendor.tenant['id']}")
    assert [each["id"] for each in await vendor.ledger(**query)] == [last]
    stranger = (await vendor.new_workspace()).secret_key
    assert (await vendor.call("GET", "/v1/events", params=query, key=stranger)).status == 404


async def test_another_workspace_s_event_is_not_listed_for_the_tenant_that_it_names(vendor):
    theirs, own = await vendor.new_workspace(), await vendor.publish()
    denial = {"at": "2100-01-01T00:00:00Z", "route": "", "allowed": False, "count": 1}
    denial |= {"tenant_id": vendor.tenant["id"], "denied_by": "tenant.1h"}
    batch = {"batch_id": "1", "project_id": theirs.project_id, "events": [denial]}
    await vendor.ok("POST", "/v1/ingest", batch, key=theirs.secret_key)
    assert [each["id"] for each in await vendor.ledger(tenant_id=vendor.tenant["id"])] == [own]
    await vendor.ok("DELETE", f"/v1/projects/{theirs.project_id}", key=theirs.secret_key)


async def test_a_deleted_project_s_history_is_hidden_at_once_and_removed_in_steps(
    vendor, receiver, clock, monkeypatch
):
    async def prune():
        await ingest.Ingest(vendor.database, clock).prune()
        await retention.prune(vendor.database, clock)

    async def row_counts():
        async with vendor.database.read() as connection:
            counts = (select(func.count()).select_from(metadata.tables[name]) for name in history)
            return [await connection.scalar(count) for count in counts]

    async def new_project():
        project_id = (await vendor.ok("POST", "/v1/projects", {"name": "a"}))["id"]
        tenant_id = (await vendor.new_tenant(project_id=project_id))["id"]
        webhook = await vendor.register(project_id=project_id)
        denial = {"at": "2100-01-01T00:00:00Z", "route": "", "allowed": False, "count": 1}
        denial |= {"tenant_id": tenant_id, "denied_by": "tenant.1h"}
        batch = {"batch_id": "1", "project_id": project_id, "events": [denial]}
        await vendor.ok("POST", "/v1/ingest", batch)
        for _ in range(2):
            await vendor.publish(tenant_id=tenant_id)
        await vendor.until(webhook, pending=0)
        return project_id, tenant_id

    history = ("usage_rollups", "usage_batches", "events", "limit_notices", "deliveries")
    monkeypatch.setattr(ingest, "_ROWS_PER_STEP", 1)
    monkeypatch.setattr(retention, "_EVENTS_PER_STEP", 1)
    await prune()
    # In the order of their ids, so that the one that stays lies between those that go.
    made = sorted([await new_project() for _ in range(3)])
    before = await row_counts()
    for project_id, tenant_id in made[::2]:
        await vendor.ok("DELETE", f"/v1/projects/{project_id}")
        assert (await vendor.call("GET", f"/v1/events?tenant_id={tenant_id}")).status == 404
    page = await vendor.ok("GET", "/v1/events?totalCount=true")
    assert [each["project_id"] for each in page["data"]] == [made[1][0]] * 3
    assert (page["meta"]["totalCount"], await row_counts()) == (3, before)
    await prune()
    assert [b - a for b, a in zip(before, await row_counts(), strict=True)] == [8, 2, 6, 2, 4]
    assert await vendor.ok("GET", "/v1/events?totalCount=true") == page


async def test_a_batch_is_published_in_order_with_a_result_for_each_event(vendor, receiver):
    webhook, ids = await vendor.register(), [str(uuid.uuid4()) for _ in range(3)]
    await vendor.publish(id=ids[0])
    batch = [
        vendor.event(id=ids[0]),
        vendor.event(id=ids[1], data={"a": 1, "b": 2}),
        vendor.event(type="a b"),
        "no event",
        vendor.event(tenant_id=webhook["id"]),
        vendor.event(id=ids[1], data={"b": 2, "a": 1}),
        vendor.event(id=ids[1], data=3),
        vendor.event(id=ids[2]),
    ]
    results = (await vendor.ok("POST", "/v1/events/batch", {"events": batch}))["results"]
    assert [(each["status"], each["id"] or each["error"]["code"]) for each in results] == [
        (200, ids[0]),
        (202, ids[1]),
        (400, "VALIDATION_FAILED"),
        (400, "VALIDATION_FAILED"),
        (404, "NOT_FOUND"),
        (200, ids[1]),
        (409, "CONFLICT"),
        (202, ids[2]),
    ]
    assert [each.json["id"] for each in await receiver.got(3)] == ids

    too_many = {"events": [vendor.event()] * 101}
    bad = [({}, "events"), ({"events": {}}, "events"), (too_many, "events"), ([], "body")]
    for body, place in [*bad, ({"events": [], "x": 1}, "x")]:
        assert list((await vendor.call("POST", "/v1/events/batch", body)).bad_fields) == [place]


async def test_a_batch_that_fails_leaves_none_of_its_events(vendor, monkeypatch):
    monkeypatch.setattr(fan_out, "wants", lambda _, type: {"invoice.paid": True}[type])
    await vendor.register()
    batches = [[vendor.event(data=n), vendor.event(data=n + 1)] for n in (1, 3, 5)]
    batches[1][1]["type"] = "poison"
    calls = (vendor.call("POST", "/v1/events/batch", {"events": batch}) for batch in batches)
    assert [each.status for each in await asyncio.gather(*calls)] == [200, 500, 200]
    assert [each["data"] for each in await vendor.ledger()] in ([1, 2, 5, 6], [5, 6, 1, 2])

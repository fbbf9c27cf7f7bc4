import asyncio
import uuid

import pytest
from sqlalchemy import text

from tests.support.node import Node
from tidegate._core.usage import UsageTally
from tidegate._server.features.events import limit_notices
from tidegate._server.features.usage.ingest import Ingest
from tidegate._server.features.webhooks import retention

DAY_MS = 86_400_000


async def usage(node, **params):
    params = {"project_id": node.workspace.project_id} | params
    rows = (await node.ok("GET", "/v1/usage", params=params))["data"]
    return [(row["at"][11:16], row["allowed"], row["denied"], row["denied_by"]) for row in rows]


def batch(node, batch_id, *events):
    usual = {"at": "2099-12-31T22:10:30Z", "route": "GET /a", "allowed": True, "count": 1}
    place = {"batch_id": batch_id, "project_id": node.workspace.project_id, "env": "live"}
    return place | {"events": [usual | event for event in events]}


async def test_a_batch_counts_once_and_is_found_by_each_filter(node, other):
    tenant_id, key_id = str(uuid.uuid4()), str(uuid.uuid4())
    body = batch(
        node,
        "first",
        {"count": 3, "tenant_id": tenant_id, "key_id": key_id},
        {"count": 2, "tenant_id": tenant_id, "allowed": False, "denied_by": "key.1h"},
        {"at": "2100-01-01T00:15:00+01:00", "tenant_id": None},
        {"at": "2099-12-30T12:00:00Z"},
    )
    answers = await asyncio.gather(*(n.ok("POST", "/v1/ingest", body) for n in [node, other] * 3))
    assert [answer["duplicate"] for answer in answers].count(False) == 1
    assert await usage(node) == [("22:00", 3, 2, {"key.1h": 2}), ("23:00", 1, 0, {})]
    assert await usage(node, tenant_id=tenant_id, step="minute") == [("22:10", 3, 2, {"key.1h": 2})]
    assert await usage(node, key_id=key_id, step="15m") == [("22:00", 3, 0, {})]
    assert await usage(node, env="test") == []
    period = {"from": "2099-12-30T00:00:00Z", "to": "2099-12-31T00:00:00Z"}
    assert await usage(node, step="day", **period) == [("00:00", 1, 0, {})]
    params = {"project_id": node.workspace.project_id, "limit": 1, "totalCount": "true"}
    first = await node.call("GET", "/v1/usage", params=params)
    assert (first.headers["X-List-Truncated"], first.json["meta"]["totalCount"]) == ("usage", 2)
    assert await usage(node, cursor=first.json["meta"]["nextCursor"]) == [("23:00", 1, 0, {})]


@pytest.mark.shared_node
async def test_times_are_bounded_in_utc_whatever_their_zone(node):
    for at in (
        "1970-01-01T00:00:00+23:59",
        "9998-12-31T23:59:59-00:01",
        "0001-01-01T00:00:00+01:00",
    ):
        refused = await node.call("POST", "/v1/ingest", batch(node, "1", {"at": at}))
        assert refused.bad_fields == {"events.0.at": ["must be in the years 1970 to 9998, in UTC"]}
        params = {"project_id": node.workspace.project_id, "from": at}
        assert list((await node.call("GET", "/v1/usage", params=params)).bad_fields) == ["from"]
    epoch = "1969-12-31T23:00:00-01:00"
    await node.ok("POST", "/v1/ingest", batch(node, "1", {"at": epoch}, {}))
    params = {"project_id": node.workspace.project_id, "from": epoch, "limit": 1}
    first = await node.ok("GET", "/v1/usage", params=params)
    assert first["data"][0]["at"] == "1970-01-01T00:00:00Z"
    assert await usage(node, cursor=first["meta"]["nextCursor"], **params) == [("22:00", 1, 0, {})]


@pytest.mark.shared_node
async def test_a_batch_more_than_a_day_ahead_is_refused_whole(node):
    last, beyond = {"at": "2100-01-02T00:00:00Z"}, {"at": "2100-01-02T00:00:00.001Z"}
    refused = await node.call("POST", "/v1/ingest", batch(node, "1", {}, beyond, last))
    assert list(refused.bad_fields) == ["events.1.at"]
    assert not (await node.ok("POST", "/v1/ingest", batch(node, "1", last)))["duplicate"]
    assert await usage(node, to="2100-01-02T01:00:00Z", **{"from": "2099-01-01T00:00:00Z"}) == [
        ("00:00", 1, 0, {})
    ]


async def test_concurrent_batches_over_the_same_rows_add_up(node, other):
    events = [{"tenant_id": str(uuid.uuid4())} for _ in range(20)]
    bodies = [batch(node, str(n), *events[:: 1 if n % 2 else -1]) for n in range(12)]
    nodes = [node, other] * 6
    await asyncio.gather(
        *(n.ok("POST", "/v1/ingest", b) for n, b in zip(nodes, bodies, strict=True))
    )
    assert await usage(node) == [("22:00", 240, 0, {})]


async def test_a_large_batch_adds_up_whatever_text_its_routes_hold(node):
    odd = ["GET /'\"\\", "GET /%s?%(a)s:b", "GET /{,}[null]", "GET /é😀", "null", "12"]
    routes = odd + [f"GET /{number}" for number in range(600)]
    for batch_id in "ab":
        await node.ok("POST", "/v1/ingest", batch(node, batch_id, *({"route": r} for r in routes)))
    params = {"project_id": node.workspace.project_id, "group_by": "route", "limit": 100}
    counts, cursor = {}, {}
    while cursor != {"cursor": None}:
        page = await node.ok("GET", "/v1/usage", params=params | cursor)
        counts |= {row["route"]: row["allowed"] for row in page["data"]}
        cursor = {"cursor": page["meta"]["nextCursor"]}
    assert counts == dict.fromkeys(routes, 2)


async def test_batches_of_many_sizes_share_a_few_statements(node):
    """SQLite's driver would keep each one in memory."""
    with node.recording_sql() as statements:
        for size in range(16, 32):
            events = ({"route": f"GET /{number}"} for number in range(size))
            await node.ok("POST", "/v1/ingest", batch(node, f"{size}", *events))
    assert len({each for each in statements if "INTO usage_rollups" in each}) == 1
    assert await usage(node) == [("22:00", sum(range(16, 32)), 0, {})]


async def test_verified_calls_are_stored_by_shutdown_but_peeks_are_not(node, tmp_path, clock):
    key = await node.new_key(limits="2/hour")
    settings = {"database_url": node.settings.database_url}
    async with Node(tmp_path / "other", clock.time, node.workspace, **settings) as other:
        for cost in (0, 1, 1, 1):
            await other.verify(key, cost=cost)
    assert await usage(node, key_id=key["id"]) == [("00:00", 2, 1, {"key.1h": 1})]


async def test_minutes_are_kept_for_14_days_and_hours_for_400(node, clock):
    await node.ok("POST", "/v1/ingest", batch(node, "1", {}))
    kept, since = [], {"from": "2099-01-01T00:00:00Z"}
    for days in (13, 1, 385, 1):
        clock.advance(days * DAY_MS)
        await Ingest(node.database, clock).prune()
        kept.append([len(await usage(node, step=step, **since)) for step in ("minute", "hour")])
    assert kept == [[1, 1], [0, 1], [0, 1], [0, 0]]


def test_a_full_tally_counts_what_it_drops():
    tally = UsageTally(capacity=1)
    for key in "aaba":
        tally.add(0, "t", key, "", True, 2, None)
    ((event,),) = tally.batches(10)
    assert (event.key_id, event.count, event.units, tally.dropped) == ("a", 3, 6, 1)


async def test_a_batch_under_way_does_not_outlive_its_project(
    tmp_path, clock, postgres, monkeypatch
):
    reached, released, report = asyncio.Event(), asyncio.Event(), limit_notices.report_denials

    async def held(*arguments):
        reached.set()
        await released.wait()
        await report(*arguments)

    async def count(rows):
        async with node.database.read() as connection:
            return await connection.scalar(text(f"SELECT count(*) FROM {rows}"))

    monkeypatch.setattr(limit_notices, "report_denials", held)
    async with Node(tmp_path, clock.time, database_url=postgres.new_database()) as node:
        denial = {"key_id": str(uuid.uuid4()), "allowed": False, "denied_by": "key.1h"}
        storing = asyncio.create_task(node.ok("POST", "/v1/ingest", batch(node, "last", denial)))
        await reached.wait()
        await node.ok("DELETE", f"/v1/projects/{node.workspace.project_id}")
        released.set()
        await storing
        assert (await node.ok("GET", "/v1/events"))["data"] == []
        await Ingest(node.database, clock).prune()
        await retention.prune(node.database, clock)
        tables = ("usage_rollups", "usage_batches", "events", "limit_notices")
        assert [await count(table) for table in tables] == [0] * 4


@pytest.mark.shared_node
async def test_a_report_counts_only_the_calls_in_its_range(node):
    times = ["11-30T23:59", "12-01T00:00", "12-19T11:59", "12-19T12:00", "12-19T12:29"]
    times += ["12-19T12:30", "12-20T05:00", "12-20T05:10", "12-30T23:59", "12-31T00:00"]
    events = [
        {"at": f"2099-{at}:30Z", "count": 2**n, "amounts": {"tokens": 2**n}}
        for n, at in enumerate(times)
    ]
    await node.ok("POST", "/v1/ingest", batch(node, "1", *events))

    async def report(start, end, step):
        """Reads a page for each row, and returns each row's start and the calls that it counts."""
        query = {"project_id": node.workspace.project_id, "from": start, "to": end, "step": step}
        rows, cursor = {}, ""
        while cursor is not None:
            page = await node.ok("GET", "/v1/usage", params=query | {"limit": 1, "cursor": cursor})
            [row], cursor = page["data"], page["meta"]["nextCursor"]
            assert row["amounts"] == {"tokens": row["allowed"]}
            rows[row["at"][5:16]] = [at for n, at in enumerate(times) if row["allowed"] >> n & 1]
        return rows

    assert await report("2099-12-01", "2099-12-31", "30d") == {"12-01T00:00": times[1:9]}
    assert await report("2099-12-19T12:00:00Z", "2099-12-21", "day") == {
        "12-19T00:00": times[3:6],
        "12-20T00:00": times[6:8],
    }
    in_india = ("2099-12-19T18:00:00+05:30", "2099-12-20T10:40:00+05:30")
    for step in ("hour", "day", "week", "30m", "7m"):
        rows = await report(*in_india, step)
        assert [at for counted in rows.values() for at in counted] == times[5:7]
    within_an_hour = ("2099-12-19T12:01:00Z", "2099-12-19T12:30:00Z")
    assert await report(*within_an_hour, "day") == {"12-19T00:00": times[4:5]}


@pytest.mark.shared_node
async def test_a_report_says_what_it_covers_and_when_figures_are_gone(node):
    async def meta(start, **others):
        params = {"project_id": node.workspace.project_id, "from": start} | others
        return (await node.ok("GET", "/v1/usage", params=params))["meta"]

    found = await meta("2099-12-31T10:00:59Z", to="2099-12-31T11:00:01Z")
    assert (found["from"], found["to"]) == ("2099-12-31T10:00:00Z", "2099-12-31T11:01:00Z")
    assert not (await meta("2099-11-01"))["pruned"]
    assert (await meta("2099-11-01", step="5m"))["pruned"]
    assert (await meta("2099-11-01T00:00:00+05:30"))["pruned"]
    assert (await meta("2098-01-01"))["pruned"]


@pytest.mark.shared_node
async def test_a_time_that_cannot_be_read_is_refused_with_its_cause(node):
    for typed, words in [
        ("2099-11-01T12:00:00", "no zone"),
        ("2099-11-01T12:00:00 01:00", "%2B"),
        ("2099-11-01T12:00Z", "no seconds"),
        ("2099-11-31", "no such date"),
        ("01/11/2099", "such as 2030-01-31T12:00:00Z"),
    ]:
        params = {"project_id": node.workspace.project_id, "from": typed}
        assert words in (await node.call("GET", "/v1/usage", params=params)).bad_fields["from"][0]
    assert (await node.ok("GET", "/v1/runs?since=2099-11-01"))["data"] == []

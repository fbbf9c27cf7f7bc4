"""Usage by tenant, key and route."""

import csv
import io
import random
import re
import uuid
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import event

from tidegate._server.db.pages import write_cursor

COLUMNS = {"tenant": "tenant_id", "key": "key_id", "route": "route"}
START = datetime(2099, 12, 31, 18, tzinfo=UTC)
RANGE = {"from": "2099-12-31T18:20:00Z", "to": "2099-12-31T22:40:00Z"}


async def ingest(node, events, **place):
    usual = {"at": "2099-12-31T20:00:00Z", "route": "GET /a", "allowed": True, "count": 1}
    body = {"batch_id": str(uuid.uuid4()), "project_id": node.workspace.project_id} | place
    await node.ok("POST", "/v1/ingest", body | {"events": [usual | each for each in events]})


def report(node, **params):
    return node.call("GET", "/v1/usage", params={"project_id": node.workspace.project_id} | params)


async def every_row(node, **params):
    page = (await report(node, totalCount="true", **params)).json
    rows, total = page["data"], page["meta"]["totalCount"]
    while cursor := page["meta"]["nextCursor"]:
        assert len(page["data"]) == params["limit"]
        page = (await report(node, cursor=cursor, **params)).json
        rows += page["data"]
    assert len(rows) == total
    return rows


def generated_events():
    chance = random.Random(16)
    ids = [None, *(str(uuid.UUID(int=chance.getrandbits(128))) for _ in range(25))]
    for _ in range(90):
        is_allowed = chance.random() < 0.7
        yield {
            "at": (START + timedelta(minutes=chance.randrange(320))).isoformat(),
            "tenant_id": chance.choice(ids[:14]),
            "key_id": chance.choice(ids[:1] + ids[14:]),
            "route": chance.choice(["", "*", "GET /a", "get /B", "POST /é", "POST /{id}"]),
            "allowed": is_allowed,
            "count": chance.randint(1, 9),
            "denied_by": None if is_allowed else chance.choice(["key.1h", "quota.month"]),
            "amounts": {"tokens": chance.randint(1, 999)},
        }


@pytest.mark.shared_node
@pytest.mark.parametrize("group_by", COLUMNS)
async def test_pages_of_groups_add_up_to_the_calls_that_were_made(node, group_by):
    events, column = list(generated_events()), COLUMNS[group_by]
    await ingest(node, events)
    await ingest(node, events, env="test")
    one = next(each for each in events if each["tenant_id"] and each["key_id"])
    for filters, step in [
        ({}, {}),
        ({}, {"step": "hour"}),
        ({"tenant_id": one["tenant_id"]}, {"step": "hour"}),
        ({"key_id": one["key_id"]}, {}),
    ]:
        expected, found = Counter(), Counter()
        for each in events:
            if "18:20" <= each["at"][11:16] < "22:40" and filters.items() <= each.items():
                place = each[column] or None, f"{each['at'][11:13]}:00" if step else "18:20"
                expected[place, each["denied_by"]] += each["count"]
                expected[place, "tokens"] += each["amounts"]["tokens"] * each["allowed"]
        rows = await every_row(node, group_by=group_by, limit=7, **RANGE | filters | step)
        for row in rows:
            figures = {None: row["allowed"]} | row["denied_by"] | row["amounts"]
            found.update({((row[column], row["at"][11:16]), k): n for k, n in figures.items()})
            assert (row["units"], row["denied"]) == (row["allowed"], sum(row["denied_by"].values()))
        assert rows and +found == +expected
        assert len(rows) == len({place for place, _ in expected})


@pytest.mark.shared_node
async def test_a_csv_has_every_row_and_no_formula(node):
    tenant = await node.new_tenant(external_id="=1+1")
    elsewhere = await node.ok("POST", "/v1/projects", {"name": "other"})
    foreign = await node.new_tenant(project_id=elsewhere["id"], external_id="secret")
    ids = [tenant["id"], foreign["id"], *(str(uuid.uuid4()) for _ in range(520))]
    await ingest(node, [{"tenant_id": i, "route": "@SUM(A1)", "amounts": {"t": 2}} for i in ids])

    async def rows(**params):
        answer = await report(node, format="csv", **params)
        assert answer.headers["Content-Type"].startswith("text/csv")
        return list(csv.DictReader(io.StringIO(answer.body.decode())))

    by_tenant = await rows(group_by="tenant")
    assert [row["tenant_id"] for row in by_tenant] == sorted(ids)
    assert {row["external_id"] for row in by_tenant} == {"'=1+1", ""}
    (by_route,) = await rows(group_by="route")
    assert (by_route["route"], by_route["amounts"]) == ("'@SUM(A1)", '{"t":1044}')
    assert [(r["at"], r["allowed"]) for r in await rows()] == [("2099-12-31T20:00:00Z", "522")]


@pytest.mark.shared_node
async def test_a_bad_group_or_cursor_is_named(node):
    assert list((await report(node, group_by="plan")).bad_fields) == ["group_by"]
    assert list((await report(node, format="xlsx")).bad_fields) == ["format"]
    for cursor in ("x", write_cursor("usage/key", "", 0), write_cursor("usage/route", "\0", 0)):
        assert list((await report(node, group_by="route", cursor=cursor)).bad_fields) == ["cursor"]
    missing = await report(node, format="csv", project_id=str(uuid.uuid4()))
    assert missing.error == (404, "NOT_FOUND")


async def test_every_read_seeks_its_tenants_or_keys_in_an_index(open_node):
    async with open_node() as node:
        await ingest(node, generated_events())
        reads = []

        @event.listens_for(node.database.reader.sync_engine, "before_cursor_execute")
        def record(connection, cursor, statement, parameters, *_):
            if "usage_" in statement and not statement.startswith("EXPLAIN"):
                reads.append((statement, parameters))

        for group_by in COLUMNS:
            await every_row(node, group_by=group_by, limit=9, **RANGE)
        async with node.database.read() as connection:
            for statement, parameters in reads:
                plan = await connection.exec_driver_sql(
                    f"EXPLAIN QUERY PLAN {statement}", parameters
                )
                steps = [row.detail for row in plan if " usage_" in row.detail]
                ranges = [s for s in steps if not re.search(r"(tenant|key)_id=\? AND minute>", s)]
                # Only a walk from one id to the next has an open range, of which it reads one row.
                assert "RECURSIVE" in statement or not ranges, steps
                assert all(re.search(r"(tenant|key)_id>", each) for each in ranges), steps
        assert reads

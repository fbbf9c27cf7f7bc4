"""Work whose size a caller chooses runs in short steps or in a thread, and is not repeated."""

import asyncio
import json
import threading
import uuid
from types import SimpleNamespace

import pytest

from tests.control.test_feed import code, follow, read
from tests.support.checks import check_body, wire_limit
from tests.support.loop_passes import LoopPasses
from tidegate import TidegateError
from tidegate._core.bounds import MAX_JSON_FIELDS
from tidegate._core.feed import FeedPage, Replica
from tidegate._core.json_input import parse_json
from tidegate._core.policy import Policy
from tidegate._sdk.remote import feed as sdk_feed
from tidegate._sdk.remote.link import Project
from tidegate._server.features.events import limit_notices
from tidegate._server.features.feed import service as feed
from tidegate._server.features.usage import ingest, shapes
from tidegate._server.hot import checks, parsing
from tidegate._server.web import openapi

BATCH = "/v1/ratelimit/batch"


async def test_a_large_batch_is_read_and_answered_in_steps_and_in_order(node, monkeypatch):
    body = {"checks": [check_body(limits=[wire_limit(limit=900)])] * 1_000}
    with (
        LoopPasses().watch(monkeypatch, parsing, "from_usual") as reading,
        LoopPasses().watch(monkeypatch, checks, "ItemWaiter") as charging,
        LoopPasses().watch(monkeypatch, checks, "render_batch_item") as answering,
    ):
        verdicts = (await node.ok("POST", BATCH, body))["verdicts"]
    assert [each["limits"][0]["remaining"] for each in verdicts] == [
        *range(899, -1, -1),
        *[0] * 100,
    ]
    for passes in (reading, charging, answering):
        assert (passes.total, passes.most <= 64) == (1_000, True)


async def test_a_large_invalid_batch_is_judged_in_a_thread_and_charges_nothing(node, monkeypatch):
    bad = {"checks": [*[check_body()] * 999, check_body(cost=-1)]}
    assert list((await node.call("POST", BATCH, bad)).bad_fields) == ["checks.999.cost"]
    assert (await node.call("POST", BATCH, {"checks": [check_body()] * 1_001})).status == 400
    padded = check_body(note=list(range(20_000)))
    with LoopPasses().watch(monkeypatch, parsing, "parse_json") as passes:
        assert (await node.ok("POST", BATCH, {"checks": [padded]}))["verdicts"][0]["allowed"]
        verdict = await node.ok("POST", "/v1/ratelimit/check", padded)
    assert (passes.total, passes.most, verdict["limits"][0]["remaining"]) == (2, 0, 3)


async def test_a_large_report_is_stored_in_steps(node, monkeypatch):
    usual = {"at": "2100-01-01T00:00:00Z", "route": "", "count": 2}
    outcomes = [{"allowed": True, "amounts": {"tokens": 3}}, {"allowed": False, "denied_by": "a"}]
    events = [usual | {"tenant_id": str(uuid.uuid4())} | each for each in outcomes * 300]
    place = {"project_id": node.workspace.project_id}
    with (
        LoopPasses().watch(monkeypatch, ingest, "_places") as adding,
        LoopPasses().watch(monkeypatch, limit_notices, "_event") as noticing,
    ):
        await node.ok("POST", "/v1/ingest", place | {"batch_id": "1", "events": events})
    assert (adding.total, noticing.total) == (900, 300)
    assert max(adding.most, noticing.most) <= 200
    (row,) = (await node.ok("GET", "/v1/usage", params=place))["data"]
    assert (row["allowed"], row["denied"], row["amounts"]) == (600, 600, {"tokens": 900})

    monkeypatch.setattr(shapes, "MAX_FIGURES_PER_BATCH", 299)
    refused = await node.call("POST", "/v1/ingest", place | {"batch_id": "2", "events": events})
    assert list(refused.bad_fields) == ["events"]


async def test_a_large_policy_is_never_parsed_or_written_out_on_the_loop(node, monkeypatch):
    project, key = f"/v1/projects/{node.workspace.project_id}", await node.new_key()
    policy = {"routes": {f"GET /{n}": {"limits": f"{n + 1}/minute"} for n in range(400)}}
    on_loop = []

    def watched(method):
        def call(*arguments, **options):
            result = method(*arguments, **options)
            routes = result["routes"] if isinstance(result, dict) else result.routes
            on_loop.append(len(routes) * (threading.current_thread() is threading.main_thread()))
            return result

        return call

    await node.verify(key)
    monkeypatch.setattr(Policy, "from_dict", watched(Policy.from_dict))
    monkeypatch.setattr(Policy, "document", watched(Policy.document))
    await node.ok("PUT", f"{project}/policy", policy)
    for path in ("policy", "limits", "feed", "feed?version=2"):
        await node.ok("GET", f"{project}/{path}")
    assert (await node.verify(key))["valid"]
    assert len(on_loop) >= 6 and not any(on_loop)


async def test_followers_share_each_page_and_miss_no_change(node, monkeypatch):
    async def counted(self, workspace_id, project_id, cursor):
        built.append(cursor)
        return await build(self, workspace_id, project_id, cursor)

    built, build = [], feed.Feed.read
    monkeypatch.setattr(feed, "RECORDS_PER_PAGE", 2)
    monkeypatch.setattr(feed.Feed, "read", counted)
    tenant = await node.new_tenant()
    keys = [await node.new_key(tenant) for _ in range(7)]
    replicas = [Replica() for _ in range(20)]
    await asyncio.gather(*(follow(node, replica) for replica in replicas))
    assert len(built) == len(set(built)) == 4

    built.clear()
    await node.ok("DELETE", f"/v1/keys/{keys[2]['id']}")
    replicas.append(Replica())
    await asyncio.gather(*(follow(node, replica) for replica in replicas))
    assert {code(replica, keys[2]) for replica in replicas} == {"API_KEY_REVOKED"}
    # The newcomer got a new first and last page, and shared the two between them.
    assert sum(cursor is None or "." in cursor for cursor in built) == 2

    built.clear()
    polls = asyncio.gather(*(read(node, each.cursor, wait=25) for each in replicas))
    new = await node.new_key(tenant)
    assert {page.keys[0].id for page in await polls} == {new["id"]}
    assert len(built) <= 2


async def test_a_shared_page_is_only_for_its_own_workspace(node):
    path, other = f"/v1/projects/{node.workspace.project_id}/feed", await node.new_workspace()
    await node.ok("GET", path)
    assert (await node.call("GET", path, key=other.secret_key)).status == 404


def test_first_requests_wait_for_as_long_as_pages_keep_coming(monkeypatch, clock):
    waits, project = [], Project(False, "127.0.0.1", 1, "", "krsk_x", "p", "live")
    monkeypatch.setattr(sdk_feed, "time", SimpleNamespace(monotonic=clock.seconds))
    follower = sdk_feed.Feed(project, with_keys=True)
    run = follower._run = sdk_feed._Run(project)
    for number in range(13):
        clock.advance(2_000)
        waits.append(follower._is_worth_a_wait(run))
        follower._take(run, FeedPage(cursor="1.k", sequence=1, reset=not number, more=True))
    assert waits == [True] * 12 + [False]


def test_an_object_too_large_to_build_quickly_is_refused_unbuilt():
    def fields(count):
        return {f"{number}:": ":" for number in range(count)}

    within = [fields(MAX_JSON_FIELDS), fields(10) | {"inner": fields(MAX_JSON_FIELDS)}]
    assert parse_json(json.dumps(within).encode()) == within
    split_by_an_inner_one = {"inner": {"a": [1]}} | fields(MAX_JSON_FIELDS)
    with pytest.raises(TidegateError, match="more than 50,000 fields"):
        parse_json(json.dumps(split_by_an_inner_one).encode())


async def test_the_openapi_document_is_built_once_and_off_the_loop(node, monkeypatch):
    with LoopPasses().watch(monkeypatch, openapi, "_complete") as passes:
        answers = await asyncio.gather(*(node.ok("GET", "/openapi.json") for _ in range(3)))
    assert (passes.total, passes.most) == (1, 0)
    assert BATCH in answers[2]["paths"]

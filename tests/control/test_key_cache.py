import asyncio

import pytest

from tests.support.node import Node
from tests.support.postgres_server import Postgres
from tests.support.processes import eventually
from tidegate._core.api_keys import api_key_digests
from tidegate._core.credentials import new_key
from tidegate._server.db.engines import lock_workspace
from tidegate._server.features.changes.service import CommandLine
from tidegate._server.features.feed.service import Feed
from tidegate._server.features.keys.service import Keys
from tidegate._server.hot import key_cache


def unknown():
    return {"key": new_key("tg_live_")}


async def test_a_flood_of_unknown_keys_runs_no_sql_and_evicts_nothing(node):
    key = await node.new_key()
    await asyncio.gather(node.verify(key), *(node.verify(unknown()) for _ in range(10)))
    with node.recording_sql() as statements:
        flood = await asyncio.gather(*(node.verify(unknown()) for _ in range(300)))
        assert (await node.verify(key))["valid"]
    assert {result["code"] for result in flood} == {"API_KEY_INVALID"}
    assert statements == []
    assert (await node.verify(await node.new_key()))["valid"]


async def test_changes_reach_another_node_within_two_seconds(node, other, project, clock):
    await other.verify(unknown())
    key = await node.new_key()
    assert (await other.verify(key))["valid"]
    await node.ok("PUT", f"{project}/policy", {"default": {"limits": "7/hour"}})
    assert (await node.verify(key))["verdict"]["limits"][0]["limit"] == 7
    for _ in range(10):
        await other.verify(unknown())
    during_a_flood = await node.new_key()
    await node.ok("DELETE", f"/v1/keys/{key['id']}")
    clock.advance(2000)
    assert (await other.verify(key))["code"] == "API_KEY_REVOKED"
    assert (await other.verify(during_a_flood))["verdict"]["limits"][0]["limit"] == 7

    async def is_gone():
        body = {"project_id": node.workspace.project_id, "key": key["key"]}
        return (await other.call("POST", "/v1/keys/verify", body)).status == 404

    await node.ok("DELETE", project)
    await eventually(is_gone)  # The clock stands still, so only the background poll can tell.


async def test_keys_past_the_bound_are_still_verified(node, monkeypatch):
    monkeypatch.setattr(key_cache, "MAX_CACHED_RECORDS", 6)
    keys = [await node.new_key() for _ in range(12)]
    cache = key_cache.KeyCache(Feed(node.database), lambda: 0)
    for key in keys * 2:
        digest = api_key_digests(key["key"], "live")
        view = await cache.view(*node.workspace[:2], digest)
        assert view.judge(digest, None, 0).key.id == key["id"]
        assert view.size <= 8
    await cache.aclose()


@pytest.mark.parametrize("slow_call", ["look_up", "read"])
async def test_a_slow_read_does_not_undo_a_revocation(node, clock, slow_call):
    feed, changes = Feed(node.database), node.app.state.changes
    cache = key_cache.KeyCache(feed, clock.seconds)
    await cache.view(*node.workspace[:2], ())
    key = await node.new_key()
    changes.listeners.append(cache.notice)
    call = getattr(feed, slow_call)

    async def overtaken(*arguments):
        result = await call(*arguments)
        await Keys(changes).revoke(CommandLine(node.workspace.workspace_id), key["id"])
        return result

    setattr(feed, slow_call, overtaken)
    clock.advance(2000 if slow_call == "read" else 0)
    digest = api_key_digests(key["key"], "live")
    view = await cache.view(*node.workspace[:2], digest)
    assert view.judge(digest, None, 0).code == "API_KEY_REVOKED"
    await cache.aclose()


async def test_traffic_answers_while_the_workspace_is_locked(tmp_path, clock, postgres):
    async with Node(tmp_path, clock.time, database_url=postgres.new_database()) as node:
        key = await node.new_key()
        before = await node.ok("GET", "/v1/audit/verify")
        place = {"project_id": node.workspace.project_id, "env": "live"}
        limit = {"id": "a", "limit": 5, "window_ms": 1000, "algorithm": "fixed", "scope": "key"}
        check = place | {"key_id": key["id"], "limits": [limit]}
        event = {"at": "2100-01-01T00:00:00Z", "route": "", "allowed": True, "count": 1}
        async with node.database.write() as connection:
            await lock_workspace(connection, node.workspace.workspace_id)
            # More than the writers' pool has connections.
            waiting = asyncio.gather(*(node.new_tenant() for _ in range(15)))
            await eventually(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            assert (await node.ok("POST", "/v1/ratelimit/check", check))["allowed"]
            assert await node.ok("POST", "/v1/ratelimit/batch", {"checks": [check]})
            assert (await node.verify(key))["valid"]
            await node.ok("POST", "/v1/ingest", place | {"batch_id": "1", "events": [event]})
            assert await node.ok("GET", "/v1/audit/verify") == before
            assert not waiting.done()
        assert len(await waiting) == 15


async def test_verify_fails_closed_without_the_database_and_keeps_its_usage(tmp_path, clock):
    with Postgres() as postgres:
        async with Node(tmp_path, clock.time, database_url=postgres.new_database()) as node:
            key = await node.new_key()
            await node.verify(key)
            postgres.kill()
            clock.advance(1999)
            assert (await node.verify(key))["valid"]
            clock.advance(2001)
            place = {"project_id": node.workspace.project_id}
            answer = await node.call("POST", "/v1/keys/verify", place | {"key": key["key"]})
            assert answer.error == (503, "DATABASE_UNAVAILABLE")
            assert (await node.call("GET", "/v1/usage", params=place)).status == 503
            postgres.start()
            assert (await node.verify(key))["valid"]
            assert (await node.ok("GET", "/v1/usage", params=place))["data"][0]["allowed"] == 3

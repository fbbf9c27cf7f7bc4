"""Neither a frozen database nor a report delays traffic."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from sqlalchemy import event

from tests.support.checks import KEY, check_body, wire_limit
from tests.support.node import Node
from tests.support.postgres_server import Postgres
from tests.support.processes import eventually
from tests.support.templates import copy_postgres_template
from tidegate._server.web import secret_keys
from tidegate._server.web.secret_keys import GRACE_SECONDS, Principal, SecretKeyCache

CHECK = "/v1/ratelimit/check"


class Keys:
    """Stands in for the table of secret keys. A key's first byte names its workspace."""

    def __init__(self):
        self.revoked, self.queries = set(), 0
        self.answering = asyncio.Event()
        self.answering.set()

    async def find(self, digests):
        self.queries += 1
        await self.answering.wait()
        return {d: Principal(str(d[0]), d.hex(), "admin") for d in digests if d not in self.revoked}


async def test_a_refresh_keeps_idle_keys_warm_and_drops_revoked_ones(clock):
    keys = Keys()
    cache = SecretKeyCache(keys.find, 5, clock.seconds)
    for digest in (b"a", b"b"):
        await cache.look_up(digest, tolerant=False)
    keys.revoked.add(b"b")
    keys.queries = 0
    for _ in range(400):
        clock.advance(round(cache.refresh_seconds * 1000))
        await cache.refresh()
        assert (bool(cache.warm(b"a", False)), cache.warm(b"b", True)) == (True, None)
    assert keys.queries == 400


async def test_a_database_that_is_only_slow_is_never_waited_for(clock):
    keys = Keys()
    cache = SecretKeyCache(keys.find, 5, clock.seconds)
    await cache.look_up(b"a", tolerant=True)
    for _ in range(3):
        clock.advance(round(cache.refresh_seconds * 1000))
        assert cache.warm(b"a", True)
        keys.answering.clear()
        refresh = asyncio.create_task(cache.refresh())
        await asyncio.sleep(0)
        for _ in range(8):
            clock.advance(1_000)
            assert cache.warm(b"a", True)
        keys.answering.set()
        await refresh
        assert cache.warm(b"a", False) is None
    await cache.refresh()
    clock.advance(5_001)
    assert cache.warm(b"a", True) is None  # The database is prompt again, so it is asked.


async def test_a_workspace_with_many_keys_evicts_only_its_own(clock, monkeypatch):
    monkeypatch.setattr(secret_keys, "MAX_CACHED_KEYS", 5)
    cache = SecretKeyCache(Keys().find, 5, clock.seconds)
    for digest in (b"a", *(b"b%d" % number for number in range(20))):
        await cache.look_up(digest, tolerant=True)
    assert [cache.is_recent(digest) for digest in (b"a", b"b0", b"b19")] == [True, False, True]


@pytest.mark.slow
async def test_no_check_waits_for_a_frozen_database(tmp_path, clock, monkeypatch):
    spent = check_body(limits=[wire_limit(limit=1, window_ms=86_400_000)])
    with Postgres() as postgres:
        async with Node(
            tmp_path, clock.time, database_url=copy_postgres_template(postgres)
        ) as node:
            assert (await node.ok("POST", CHECK, spent))["allowed"]
            pool = node.database.traffic_reader.pool
            postgres.freeze()
            try:
                clock.advance(2_000)
                await eventually(pool.checkedout)  # The refresh has begun, and hangs.
                # A check that asked the database would now fail.
                monkeypatch.delattr(SecretKeyCache, "look_up")
                for _ in range(GRACE_SECONDS // 3 - 1):
                    clock.advance(3_000)
                    verdict = await node.ok("POST", CHECK, spent)
                    assert (verdict["allowed"], verdict["metered"]) == (False, True)
            finally:
                postgres.thaw()


@pytest.mark.parametrize("database_url", ["sqlite", "postgres"], indirect=True)
async def test_traffic_has_connections_that_reports_cannot_take(node):
    key, cold = await node.new_key(), await node.new_workspace()
    async with AsyncExitStack() as reports:
        for _ in range(node.database.reader.pool.size()):
            await reports.enter_async_context(node.database.read())
        assert (await node.verify(key))["valid"]
        assert (await node.ok("GET", "/health/ready"))["status"] == "ok"
        assert (await node.ok("POST", CHECK, check_body(), key=cold.secret_key))["metered"]
        assert await node.ok("GET", f"/v1/projects/{node.workspace.project_id}/feed")


async def test_usage_by_key_reads_only_that_keys_rows(node):
    def note(connection, cursor, statement, parameters, *_):
        if "FROM usage_" in statement:
            queries.append((statement, parameters))

    queries, query = [], {"project_id": node.workspace.project_id, "key_id": KEY}
    event.listen(node.database.reader.sync_engine, "before_cursor_execute", note)
    await node.ok("GET", "/v1/usage", params=query | {"totalCount": "true"})
    event.remove(node.database.reader.sync_engine, "before_cursor_execute", note)
    assert len(queries) >= 4
    async with node.database.read() as connection:
        for statement, parameters in queries:
            plan = await connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters)
            reads = [row.detail for row in plan if " usage_" in row.detail]
            assert reads and all("key_id=? AND minute>?" in each for each in reads), reads

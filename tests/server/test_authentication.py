import asyncio
from datetime import UTC, datetime

import pytest

from tests.support.checks import check_body
from tests.support.node import Node
from tests.support.postgres_server import Postgres
from tidegate._core.credentials import new_key
from tidegate._server.features.workspaces.tables import secret_keys
from tidegate._server.web import secret_keys as cache

CHECK, BATCH = "/v1/ratelimit/check", "/v1/ratelimit/batch"
UNAUTHENTICATED = (401, "UNAUTHENTICATED")


def check(node, **options):
    return node.call("POST", CHECK, check_body(cost=0), **options)


def look_ups(statements):
    return sum("FROM secret_keys" in statement for statement in statements)


async def test_only_a_bearer_secret_key_is_accepted(node):
    key = node.workspace.secret_key
    for wrong in (None, "nonsense", key[:-1], new_key("krsk_"), new_key("tg_live_")):
        assert (await check(node, key=wrong)).error == UNAUTHENTICATED
    for header, status in ((f"Basic {key}", 401), (key, 401), (f"bearer  {key}", 200)):
        assert (await check(node, headers={"Authorization": header})).status == status
    assert (await node.call("POST", CHECK, data=b"{", key=None)).error == UNAUTHENTICATED


async def test_a_warm_check_runs_no_sql(tmp_path, clock, database_url):
    async with Node(tmp_path, clock.time, database_url=database_url) as node:
        with node.recording_sql() as cold:
            answers = await asyncio.gather(*(check(node) for _ in range(30)))
        assert {answer.status for answer in answers} == {200}
        assert look_ups(cold) == 1
        clock.advance(4_999)
        with node.recording_sql() as warm:
            for query in ("", "?asgi"):
                assert (await node.call("POST", CHECK + query, check_body())).status == 200
                batch = {"checks": [check_body()]}
                assert (await node.call("POST", BATCH + query, batch)).status == 200
        assert warm == []


async def test_a_revocation_holds_once_the_reuse_time_is_over(node, clock, monkeypatch):
    # A slow look-up would count as an outage, which a cached key outlives.
    monkeypatch.setattr(cache, "_TIMEOUT_WITH_FALLBACK_SECONDS", 60)
    await check(node)
    async with node.database.write() as connection:
        await connection.execute(secret_keys.update().values(revoked_at=datetime.now(UTC)))
    assert (await check(node)).status == 200
    clock.advance(5_000)
    assert (await check(node)).error == UNAUTHENTICATED


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_a_cached_key_outlives_the_database_by_five_minutes(tmp_path, clock, fault):
    with Postgres() as postgres:
        async with Node(tmp_path, clock.time, database_url=postgres.new_database()) as node:
            await check(node)
            postgres.kill() if fault == "killed" else postgres.freeze()
            clock.advance(299_999)
            assert (await check(node)).status == 200
            assert (await node.call("POST", BATCH, {"checks": [check_body()]})).status == 200
            clock.advance(1)
            late, ready, live = await asyncio.gather(
                check(node), node.call("GET", "/health/ready"), node.call("GET", "/health/live")
            )
            assert late.error == (503, "DATABASE_UNAVAILABLE")
            assert (ready.status, ready.json, live.status) == (503, {"status": "unavailable"}, 200)
            postgres.start() if fault == "killed" else postgres.thaw()
            assert (await check(node)).status == 200
            assert (await node.call("GET", "/health/ready")).status == 200


async def test_failures_are_limited_before_any_sql(node, clock):
    cold = await node.new_workspace()
    await check(node)
    with node.recording_sql() as statements:
        answers = await asyncio.gather(*(check(node, key=new_key("krsk_")) for _ in range(200)))
    assert sorted(answer.status for answer in answers) == [401] * 120 + [429] * 80
    assert look_ups(statements) == 120

    clock.advance(10_000)
    refused = await check(node, key=cold.secret_key)
    assert refused.error == (429, "RATE_LIMITED")
    assert refused.json["details"] == {"scope": "ip", "retryAfterSeconds": 50}
    assert (refused.headers["Retry-After"], refused.headers["X-RateLimit-Limit"]) == ("50", "120")
    assert (await check(node)).status == 200
    clock.advance(50_000)
    assert (await check(node, key=cold.secret_key)).status == 200


@pytest.mark.parametrize(("trusted", "status"), [("127.0.0.0/8", 401), ("", 429)])
async def test_a_forwarded_address_counts_only_from_a_trusted_proxy(tmp_path, trusted, status):
    async with Node(tmp_path, trusted_proxies=trusted) as node:
        for _ in range(120):
            await check(node, key=None, headers={"X-Forwarded-For": "192.0.2.1"})
        other = await check(node, key=None, headers={"X-Forwarded-For": "192.0.2.2"})
    assert other.status == status

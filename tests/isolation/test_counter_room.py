"""The counter store's room is shared fairly, and a deleted project gives its room back."""

import uuid

import pytest

from tests.operations.test_metrics import samples, scrape
from tests.support.checks import check, check_body, limit
from tests.support.node import Node
from tests.support.processes import eventually
from tests.support.redis_groups import cluster
from tidegate._counters import table
from tidegate._counters.failover import Failover
from tidegate._counters.memory import SharedMemoryStore
from tidegate._counters.saved import load_counters, save_counters
from tidegate._server import app


def new_store(clock, capacity=150):
    return SharedMemoryStore(Failover("open", clock.time), capacity, clock)


def fill(store, namespace, keys=200):
    """Returns how many of these new keys were metered."""
    return sum(check(store, limit(1), key=str(n), namespace=namespace).metered for n in range(keys))


def test_neither_a_project_nor_a_workspace_can_take_all_the_room(clock, caplog):
    store = new_store(clock)
    assert (fill(store, "w:p:test"), store.fullness()) == (100, 1)
    assert "w:p:test has filled its share" in caplog.text
    assert not check(store, limit(1), key="0", namespace="w:p:test")
    assert [fill(store, f"w:{project}:live") for project in "pqr"] == [20, 0, 0]
    assert [fill(store, f"{workspace}:p:live") for workspace in "xyz"] == [20, 6, 2]
    assert store.health().metering == "metered"
    clock.advance(61_000)
    assert (store.count_live(), store.fullness(), fill(store, "w:r:live")) == (0, 0, 100)


def test_forgetting_takes_short_steps_and_spares_the_rest(clock, monkeypatch):
    monkeypatch.setattr(table, "_FORGOTTEN_PER_STEP", 10)
    store = new_store(clock)
    fill(store, "w:p:live", 45), fill(store, "w:q:live", 5)
    clock.advance(1_000)
    fill(store, "w:p:test:ip", 30)
    left = [80, *(store.count_live() for _ in store.forget("w:p:"))]
    assert left == [80, 70, 60, 50, 40, 35, 25, 15, 5]
    assert not check(store, limit(1), key="0", namespace="w:q:live")
    clock.advance(61_000)
    assert (store.count_live(), fill(store, "w:p:live")) == (0, 100)


def test_loaded_counters_keep_their_share_and_share_their_texts(clock, tmp_path):
    before, after = new_store(clock), new_store(clock)
    fill(before, "w:p:live")
    save_counters(before, tmp_path / "counters.bin")
    load_counters(after, tmp_path / "counters.bin")
    assert not check(after, limit(1), key="new", namespace="w:p:live").metered
    assert len({id(name[place]) for name in after.snapshot() for place in (0, 3)}) == 2


async def new_keys(node, count, **options):
    """Returns how many checks of new keys in the caller's first project were metered."""
    project = options.pop("project_id", node.workspace.project_id)
    checks = [
        check_body(project_id=project, env="test", key_id=key, tenant_id=key)
        for key in (str(uuid.uuid4()) for _ in range(count))
    ]
    reply = await node.ok("POST", "/v1/ratelimit/batch", {"checks": checks}, **options)
    return sum(verdict["metered"] for verdict in reply["verdicts"])


async def test_deleting_a_full_project_frees_its_room_for_good(tmp_path, clock, monkeypatch):
    async def fullness():
        return samples(await scrape(node))["store_fullness"]

    monkeypatch.setattr(app, "MAX_SHARED_COUNTERS", 150)
    async with Node(tmp_path, clock.time, metrics_token="s3cret") as node:
        other = await node.new_workspace()
        assert (await new_keys(node, 120), await fullness()) == (100, 1)
        assert await new_keys(node, 15, key=other.secret_key) == 15
        await node.ok("DELETE", f"/v1/projects/{node.workspace.project_id}")
    async with Node(tmp_path, clock.time, other, metrics_token="s3cret") as node:
        assert await fullness() == pytest.approx(0.15)


@pytest.fixture(params=["redis", pytest.param("cluster", marks=pytest.mark.slow)])
def servers(request, tmp_path):
    """The URL of a Redis or a cluster, and its primaries."""
    if request.param == "redis":
        redis = request.getfixturevalue("redis")
        yield redis.url, [redis]
    else:
        with cluster(tmp_path) as shards:
            yield shards.url, shards.nodes


async def test_deleting_a_project_deletes_its_counters_in_redis(tmp_path, clock, servers):
    def counters():
        return sum(len(each.call("KEYS", "tg:{[^#]*")) for each in primaries)

    url, primaries = servers
    settings = {"redis_url": url, "store_timeout_ms": 30_000, "metrics_token": "s3cret"}
    async with Node(tmp_path, clock.time, **settings) as node:
        await new_keys(node, 700)
        await new_keys(node, 5, project_id=str(uuid.uuid4()))
        assert counters() == 705
        await node.ok("DELETE", f"/v1/projects/{node.workspace.project_id}")
        await eventually(lambda: counters() == 5)
        assert "store_fullness" not in samples(await scrape(node))
        primaries[-1].call("CONFIG SET", "maxmemory", "100mb")
        assert 0 < samples(await scrape(node))["store_fullness"] < 0.5


async def test_an_acl_that_forbids_the_deletion_is_named(tmp_path, clock, redis, caplog):
    redis.call("ACL SETUSER", "default", "-scan")
    async with Node(tmp_path, clock.time, redis_url=redis.url, store_timeout_ms=30_000) as node:
        await node.ok("DELETE", f"/v1/projects/{node.workspace.project_id}")
        await eventually(lambda: "needs the commands SCAN and DEL" in caplog.text)

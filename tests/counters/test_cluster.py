import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis.crc import key_slot

from tests.support.checks import check, check_body, left, limit, probes, submit
from tests.support.node import Node
from tests.support.processes import free_port, wait_until
from tests.support.redis_groups import cluster
from tests.support.redis_server import Tls
from tidegate._core.operations import LimitSet, Operation
from tidegate._core.subjects import project_namespace
from tidegate._counters.redis.script import cluster_slot

PAIR = limit(10**6), limit(10**6, id="b", scope="tenant")


def tenant_on(nodes, index):
    names = (f"t{n}" for n in range(100))
    return next(t for t in names if nodes.owner(cluster_slot("s", t, None)) is nodes.nodes[index])


def spent(store, tenant):
    return 10**6 - left(check(store, *PAIR, tenant=tenant, cost=0))[1]


def move_slot(nodes, slot, source, target, between_keys=lambda: None):
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
    source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
    while names := source.call("CLUSTER", "GETKEYSINSLOT", slot, 1):
        source.call("MIGRATE", "127.0.0.1", target.port, names[0], 0, 5_000)
        between_keys()
    for node in dict.fromkeys([target, source, *nodes.nodes]):
        node.call("CLUSTER", "SETSLOT", slot, "NODE", target.id)


async def test_a_batch_is_one_call_for_each_slot_on_every_shard(shared_cluster, opener):
    shared_cluster.call("FLUSHALL")
    shared_cluster.call("SCRIPT FLUSH")
    shared_cluster.call("CONFIG RESETSTAT")
    store = opener(shared_cluster.url)
    tenants = [tenant_on(shared_cluster, index) for index in range(3)] + ["x", "y", "z"]
    verdicts = await asyncio.gather(*(submit(store, *PAIR, tenant=t) for t in tenants * 5))
    assert [left(verdict)[1] for verdict in verdicts[::6]] == [10**6 - n for n in range(1, 6)]
    assert sum(node.script_calls() for node in shared_cluster.nodes) == 6
    stored = {key_slot(name) for names in shared_cluster.call("KEYS", "*") for name in names}
    assert stored == {cluster_slot("s", tenant, None) for tenant in tenants}
    await store.aclose()


async def test_no_check_overtakes_one_that_waits_for_the_map(shared_cluster, opener):
    shared_cluster.call("FLUSHALL")
    store = opener(shared_cluster.url)
    futures = [submit(store, limit(100))]

    async def submit_at_each_turn():
        for _ in range(10):
            futures.append(submit(store, limit(100)))
            await asyncio.sleep(0)

    # In each turn of the loop, one of the two runs before the news of the map, and one after.
    early = asyncio.create_task(submit_at_each_turn())
    wait_until(lambda: store._map.owners)
    await asyncio.gather(early, submit_at_each_turn())
    assert [left(verdict)[0] for verdict in await asyncio.gather(*futures)] == [*range(99, 78, -1)]
    await store.aclose()


@pytest.mark.slow
def test_slots_move_under_load_and_every_check_counts_once(tmp_path, opener):
    with cluster(tmp_path) as nodes:
        tenant, stop = tenant_on(nodes, 0), threading.Event()
        slot, verdicts = cluster_slot("s", tenant, None), []
        store = opener(nodes.url, timeout=30)

        def from_a_thread():
            while not stop.is_set():
                verdicts.append(check(store, *PAIR, tenant=tenant, key=str(len(verdicts) % 5)))

        async def from_a_loop():
            while not stop.is_set():
                batch = [submit(store, *PAIR, tenant=tenant, key=str(n)) for n in range(5)]
                verdicts.extend(await asyncio.gather(*batch))

        with ThreadPoolExecutor(3) as pool:
            loads = [pool.submit(from_a_thread) for _ in range(2)]
            loads.append(pool.submit(asyncio.run, from_a_loop()))
            try:
                for source, target in ((0, 1), (1, 2), (2, None)):
                    goal = len(verdicts) + 300
                    wait_until(lambda goal=goal: len(verdicts) > goal)
                    if target:
                        move_slot(nodes, slot, nodes.nodes[source], nodes.nodes[target])
            finally:
                stop.set()
        assert [load.result() for load in loads] == [None] * 3
        assert all(verdict.metered for verdict in verdicts)
        assert spent(store, tenant) == len(verdicts)
        assert nodes.call("CLUSTER", "COUNTKEYSINSLOT", slot) == [0, 0, 6]


@pytest.mark.slow
def test_a_move_that_stalls_is_disclosed_and_is_no_outage(tmp_path, opener):
    with cluster(tmp_path) as nodes:
        tenant, metered = tenant_on(nodes, 0), []
        stores = [opener(nodes.url, channel, timeout=1) for channel in ("thread", "loop")]

        def check_both():
            metered.append([check(store, *PAIR, tenant=tenant).metered for store in stores])

        check_both()
        move_slot(nodes, cluster_slot("s", tenant, None), *nodes.nodes[:2], check_both)
        check_both()
        # Before; with one of the two counters moved; with both moved (ASK); after (MOVED).
        assert metered == [[True] * 2, [False] * 2, [True] * 2, [True] * 2]
        assert spent(stores[0], tenant) == 6
        for store in stores:
            assert (store.health().metering, store.health().uncounted_calls) == ("metered", 1)


@pytest.mark.slow
def test_a_lost_shard_leaves_the_others_metered_until_its_replica_takes_over(
    tmp_path, opener, clock
):
    with cluster(tmp_path, replica_of=0, tls=Tls(tmp_path)) as nodes:
        tenants = [tenant_on(nodes, index) for index in range(3)]
        stores = [opener(nodes.url, channel) for channel in ("thread", "loop")]

        def metered(store):
            return [check(store, *PAIR, tenant=tenant).metered for tenant in tenants]

        assert [metered(store) for store in stores] == [[True] * 3] * 2
        wait_until(lambda: is_in_step(nodes.nodes[0], nodes.nodes[3]))
        nodes.nodes[0].kill()
        started_late = opener(nodes.url, "loop")
        for store in [*stores, started_late]:
            assert metered(store) == [False, True, True]
            assert store.health().metering == "unmetered"

        nodes.nodes[3].call("CLUSTER", "FAILOVER", "TAKEOVER")
        for node in nodes.nodes[1:]:
            wait_until(lambda node=node: first_owner_port(node) == nodes.nodes[3].port)
        clock.advance(5_000)
        for store in stores:
            metered(store)
            wait_until(lambda: not probes())
            assert metered(store) == [True] * 3
            assert store.health().metering == "metered"
        assert spent(stores[0], tenants[0]) == 4


def is_in_step(primary, replica):
    offsets = [
        node.call("INFO", "replication")["master_repl_offset"] for node in (primary, replica)
    ]
    return offsets[0] == offsets[1]


def first_owner_port(node):
    return min(node.call("CLUSTER", "SLOTS"))[2][1]


def test_a_cluster_that_starts_late_is_found(shared_cluster, opener, channel, clock):
    store = opener(f"redis+cluster://127.0.0.1:{shared_cluster.nodes[0].port}", channel, timeout=1)
    shared_cluster.nodes[0].freeze()
    try:
        assert not any(check(store, *PAIR).metered for _ in range(20))
    finally:
        shared_cluster.nodes[0].thaw()
    clock.advance(5_000)
    check(store, *PAIR)
    wait_until(lambda: not probes())
    assert check(store, *PAIR).metered


async def test_a_node_that_has_met_one_shard_resets_a_tenant_on_any(
    tmp_path, shared_cluster, opener
):
    store, url = opener(shared_cluster.url), f"redis://127.0.0.1:{shared_cluster.nodes[0].port}"
    async with Node(tmp_path, redis_url=url, store_timeout_ms=10_000) as node:
        space = project_namespace(node.workspace.workspace_id, node.workspace.project_id, "live")
        tenant = (await node.new_tenant())["id"]
        while shared_cluster.owner(cluster_slot(space, tenant, None)) is shared_cluster.nodes[0]:
            tenant = (await node.new_tenant())["id"]
        limits = LimitSet([limit(1, window_ms=3_600_000)], has_key=True, has_tenant=True)
        call = Operation("check", limits, space, tenant, "k", 1)
        assert [store.run(call).allowed, store.run(call).allowed] == [True, False]
        await node.ok("POST", f"/v1/tenants/{tenant}/reset")
        assert store.run(call).allowed


async def test_the_server_runs_on_a_cluster_whose_first_seed_is_down(tmp_path, shared_cluster):
    url = shared_cluster.url.replace("://", f"://127.0.0.1:{free_port()},")
    async with Node(tmp_path, redis_url=url, store_timeout_ms=10_000) as node:
        batch = {"checks": [check_body()] * 6 + [check_body(key_id=None, tenant_id=None)]}
        verdicts = (await node.call("POST", "/v1/ratelimit/batch", batch)).json["verdicts"]
    assert all(verdict["metered"] for verdict in verdicts)
    assert [verdict["allowed"] for verdict in verdicts] == [True] * 5 + [False, True]

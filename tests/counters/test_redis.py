"""What the Redis store keeps, and how it shares calls."""

import asyncio
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import Redis
from redis.crc import key_slot

from tests.support.checks import COUNTING_ALGORITHMS, check, left, limit, operation, submit
from tests.support.processes import wait_until
from tests.support.redis_groups import CHECK_COMMANDS, SLOT_COMMANDS
from tidegate._core.verdict import verdict_of
from tidegate._counters.redis.thread_channel import BlockingWaiter

PAIR = limit(1_000), limit(100_000, id="b", scope="tenant", algorithm="fixed")

SLOTS = limit(8, 0, id="key.concurrent", algorithm="concurrent")


def test_names_values_and_expiry_are_the_stored_format(redis, opener, clock):
    store, start = opener(redis.url), clock()
    check(store, *PAIR, namespace="w:p:live", cost=3)
    clock.advance(1_000)
    check(store, *PAIR, namespace="w:p:live", cost=2)
    check(store, *PAIR, namespace="shop", key="a b}", tenant=None)
    sliding = b"tg:{w:p:live:t:t}:k:k:a:60000:s"
    assert sorted(redis.call("KEYS", "*")) == [
        b"tg:{shop:k:a%20b%7D}:a:60000:s",
        b"tg:{w:p:live:t:t}:b:60000:f",
        sliding,
    ]

    def entry(expiry, units):
        return expiry.to_bytes(6, "little") + struct.pack("<I", units)

    newest, older = entry(start + 61_000, 2), entry(start + 60_000, 3)
    assert redis.call("GET", sliding) == struct.pack("<BI", 1, 5) + newest + older
    assert redis.call("PEXPIRETIME", sliding) == start + 62_000


@pytest.mark.parametrize("tenant", [None, "", "{a}", "}{"])
def test_one_check_is_one_cluster_slot(redis, opener, tenant):
    check(opener(redis.url), *PAIR, limit(1, id="c"), tenant=tenant, key="{x}")
    assert len({key_slot(name) for name in redis.call("KEYS", "*")}) == 1


def test_peeks_and_denials_write_nothing(redis, opener):
    store = opener(redis.url)
    assert check(store, *PAIR, cost=0) and not check(store, *PAIR, limit(1, id="c"), cost=2)
    assert redis.call("DBSIZE") == 0


def test_the_fullest_counter_with_the_longest_name_is_under_1_kb(redis, opener, clock):
    store, longest = opener(redis.url), limit(10**9, 2_678_400_000, id="i" * 64)
    for _ in range(130):
        clock.advance(longest.window_ms // 120 - 1)
        check(
            store, longest, namespace=f"{'w' * 36}:{'p' * 36}:live", tenant="t" * 48, key="k" * 48
        )
    (name,) = redis.call("KEYS", "*")
    assert redis.call("STRLEN", name) == 615
    assert redis.call("MEMORY USAGE", name) < 1024


async def test_concurrent_checks_share_calls_of_at_most_512_counters(redis, opener):
    store = opener(redis.url)
    verdicts = await asyncio.gather(*(submit(store, *PAIR) for _ in range(1_024)))
    assert [left(verdict)[0] for verdict in verdicts] == [*range(999, -1, -1), *[0] * 24]
    assert redis.script_calls() == 4
    stats = redis.call("INFO", "commandstats")
    assert [stats[f"cmdstat_{name}"]["calls"] for name in ("mget", "set", "setrange")] == [4, 2, 6]
    await store.aclose()


def test_threads_that_wait_share_the_next_call(redis, opener):
    store = opener(redis.url, timeout=60)
    check(store, *PAIR)
    redis.freeze()
    with ThreadPoolExecutor(20) as pool:
        futures = [pool.submit(check, store, *PAIR) for _ in range(20)]
        wait_until(lambda: store._threads._waiting == 19)
        redis.thaw()
    assert sorted(left(future.result())[0] for future in futures) == list(range(979, 999))
    assert redis.script_calls() <= 3


async def test_a_cancelled_check_does_not_disturb_its_batch(redis, opener):
    store = opener(redis.url)
    await submit(store, *PAIR)
    redis.freeze()
    futures = [submit(store, *PAIR) for _ in range(5)]
    futures[0].cancel()  # Not yet sent, so never charged.
    await asyncio.sleep(0)
    futures[2].cancel()
    redis.thaw()
    assert [left(await futures[n])[0] for n in (1, 3, 4)] == [998, 996, 995]
    await store.aclose()


@pytest.mark.parametrize("mishap", [None, "cancelled", "script flushed", "more arrive"])
async def test_checks_packed_behind_a_call_keep_their_order_and_count_once(redis, opener, mishap):
    store = opener(redis.url, timeout=60)
    await submit(store, *PAIR)
    if mishap == "script flushed":
        redis.call("SCRIPT FLUSH")
    calls, futures = redis.script_calls(), []
    redis.freeze()
    for count in (3, 40):  # The first are sent, and the next are packed.
        futures += [submit(store, *PAIR) for _ in range(count)]
        await asyncio.sleep(0)
    assert store._loops[asyncio.get_running_loop()]._packed.queue_length == 40
    if mishap == "more arrive":
        futures += [submit(store, *PAIR) for _ in range(5)]
    if mishap == "cancelled":
        futures.pop(10).cancel()
    redis.thaw()
    remaining = [left(verdict)[0] for verdict in await asyncio.gather(*futures)]
    if mishap != "script flushed":
        assert redis.script_calls() - calls == 2
    remaining.append(left(await submit(store, *PAIR))[0])
    assert remaining == [*range(998, 998 - len(remaining), -1)]
    await store.aclose()


async def test_a_burst_is_not_an_outage(redis, opener):
    store = opener(redis.url, timeout=0.5)
    verdicts = await asyncio.gather(*(submit(store, limit(20_000)) for _ in range(30_000)))
    assert all(verdict.metered for verdict in verdicts)
    assert sum(map(bool, verdicts)) == 20_000
    await store.aclose()


async def test_a_blocked_event_loop_is_not_an_outage(redis, opener):
    store = opener(redis.url, timeout=1)
    future = submit(store, *PAIR)
    await asyncio.sleep(0)
    time.sleep(1.5)  # The application hogs the loop for longer than the time-out.
    assert (await future).metered
    await store.aclose()


def test_a_flushed_script_is_sent_again_and_counts_once(redis, opener, channel):
    store = opener(redis.url, channel)
    check(store, *PAIR)
    redis.call("SCRIPT FLUSH")
    verdict = check(store, *PAIR)
    assert verdict.metered and left(verdict)[0] == 998


def test_an_idle_connection_that_redis_closed_is_not_an_outage(redis, opener, channel):
    store = opener(redis.url, channel)
    check(store, *PAIR)
    assert redis.call("CLIENT", "KILL", "TYPE", "normal") >= 1
    assert left(check(store, *PAIR))[0] == 998


@pytest.mark.parametrize(("policy", "warnings"), [("noeviction", 0), ("volatile-lru", 1)])
def test_an_evicting_redis_is_warned_about(redis, opener, channel, caplog, policy, warnings):
    redis.call("CONFIG SET", "maxmemory-policy", policy)
    store = opener(redis.url, channel)
    assert check(store, *PAIR).metered and check(store, *PAIR).metered
    assert len(caplog.messages) == caplog.text.count(policy) == warnings


def test_an_acl_user_needs_only_the_documented_commands(redis, opener, channel):
    commands = ["+eval", "+evalsha", "+time", "+mget", "+set", "+setrange", "+select"]
    redis.call("ACL", "SETUSER", "gate", "on", ">p@ss", "~tg:*", *commands)
    store = opener(f"redis://gate:p%40ss@127.0.0.1:{redis.port}/3", channel)
    assert check(store, *PAIR).metered
    assert redis.call("DBSIZE", db=3) == 2


def test_a_key_outlives_its_usage_by_at_most_a_sixtieth(redis, opener, clock):
    store, rng = opener(redis.url), random.Random(3)
    with Redis("127.0.0.1", redis.port) as client:
        for _ in range(600):
            clock.advance(rng.choice([1, 7, 40, 130, 900, -300]))
            verdict = check(store, limit(rng.choice([60, 1_000]), 7_777))
            full_at = verdict.now_ms + verdict.limits[0].reset_after_ms
            assert 0 <= client.pexpiretime("tg:{s:t:t}:k:k:a:7777:s") - full_at <= 130


async def test_a_close_that_the_blocked_loop_has_not_seen_is_not_an_outage(redis, opener):
    store = opener(redis.url)
    await submit(store, *PAIR)
    redis.call("CLIENT", "KILL", "TYPE", "normal")
    assert left(await submit(store, *PAIR))[0] == 998
    await store.aclose()


async def test_connecting_from_a_crowded_application_is_not_an_outage(redis, opener):
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    loop.run_in_executor(None, time.sleep, 2.5)  # The name's look-up queues behind this.
    store = opener(f"redis://localhost:{redis.port}", timeout=1)
    assert (await submit(store, *PAIR)).metered
    await store.aclose()


async def test_closing_lets_waiting_checks_finish(redis, opener):
    store = opener(redis.url)
    futures = [submit(store, limit(1)) for _ in range(5)]
    await store.aclose()
    assert [future.result().allowed for future in futures] == [True] + [False] * 4


def test_an_interrupted_sender_does_not_disturb_its_batch(redis, opener, monkeypatch):
    def interrupt_once():
        monkeypatch.undo()
        raise KeyboardInterrupt

    store, passenger = opener(redis.url), BlockingWaiter()
    check(store, *PAIR)
    store._threads._queue.append((operation(*PAIR), passenger))
    monkeypatch.setattr(store._threads._connection, "read", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        check(store, *PAIR)
    assert left(check(store, *PAIR))[0] == 996
    assert left(verdict_of(passenger.answer))[0] == 998


@pytest.mark.parametrize("algorithm", COUNTING_ALGORITHMS)
def test_the_fullest_wide_counter_with_the_longest_name_is_small(opener, redis, clock, algorithm):
    store, uuid = opener(redis.url), "f" * 36
    largest = limit(10**15 - 1, 2_678_400_000, "i" * 15, algorithm=algorithm, unit="u" * 24)
    subjects = {"namespace": f"{uuid}:{uuid}:live", "tenant": uuid, "key": uuid}
    for _ in range(130):
        clock.advance(2_678_400_000 // 120)
        assert check(store, largest, amounts={"u" * 24: 10**12}, **subjects)
    (name,) = redis.call("KEYS", "*")
    assert redis.call("MEMORY", "USAGE", name) <= (300 if algorithm == "bucket" else 1_250)


def test_a_damaged_shadow_refuses_nobody_and_a_reset_deletes_any_counter(opener, redis):
    store, limits = (
        opener(redis.url, on_failure="closed"),
        (limit(2), limit(1, id="b", shadow=True)),
    )
    check(store, *limits)
    redis.call("SET", "tg:{s:t:t}:k:k:b~shadow:60000:s64", "damaged")
    assert [(v.allowed, v.metered) for v in (check(store, *limits) for _ in range(2))] == [
        (True, True),
        (False, True),
    ]
    assert check(store, *limits, kind="reset").metered
    assert redis.call("KEYS", "*") == [b"tg:{s:t:t}:k:k:a:60000:s:x"]  # Only the reset's mark.


def test_an_open_reservation_is_small_and_an_ended_one_leaves_nothing(opener, redis):
    store, uuid = opener(redis.url), "f" * 36
    limits = limit(600), limit(10**6, id="key-tokens.1m", unit="tokens"), SLOTS
    options = {"namespace": f"{uuid}:{uuid}:live", "tenant": uuid, "key": uuid, "id": "f" * 24}
    check(store, *limits, kind="reserve", amounts={"tokens": 8_000}, lease_ms=1_000, **options)
    held = redis.call("KEYS", "*:r") + redis.call("KEYS", "*:c64")
    assert len(held) == 2 and sum(redis.call("MEMORY", "USAGE", name) for name in held) < 1_000
    assert all(redis.call("PTTL", name) > 0 for name in held)
    check(store, *limits, kind="cancel", **options)
    assert redis.call("KEYS", "*") == []


def test_an_acl_that_forbids_slots_is_named_and_stops_nothing_else(redis, opener, caplog):
    redis.call("ACL", "SETUSER", "old", "on", ">pass", "~tg:*", *CHECK_COMMANDS.split())
    store = opener(f"redis://old:pass@127.0.0.1:{redis.port}")
    assert not check(store, SLOTS, kind="reserve", id="a", lease_ms=1_000).metered
    assert "which the Redis user's ACL forbids" in caplog.text
    for kind in ("reserve", "cancel"):
        assert check(store, limit(1), kind=kind, id="b", lease_ms=1_000).metered
    assert check(store, limit(1)).metered and check(store, limit(1), kind="reset").metered
    redis.call("ACL", "SETUSER", "old", *SLOT_COMMANDS.split())
    assert check(store, SLOTS, kind="reserve", id="a", lease_ms=1_000).metered

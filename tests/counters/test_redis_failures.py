"""Each way that a real Redis fails, under each `on_failure`."""

import asyncio
import threading
from datetime import UTC, datetime

import pytest

from tests.support.checks import check, left, limit, probes, submit
from tests.support.processes import eventually, free_port, wait_until

TWO = limit(2, 3_600_000)


def read_only(redis):
    redis.call("REPLICAOF", "127.0.0.1", redis.port)


FAULTS = {
    "down at boot": (lambda redis: redis.kill(), lambda redis: redis.start()),
    "killed": (lambda redis: redis.kill(), lambda redis: redis.start()),
    "frozen": (lambda redis: redis.freeze(), lambda redis: redis.thaw()),
    "read-only": (read_only, lambda redis: redis.call("REPLICAOF", "NO", "ONE")),
}


def check_and_await_probe(store):
    verdict = check(store, TWO, key="prober")
    wait_until(lambda: not probes())
    return verdict


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("on_failure", "allowed"),
    [("open", [True] * 3), ("closed", [False] * 3), ("local", [True, True, False])],
)
def test_failure_and_recovery(redis, opener, channel, clock, caplog, fault, on_failure, allowed):
    store = opener(redis.url, channel, on_failure, timeout=1 if fault == "frozen" else 10)
    cause, cure = FAULTS[fault]
    if fault != "down at boot":
        assert check(store, TWO, key="early").metered
    cause(redis)

    verdicts = [check(store, TWO) for _ in range(3)]
    assert [(v.allowed, v.metered) for v in verdicts] == [(each, False) for each in allowed]
    if on_failure == "local":
        assert verdicts[2].headers["Retry-After"] == "3600"
    else:
        assert all((v.limits, v.headers, v.denied_by) == ([], {}, None) for v in verdicts)
    lost_at = datetime(2100, 1, 1, tzinfo=UTC)
    assert (store.health().metering, store.health().lost_at) == ("unmetered", lost_at)

    clock.advance(5_000)
    check_and_await_probe(store)
    assert (store.health().metering, store.health().lost_at) == ("unmetered", lost_at)

    cure(redis)
    clock.advance(4_999)
    check_and_await_probe(store)
    assert store.health().metering == "unmetered"
    clock.advance(1)
    assert not check_and_await_probe(store).metered
    assert check(store, TWO, key="late").metered
    assert (store.health().metering, store.health().lost_at) == ("metered", None)
    assert store.health().uncounted_calls == 6
    assert caplog.text.count("Metering is off") == 1


def test_only_the_first_check_waits_for_a_paused_redis(redis, opener, channel):
    store = opener(redis.url, channel, timeout=1)
    twenty = limit(100)
    check(store, twenty)
    redis.freeze()
    assert not any(check(store, twenty).metered for _ in range(20))
    redis.thaw()
    # Only the first was sent, and only once. Redis runs it on waking.
    wait_until(lambda: redis.script_calls() == 2)
    assert left(check(opener(redis.url), twenty, cost=0)) == [98]


async def test_checks_queued_behind_a_failed_call_are_never_sent(redis, opener, clock):
    store = opener(redis.url, timeout=1)
    await submit(store, limit(100))
    redis.freeze()
    first = submit(store, limit(100))
    await asyncio.sleep(0)
    verdicts = await asyncio.gather(first, *(submit(store, limit(100)) for _ in range(600)))
    assert not any(verdict.metered for verdict in verdicts)
    redis.thaw()
    wait_until(lambda: redis.script_calls() == 2)
    assert store.health().uncounted_calls == 601
    clock.advance(5_000)
    check_and_await_probe(store)
    assert left(await submit(store, limit(100))) == [97]
    await store.aclose()


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_check_whose_reply_is_lost_is_not_charged_twice(redis, opener, blocking):
    async def drop_the_scripts_reply(client_in, client_out):
        redis_in, redis_out = await asyncio.open_connection("127.0.0.1", redis.port)
        while request := await client_in.read(65_536):
            redis_out.write(request)
            reply = await redis_in.read(65_536)
            if b"EVAL" in request:
                break
            client_out.write(reply)
        client_out.close()
        redis_out.close()

    direct, port = opener(redis.url), free_port()
    check(direct, limit(100))
    async with await asyncio.start_server(drop_the_scripts_reply, "127.0.0.1", port):
        store = opener(f"redis://127.0.0.1:{port}")
        lost = (
            asyncio.to_thread(check, store, limit(100)) if blocking else submit(store, limit(100))
        )
        assert not (await lost).metered
        await store.aclose()
    assert left(check(direct, limit(100), cost=0)) == [98]


def test_many_checks_start_one_probe(redis, opener, clock):
    store = opener(redis.url, timeout=60)
    redis.kill()
    check(store, TWO)
    redis.start().freeze()
    clock.advance(5_000)
    for _ in range(50):
        check(store, TWO)
    assert len(probes()) == 1
    redis.thaw()
    wait_until(lambda: not probes())


def test_the_warning_repeats_once_a_minute_and_hides_the_password(redis, opener, clock, caplog):
    redis.call("CONFIG SET", "requirepass", "right")
    store = opener(f"redis://:hunter2@127.0.0.1:{redis.port}")
    for _ in range(13):
        check_and_await_probe(store)
        clock.advance(10_000)
    assert caplog.text.count("AuthenticationError") == 3
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("value", [b"\x02" + bytes(14), b"\x01", b"\x01" + bytes(20), b""])
async def test_an_unreadable_counter_affects_only_its_own_checks(redis, opener, caplog, value):
    name, store = "tg:{s:t:t}:k:k:b:60000:s", opener(redis.url)
    redis.call("SET", name, value)
    its_own, other = submit(store, limit(1), limit(1, id="b")), submit(store, limit(1))
    assert not (await its_own).metered
    assert (await other).metered and (await other).allowed
    assert "newer release" in caplog.text and redis.call("GET", name) == value
    await store.aclose()


def test_a_probe_that_cannot_start_is_tried_again(redis, opener, clock, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    store = opener(redis.url)
    redis.kill()
    check(store, TWO)
    redis.start()
    clock.advance(5_000)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert not check(store, TWO).metered
    clock.advance(5_000)
    check_and_await_probe(store)
    assert check(store, TWO).metered


async def test_connections_from_before_an_outage_are_not_used_after_it(redis, opener, clock):
    def newest_client():
        return max(int(client["id"]) for client in redis.call("CLIENT LIST"))

    store = opener(redis.url)
    await submit(store, TWO)
    before = newest_client()
    read_only(redis)
    assert not check(store, TWO).metered
    redis.call("REPLICAOF", "NO", "ONE")
    clock.advance(5_000)
    check_and_await_probe(store)
    assert (await submit(store, TWO)).metered
    await eventually(lambda: all(int(each["id"]) > before for each in redis.call("CLIENT LIST")))
    await store.aclose()


@pytest.mark.parametrize(("on_failure", "passed"), [("open", 4), ("local", 4), ("closed", 0)])
def test_on_a_full_redis_counters_that_exist_still_refuse(
    redis, opener, channel, clock, caplog, on_failure, passed
):
    store, tenant = opener(redis.url, channel, on_failure), limit(5, id="b", scope="tenant")
    check(store, TWO, tenant, key="old")
    redis.call("CONFIG SET", "maxmemory", 1)
    trial = limit(1, id="trial", shadow=True)
    old = [check(store, TWO, trial, key="old") for _ in range(2)]
    assert [(v.allowed, v.metered) for v in old] == [(True, True), (False, True)]
    new = [check(store, TWO, tenant, key=str(n)) for n in range(10)]
    assert [v.metered for v in new if v.allowed] == [False] * passed
    assert check(store, tenant, cost=0).limits[0].remaining == 4 - passed
    assert (redis.call("DBSIZE"), store.health().metering) == (2, "unmetered")
    assert len(caplog.messages) == 1 and "out of memory" in caplog.text

    redis.call("CONFIG SET", "maxmemory", 0)
    assert check(store, TWO, key="late").metered
    clock.advance(5_000)
    check(store, TWO, key="late")
    assert store.health().metering == "metered"

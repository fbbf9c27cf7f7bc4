"""`reserve`, through both gates and on every kind of URL."""

import asyncio
import gc
import subprocess
import sys

import pytest

from tests.counters.test_every_algorithm import server_store
from tests.support.checks import left, probes
from tests.support.processes import eventually, wait_until
from tests.support.redis_groups import cluster
from tidegate import AsyncGate, Gate, TidegateError
from tidegate._counters.opening import open_store
from tidegate._sdk import leases

LIMITS = ["600/month", "1,000 tokens/month", "2 concurrent"]


@pytest.fixture(autouse=True)
def no_keeper_thread(request, monkeypatch):
    """These tests tick the keeper themselves, on their own clock."""
    if "real_time" not in request.node.name:
        monkeypatch.setattr(leases, "in_background", lambda *_: True)


def with_store(gate, store):
    gate._backend.store = store
    return gate


@pytest.fixture(params=["memory", "redis", "server"])
def store(request, clock, tmp_path):
    if request.param == "server":
        with server_store(tmp_path, clock) as store:
            store.failover.time = clock.time
            yield store
    else:
        url = "memory://" if request.param == "memory" else request.getfixturevalue("redis").url
        yield (store := open_store(url, "closed", 30, clock.time))
        store.close()


@pytest.fixture
def gate(store):
    return with_store(Gate(), store)


def remaining(gate):
    return left(Gate.check(gate, LIMITS, key="u", cost=0, amounts={"tokens": 0}))


def reserve(gate, tokens=400, **options):
    return gate.reserve(LIMITS, **{"key": "u", "amounts": {"tokens": tokens}} | options)


def test_a_reservation_is_amended_and_then_ends_once(gate):
    with reserve(gate) as reservation:
        assert reservation and left(reservation.verdict) == [599, 600, 1]
        assert left(reservation.amend({"tokens": 900})) == [599, 100, 1]
        denied = reserve(gate)
        assert not denied and denied.verdict.denied_by == "key-1000-tokens.30d"
        assert (denied.settle({"tokens": 5}), bool(denied.amend({"tokens": 1}))) == (False, False)
        with pytest.raises(TidegateError, match=r"amounts\.tokens"):
            reservation.settle({"tokens": -1})
        assert [reservation.settle({"tokens": 30}), reservation.cancel()] == [True, False]
        assert not reservation.amend({"tokens": 1})
    assert remaining(gate) == [599, 970, 2]
    with pytest.raises(ZeroDivisionError), reserve(gate):
        raise ZeroDivisionError
    assert reserve(gate, cost=5).cancel()
    assert remaining(gate) == [598, 570, 2]


async def test_the_async_gate_is_awaited_or_entered(store):
    gate = with_store(AsyncGate(), store)
    async with reserve(gate) as entered:
        awaited = await asyncio.create_task(reserve(gate, 100))
        assert not await reserve(gate, 1)
        assert left(await entered.amend({"tokens": 50})) == [598, 850, 0]
        assert [await awaited.cancel(), await awaited.settle()] == [True, False]
    assert remaining(gate) == [599, 950, 2]
    await gate.aclose()


async def test_a_cancelled_task_gives_its_slot_back(store):
    gate, is_inside = with_store(AsyncGate(), store), asyncio.Event()

    async def hold():
        async with reserve(gate, 1):
            is_inside.set()
            await asyncio.Future()

    for turns in (1, 2, 3, None):
        is_inside.clear()
        task = asyncio.create_task(hold())
        for _ in range(turns or 0):
            await asyncio.sleep(0)
        if turns is None:
            await is_inside.wait()
        for _ in range(2):  # The second lands while the reservation is being ended.
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])
        assert left(await gate.check(LIMITS[2], key="u", cost=0)) == [2]
    await gate.aclose()


def test_open_reservations_are_renewed_and_a_dropped_one_is_not(gate, clock):
    kept = reserve(gate, lease=3)
    reserve(gate, lease=3)
    gc.collect()
    for slots_left in (0, 0, 1, 1, 1):
        clock.advance(1_000)
        gate._backend.leases.tick()
        assert remaining(gate)[2] == slots_left
    assert kept.settle() and remaining(gate) == [598, 200, 2]


def test_many_reservations_are_renewed_in_few_calls(redis, clock):
    with with_store(Gate(), open_store(redis.url, "closed", 30, clock.time)) as gate:
        held = [gate.reserve("1 concurrent", key=f"u{n}") for n in range(600)]
        clock.advance(20_000)
        redis.call("CONFIG", "RESETSTAT")
        gate._backend.leases.tick()
        assert redis.call("INFO", "commandstats")["cmdstat_evalsha"]["calls"] == 2
        clock.advance(20_000)
        assert not gate.reserve("1 concurrent", key="u599") and held[599].settle()


def test_reservations_are_renewed_on_every_shard_of_a_cluster(tmp_path, clock):
    with cluster(tmp_path) as nodes:
        for url in (nodes.url, nodes.url.replace("+cluster", "").split(",")[0]):
            with with_store(Gate(namespace=url), open_store(url, "closed", 30, clock.time)) as gate:
                held = [reserve(gate, key=f"u{n}") for n in range(12)]
                clock.advance(20_000)
                gate._backend.leases.tick()
                clock.advance(20_000)
                peeks = [gate.check(LIMITS[2], key=f"u{n}", cost=0) for n in range(12)]
                assert [left(each) for each in peeks] == [[1]] * 12
                assert all(each.cancel() for each in held)


@pytest.mark.parametrize(
    ("call", "place"),
    [
        (lambda gate: gate.check(LIMITS, key="u"), "limits.2"),
        (lambda gate: gate.wait(LIMITS, key="u"), "limits.2"),
        (lambda gate: reserve(gate, cost=0), "cost"),
        (lambda gate: reserve(gate, True), "amounts.tokens"),
        *((lambda gate, n=n: reserve(gate, lease=n), "lease") for n in (0, 3_601, True, "5", None)),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(call, place):
    gate = Gate()
    with pytest.raises(TidegateError) as raised:
        call(gate)
    assert list(raised.value.details["fieldErrors"]) == [place]
    assert remaining(gate) == [600, 1_000, 2]


@pytest.mark.parametrize("on_failure", ["open", "closed", "local"])
@pytest.mark.parametrize("failure", ["read-only", "full", "killed"])
def test_a_failure_between_reserve_and_settle(redis, clock, on_failure, failure):
    store = open_store(redis.url, on_failure, 30, clock.time)
    with with_store(Gate(), store) as gate:
        before = reserve(gate)
        if failure == "killed":
            redis.kill()
        elif failure == "full":
            redis.call("CONFIG", "SET", "maxmemory", "1")
        else:
            redis.call("CONFIG", "SET", "min-replicas-to-write", "1")
        during = [reserve(gate, 1) for _ in range(3)]
        allowed = {"open": [True] * 3, "closed": [False] * 3, "local": [True, True, False]}
        assert [bool(each) for each in during] == allowed[on_failure]
        assert not any(each.verdict.metered for each in during)
        assert bool(during[0].amend({"tokens": 2})) == (on_failure != "closed")
        assert not any([each.cancel() for each in during])  # noqa: C419
        assert bool(reserve(gate, 1).verdict) == (on_failure != "closed")
        assert bool(before.amend({"tokens": 500})) == (on_failure != "closed" or failure == "full")
        assert before.settle({"tokens": 30}) == (failure == "full")
        if failure == "read-only":  # The settle that was missed is sent once the store is back.
            redis.call("CONFIG", "SET", "min-replicas-to-write", "0")
            store.probe()
            gate._backend.leases.tick()
            assert remaining(gate) == [599, 970, 2]
    wait_until(lambda: not probes())


HOLDER = """
import sys, tidegate
gate = tidegate.Gate(sys.argv[1], timeout=30)
held = [gate.reserve("2 concurrent", key="u", lease=3) for _ in range(2)]
print(all(held), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
async def test_in_real_time_a_thread_renews_until_its_process_is_killed(redis):
    command = [sys.executable, "-c", HOLDER, redis.url]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
        Gate(redis.url, timeout=30) as gate,
    ):
        assert holder.stdout.readline() == b"True\n"
        (name,) = redis.call("KEYS", "*:c64")

        def lease_ends():
            return redis.call("ZRANGE", name, 0, -1, "WITHSCORES")

        first = lease_ends()
        await eventually(lambda: lease_ends() not in (first, []))
        holder.kill()
        await eventually(lambda: left(gate.check("2 concurrent", key="u", cost=0)) == [2])


RACER = """
import sys
from concurrent.futures import ThreadPoolExecutor
import redis, tidegate

gate = tidegate.Gate(sys.argv[1], timeout=30, on_failure="closed")
witness = redis.from_url(sys.argv[1])

def work(_):
    limits = ["2 concurrent", "3,000 tokens/month"]
    with gate.reserve(limits, key="u", amounts={"tokens": 60}) as reservation:
        if not reservation:
            return 0
        at_once = witness.incr("working")
        witness.decr("working")
        assert at_once <= 2
        reservation.settle({"tokens": 40})
        return 40

with ThreadPoolExecutor(3) as threads:
    print(sum(threads.map(work, range(200))))
"""


def test_racing_processes_never_pass_the_slots_or_the_tokens(redis):
    command = [sys.executable, "-c", RACER, redis.url]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    used = sum(int(racer.communicate(timeout=120)[0]) for racer in racers)
    with Gate(redis.url, timeout=30) as gate:
        limits = ["2 concurrent", "3,000 tokens/month"]
        assert left(gate.check(limits, key="u", cost=0, amounts={"tokens": 0})) == [2, 3_000 - used]
    assert 0 < used <= 3_000


@pytest.mark.parametrize(("on_failure", "after"), [("open", [599, 970]), ("closed", [600, 1_000])])
def test_a_reserve_that_redis_applies_too_late_is_ended(redis, clock, on_failure, after):
    store = open_store(redis.url, on_failure, 1, clock.time)
    with with_store(Gate(), store) as gate, Gate(redis.url, timeout=30) as witness:
        witness._backend.store.failover.time = clock.time
        assert reserve(gate).cancel()
        redis.freeze()
        late = reserve(gate)
        late.settle({"tokens": 30})
        reserve(gate).settle()
        assert len(gate._backend.leases._unsent) == 1  # The second never left this process.
        redis.thaw()
        wait_until(lambda: remaining(witness) == [599, 600, 1])
        store.probe()
        gate._backend.leases.tick()
        assert remaining(witness) == [*after, 2]


def test_a_mistyped_unit_is_logged(caplog):
    with reserve(Gate()) as reservation:
        reservation.amend({"tokens": 1})
        assert not caplog.text
        reservation.settle({"tokns": 1})
    assert "'tokns'" in caplog.text

import zlib

import pytest

from tests.support.checks import check, left, limit
from tidegate import TidegateError
from tidegate._counters.failover import Failover
from tidegate._counters.memory import MemoryStore
from tidegate._counters.saved import load_counters, save_counters


@pytest.fixture
def memory(clock):
    return lambda capacity=10_000, on_failure="open": MemoryStore(
        Failover(on_failure, clock.time), capacity, clock
    )


def test_checks_free_expired_counters_and_keep_live_ones(memory, clock):
    store = memory()
    for n in range(500):
        check(store, limit(5, 1_000), key=str(n))
    clock.advance(900)
    check(store, limit(5, 1_000), key="0")
    clock.advance(100)
    for _ in range(20):
        check(store, limit(5), cost=0)
    assert [name[2] for name in store.snapshot()] == ["0"]
    clock.advance(1_000)
    assert store.count_live() == 0


@pytest.mark.parametrize(
    ("on_failure", "allowed"),
    [("open", [True, True]), ("closed", [False, False]), ("local", [True, False])],
)
def test_a_full_store_says_so_and_evicts_nothing(memory, clock, caplog, on_failure, allowed):
    store = memory(10, on_failure)
    for n in range(10):
        check(store, limit(1), key=str(n))
    extra = [check(store, limit(1), key="extra") for _ in range(2)]
    assert [(v.allowed, v.metered) for v in extra] == [(each, False) for each in allowed]
    assert (store.health().metering, store.health().uncounted_calls) == ("unmetered", 2)
    assert len(caplog.messages) == 1 and "full, at 10 counters" in caplog.text
    assert all(check(store, limit(1), key=str(n)).denied_by == "a" for n in range(10))

    clock.advance(60_000)
    assert check(store, limit(1), key="extra").metered
    assert (store.health().metering, store.health().lost_at) == ("metered", None)


@pytest.mark.parametrize(("on_failure", "passed"), [("open", 4), ("local", 4), ("closed", 0)])
def test_a_full_store_still_holds_new_keys_to_their_tenants_limit(memory, on_failure, passed):
    store, tenant = memory(1, on_failure), limit(5, id="b", scope="tenant")
    check(store, tenant)
    assert sum(check(store, tenant, limit(5), key=str(n)).allowed for n in range(100)) == passed
    assert left(check(store, tenant, cost=0)) == [4 - passed]


def test_saved_counters_come_back_whole(memory, clock, tmp_path):
    before, after, path = memory(), memory(), tmp_path / "counters.bin"
    check(before, limit(1, 1_000, id="brief"))
    for n in range(2_000):
        clock.advance(1)
        check(before, limit(9), limit(10**9, id="b", scope="tenant"), key=str(n % 600))
    save_counters(before, path)
    load_counters(after, path)
    assert after.count_live() == 601
    assert after.snapshot() == before.snapshot()
    clock.advance(60_000)
    assert after.count_live() == 0


def test_any_damage_sets_the_file_aside(memory, tmp_path, caplog):
    store, path = memory(), tmp_path / "counters.bin"
    check(store, limit(5))
    save_counters(store, path)
    whole = path.read_bytes()
    cut = [whole[:size] for size in range(len(whole))]
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in cut + flipped:
        path.write_bytes(damaged)
        caplog.clear()
        restarted = memory()
        load_counters(restarted, path)
        (aside,) = tmp_path.iterdir()
        assert (aside.read_bytes(), restarted.count_live()) == (damaged, 0)
        assert "damaged" in caplog.text and aside.name in caplog.text
        aside.unlink()


def test_a_file_from_a_newer_release_is_refused_and_left(memory, tmp_path):
    path, content = tmp_path / "counters.bin", b"TGCOUNT\x03"
    path.write_bytes(content + zlib.crc32(content).to_bytes(4))
    with pytest.raises(TidegateError, match="newer release"):
        load_counters(memory(), path)
    assert path.exists()


def test_a_shadow_that_a_full_store_has_no_room_for_refuses_nobody(clock):
    store = MemoryStore(Failover("closed", clock.time), capacity=1, clock=clock)
    limits = limit(3), limit(1, id="trial", shadow=True)
    assert check(store, limits[0])
    verdicts = [check(store, *limits) for _ in range(3)]
    assert [(v.allowed, v.metered) for v in verdicts] == [(True, False)] * 2 + [(False, True)]


def test_a_counter_that_was_reset_is_neither_saved_nor_kept(tmp_path, clock):
    store, restored = [MemoryStore(Failover("closed", clock.time), clock=clock) for _ in range(2)]
    for options in ({}, {"kind": "reset"}, {}, {"kind": "reset"}, {"key": "other"}):
        check(store, limit(3), **options)
    save_counters(store, tmp_path / "counters.bin")
    load_counters(restored, tmp_path / "counters.bin")
    assert restored.count_live() == 2  # The other key's counter, and the reset's mark.
    clock.advance(61_000)
    assert store.count_live() == 0


def test_reservations_are_bounded_like_counters_and_expire_by_themselves(clock):
    store = MemoryStore(Failover("closed", clock.time), capacity=5, clock=clock)

    def reserve(number):
        return check(store, limit(9_999), kind="reserve", id=f"r{number}", lease_ms=1_000)

    for number in range(50):
        assert reserve(number) and check(store, limit(9_999), kind="settle", id=f"r{number}")
    assert [reserve(number).metered for number in range(50, 56)] == [True] * 4 + [False] * 2
    clock.advance(3_601_000)
    assert store.count_live() == 0 and not store._due

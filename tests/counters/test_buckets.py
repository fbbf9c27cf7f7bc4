"""What only a token bucket promises."""

import pytest

from tests.support.checks import check, left, limit
from tidegate._core.bounds import MAX_TOTAL


def bucket(size, window_ms, burst=None, **fields):
    return limit(size, window_ms, algorithm="bucket", burst=burst, **fields)


@pytest.fixture
def channel():
    return "thread"


def test_it_starts_with_its_burst_and_refills_evenly(store, clock):
    ten = bucket(10, 1_000, burst=50)
    first = check(store, ten, cost=50)
    assert (left(first), first.limits[0].reset_after_ms) == ([0], 5_000)
    assert (first.headers["X-RateLimit-Limit"], first.headers["RateLimit-Policy"]) == (
        "50",
        '"a";q=10;w=1',
    )
    assert check(store, ten).retry_after_ms == 100
    clock.advance(250)
    assert left(check(store, ten, cost=2)) == [0]
    assert check(store, ten).retry_after_ms == 50
    clock.advance(3_600_000)
    assert left(check(store, ten, cost=0)) == [50]


@pytest.mark.parametrize(("size", "burst", "passes"), [(1, 1, 11), (3, 2, 32), (7, 5, 75)])
def test_no_fraction_is_lost_however_often_it_is_called(store, clock, size, burst, passes):
    passed = 0
    for _ in range(1_001):
        passed += check(store, bucket(size, 1_000, burst)).allowed
        clock.advance(10)
    assert passed == passes


def test_a_burst_that_takes_ages_to_refill_stays_spent(store, clock):
    slow = bucket(1, 2_678_400_000, burst=10**15 - 1, unit="bytes")
    verdict = check(store, slow, amounts={"bytes": 10**15 - 1})
    assert verdict and clock() + verdict.limits[0].reset_after_ms == MAX_TOTAL
    clock.advance(2_678_399_999)
    assert check(store, slow, amounts={"bytes": 1}).retry_after_ms == 1

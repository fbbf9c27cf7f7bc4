"""The counting contract, as short timelines. `test_every_algorithm.py` has the rest of it."""

import pytest

from tests.support.checks import check, left, limit


def passes(store, count, *limits, **options):
    return sum(check(store, *limits, **options).allowed for _ in range(count))


def test_a_burst_before_a_boundary_is_not_followed_by_another(store, clock):
    hundred = limit(100, 2_000)
    clock.advance(1_990)
    admitted = []
    for _ in range(250):
        while check(store, hundred):
            admitted.append(clock())
        clock.advance(20)
    assert len(admitted) == 300
    assert all(
        later - first >= 2_000 for first, later in zip(admitted, admitted[100:], strict=False)
    )


def test_a_denial_by_the_key_costs_the_tenant_nothing(store):
    limits = limit(1), limit(3, id="b", scope="tenant")
    assert passes(store, 5, *limits, key="A") == 1
    verdict = check(store, *limits, key="B")
    assert verdict and left(verdict) == [0, 1]


def test_eight_limits_are_charged_all_or_not_at_all(store):
    limits = [limit(10 - n, id=f"n{n}") for n in range(8)]
    assert left(check(store, *limits, cost=2)) == [8, 7, 6, 5, 4, 3, 2, 1]
    verdict = check(store, *limits, cost=2)
    assert [state.allowed for state in verdict.limits] == [True] * 7 + [False]
    assert left(verdict) == left(check(store, *limits, cost=0)) == [8, 7, 6, 5, 4, 3, 2, 1]


def test_a_cost_that_does_not_fit_leaves_the_rest(store):
    verdicts = [check(store, limit(10), cost=cost) for cost in (8, 5, 2)]
    assert [(v.allowed, *left(v)) for v in verdicts] == [(True, 2), (False, 2), (True, 0)]


def test_a_cost_above_the_size_spends_nothing_and_offers_no_wait(store):
    full = limit(100, id="full")
    check(store, full, cost=100)
    verdict = check(store, full, limit(10), cost=100)
    assert (verdict.allowed, verdict.denied_by, verdict.retry_after_ms) == (False, "a", None)
    assert left(check(store, limit(10), cost=0)) == [10]


def test_changing_the_size_keeps_usage(store):
    assert passes(store, 50, limit(10, 3_600_000)) == 10
    assert passes(store, 50, limit(20, 3_600_000)) == 10
    assert left(check(store, limit(5, 3_600_000))) == [0]


@pytest.mark.parametrize("algorithm", ["sliding", "fixed"])
def test_the_wait_is_exact(store, clock, algorithm):
    ten = limit(10, algorithm=algorithm)
    for _ in range(5):
        clock.advance(1_234)
        check(store, ten, cost=2)
    wait = check(store, ten, cost=5).retry_after_ms
    assert wait == {"sliding": 60_000 - 2 * 1_234, "fixed": 60_000 - 5 * 1_234}[algorithm]
    clock.advance(wait - 1)
    assert check(store, ten, cost=5).retry_after_ms == 1
    clock.advance(1)
    assert check(store, ten, cost=5)


def test_denied_by_is_the_limit_with_the_longest_wait(store):
    limits = limit(1, 1_000), limit(1, 9_000, id="long"), limit(1, 5_000, id="c")
    check(store, *limits)
    verdict = check(store, *limits)
    assert (verdict.denied_by, verdict.retry_after_ms) == ("long", 9_000)


def test_a_peek_spends_nothing_and_ignores_a_limits_own_cost(store):
    costly = limit(4, cost=3)
    fresh = check(store, costly, cost=0)
    assert fresh and (fresh.limits[0].remaining, fresh.limits[0].reset_after_ms) == (4, 0)
    assert left(check(store, costly, limit(9, id="b"), cost=2)) == [1, 7]
    assert check(store, costly, cost=0)
    assert not check(store, costly)


def test_a_limit_without_its_subject_is_skipped(store, clock):
    limits = limit(1), limit(5, id="b", scope="tenant")
    verdict = check(store, *limits, key=None)
    assert (verdict.skipped, left(verdict)) == (["a"], [4])
    nobody = check(store, *limits, key=None, tenant=None)
    assert (nobody.allowed, nobody.metered, nobody.now_ms) == (True, True, clock())
    assert (nobody.skipped, nobody.limits, nobody.headers) == (["a", "b"], [], {})


@pytest.mark.parametrize("algorithm", ["sliding", "fixed"])
def test_a_clock_that_steps_back_frees_nothing(store, clock, algorithm):
    two = limit(2, 1_000, algorithm=algorithm)
    check(store, two)
    clock.advance(-5_000)
    assert check(store, two)
    assert check(store, two).retry_after_ms == 6_000


def test_the_largest_numbers_are_exact(store, clock):
    largest = limit(1_000_000_000, 2_678_400_000)
    check(store, largest, cost=1_000)
    clock.advance(2_678_399_999)
    state = check(store, largest, cost=999).limits[0]
    assert (state.remaining, state.reset_after_ms) == (999_998_001, 2_678_400_000)


def test_everything_in_a_counters_name_keeps_it_apart(store):
    awkward = [
        "",
        ":",
        "k",
        "a:k:b",
        "a",
        "b",
        "{a}",
        "}",
        "%7D",
        "é",
        "\ud800",
        "é" * 40,
        "é" * 41,
    ]
    counters = [
        *({"key": key, "tenant": tenant} for key in awkward for tenant in [None, *awkward]),
        {"namespace": "other"},
    ]
    assert all(check(store, limit(1), **counter) for counter in counters)
    assert not any(check(store, limit(1), **counter) for counter in counters)
    for other in (
        limit(1, id="b"),
        limit(1, 61_000),
        limit(1, algorithm="fixed"),
        limit(1, scope="tenant"),
    ):
        assert check(store, other, key="a", tenant="a")

"""The contract that every algorithm keeps, with and without a unit, on every kind of store."""

import uuid
from contextlib import closing, contextmanager

import pytest
from anyio.from_thread import start_blocking_portal

from tests.support.checks import COUNTING_ALGORITHMS, DAY, check, left, limit, operation
from tests.support.clock import Clock
from tests.support.node import Node
from tests.support.redis_groups import sentinels
from tests.support.redis_server import Tls
from tidegate import Gate
from tidegate._core.verdict import verdict_of
from tidegate._counters.opening import open_store

MINUTE, LARGEST = 60_000, 10**15 - 1


@pytest.fixture(scope="module")
def clock():
    return Clock()


@contextmanager
def server_store(folder, clock):
    node = Node(folder, clock.time)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(node):
        names = {"secret_key": node.workspace.secret_key, "project_id": node.workspace.project_id}
        with Gate(node.url, timeout=30, **names) as gate:
            yield gate._backend.store


@pytest.fixture(scope="module", params=["memory", "redis", "cluster", "sentinel", "server"])
def store(request, tmp_path_factory, clock):
    def opened(url):
        return closing(open_store(url, "closed", 30, clock.time))

    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "server":
        with server_store(folder, clock) as store:
            yield store
    elif request.param == "sentinel":
        with sentinels(folder, Tls(folder)) as group, opened(group.url) as store:
            yield store
    else:
        is_local = request.param == "memory"
        url = "memory://" if is_local else request.getfixturevalue(f"shared_{request.param}").url
        with opened(url) as store:
            yield store


class Subject:
    """Checks limits of one algorithm and unit, in a namespace of its own."""

    def __init__(self, store, algorithm, unit):
        self.store, self.algorithm, self.unit = store, algorithm, unit
        self.namespace = uuid.uuid4().hex
        self.window_ms = DAY if algorithm == "calendar" else MINUTE

    def limit(self, size, window_ms=MINUTE, **fields):
        return limit(size, window_ms, **{"algorithm": self.algorithm, "unit": self.unit} | fields)

    def check(self, *limits, **options):
        verdict = check(self.store, *limits, namespace=self.namespace, **options)
        assert verdict.metered
        return verdict

    def spend(self, amount, *limits, **options):
        given = {"amounts": {self.unit: amount}} if self.unit else {"cost": amount}
        return self.check(*limits, **given | options)

    def left(self, *limits):
        return left(self.check(*limits, cost=0, amounts={"tokens": 0}))

    def run(self, kind, holder, *limits, tokens=None, **options):
        """Runs an operation on the reservation with this number, and returns its result."""
        options |= {"id": f"{holder:024x}", "amounts": {} if tokens is None else {"tokens": tokens}}
        options.setdefault("lease_ms", 10_000)
        result = self.store.run(operation(*limits, kind=kind, namespace=self.namespace, **options))
        assert result.metered
        return result

    def applies(self, *arguments, **options):
        return self.run(*arguments, **options).adjustment is not None


@pytest.fixture(params=COUNTING_ALGORITHMS)
def algorithm(request, clock):
    clock.advance(-clock() % (DAY if request.param == "calendar" else MINUTE))
    return request.param


@pytest.fixture(params=[None, "tokens"])
def each(request, store, algorithm):
    return Subject(store, algorithm, request.param)


@pytest.fixture
def tokens(store, algorithm):
    return Subject(store, algorithm, "tokens")


def test_it_admits_its_size_and_a_denial_costs_nothing(each):
    ten, other = each.limit(10), each.limit(100, id="b", scope="tenant")
    verdicts = [each.spend(amount, ten, other) for amount in (8, 5, 2, 1)]
    assert [(v.allowed, *left(v)) for v in verdicts] == [
        (True, 2, 92),
        (False, 2, 92),
        (True, 0, 90),
        (False, 0, 90),
    ]


def test_the_wait_is_exact_and_everything_comes_back(each, clock):
    seven = each.limit(7)
    for amount in (3, 4):
        clock.advance(1_234)
        assert each.spend(amount, seven)
    clock.advance(each.spend(5, seven).retry_after_ms - 1)
    assert each.spend(5, seven).retry_after_ms == 1
    clock.advance(1)
    clock.advance(each.spend(5, seven).limits[0].reset_after_ms - 1)
    assert each.left(seven) < [7]
    clock.advance(1)
    assert each.left(seven) == [7]


def test_more_than_it_can_ever_admit_has_no_wait(each):
    verdict = each.spend(11, each.limit(10))
    assert (verdict.allowed, verdict.denied_by, verdict.retry_after_ms) == (False, "a", None)
    assert left(verdict) == [10]


def test_a_new_size_keeps_usage(each):
    assert each.spend(8, each.limit(10))
    assert each.left(each.limit(20)) == [12]
    assert each.left(each.limit(5)) == [0]


def test_a_clock_that_steps_back_frees_nothing(each, clock):
    two = each.limit(2, 1_000)
    assert each.spend(1, two)
    clock.advance(-5_000)
    assert each.spend(1, two)
    assert each.spend(1, two).retry_after_ms > 5_000
    clock.advance(5_000)


def test_a_reset_forgets_only_the_limits_and_subject_that_it_names(each):
    named, other = each.limit(5), each.limit(5, id="b")
    for key in ("k", "neighbour"):
        each.spend(5, named, other, key=key)
    each.check(named, kind="reset")
    assert each.left(named, other) == [5, 0]
    assert not each.spend(1, named, key="neighbour")
    assert left(each.spend(2, named)) == each.left(named) == [3]


def test_a_shadow_is_charged_as_if_it_were_enforced_and_never_refuses(each):
    enforced, shadow = each.limit(10), each.limit(5, id="trial", shadow=True)
    verdicts = [each.spend(amount, enforced, shadow) for amount in (4, 2, 1, 4)]
    assert [(v.allowed, v.shadow_denied_by, left(v)) for v in verdicts] == [
        (True, [], [6, 1]),
        (True, ["trial"], [4, 1]),
        (True, [], [3, 0]),
        (False, ["trial"], [3, 0]),
    ]
    assert [state.allowed for state in verdicts[1].limits] == [True, False]
    assert (verdicts[1].denied_by, verdicts[1].retry_after_ms) == (None, None)
    assert verdicts[3].denied_by == "a"
    assert not any("trial" in text for verdict in verdicts for text in verdict.headers.values())


def test_a_shadow_is_not_charged_for_a_denied_check(each):
    shadow = each.limit(5, id="trial", shadow=True)
    assert not each.spend(2, each.limit(1), shadow)
    alone = each.spend(6, shadow)
    assert (alone.allowed, alone.shadow_denied_by, alone.headers) == (True, ["trial"], {})
    assert left(alone) == [5]


def test_a_shadow_and_another_unit_count_apart_under_one_id(each):
    assert each.spend(1, each.limit(1))
    assert not each.spend(1, each.limit(1, shadow=True)).shadow_denied_by
    assert each.check(each.limit(1, unit="pages"), amounts={"pages": 1})


def test_an_amount_of_0_charges_nothing_and_needs_room_for_1(tokens):
    limits = tokens.limit(5), tokens.limit(9, id="requests", unit=None)
    assert [left(tokens.spend(amount, *limits)) for amount in (0, 5)] == [[5, 8], [0, 7]]
    assert tokens.spend(0, *limits).denied_by == "a"


def test_a_peek_tests_the_amounts_and_charges_nothing(tokens):
    five = tokens.limit(5)
    assert [tokens.spend(amount, five, cost=0).allowed for amount in (5, 5, 6)] == [
        True,
        True,
        False,
    ]


def test_a_limit_whose_unit_has_no_amount_is_skipped(tokens):
    limits = tokens.limit(1), tokens.limit(9, id="pages", unit="pages")
    verdict = tokens.check(*limits, amounts={"pages": 2, "other": 50})
    assert (verdict.allowed, verdict.skipped, left(verdict)) == (True, ["a"], [7])
    assert tokens.check(*limits).skipped == ["a", "pages"]


def test_the_largest_amounts_are_exact(tokens):
    largest = tokens.limit(LARGEST, 2_678_400_000)
    assert left(tokens.spend(LARGEST - 2, largest)) == [2]
    assert not tokens.spend(3, largest)
    assert left(tokens.spend(2, largest)) == [0]


def test_32_limits_are_charged_all_or_not_at_all(tokens):
    amounts = {"a": 1, "b": 2, "c": 3}
    limits = [
        tokens.limit(12 - n, id=f"{unit or 'x'}{n}", unit=unit)
        for unit in (None, *amounts)
        for n in range(8)
    ]
    after = [12 - n - amount for amount in (1, 1, 2, 3) for n in range(8)]
    assert left(tokens.check(*limits, amounts=amounts)) == after
    verdict = tokens.check(*limits, amounts=amounts)
    assert (verdict.denied_by, left(verdict)) == ("c7", after)


def test_a_settle_replaces_the_estimate_and_nothing_lingers(tokens):
    limits = tokens.limit(10_000), tokens.limit(99, id="requests", unit=None)
    for holder in range(7):
        assert tokens.applies("reserve", holder, *limits, tokens=8_000)
        assert not tokens.applies("reserve", 99, *limits, tokens=8_000)
        assert tokens.applies("settle", holder, *limits, tokens=300)
    assert tokens.left(*limits) == [7_900, 92]


def test_a_cancel_gives_back_everything_and_only_the_first_ending_counts(each):
    limits = each.limit(10), limit(1, 0, id="slots", algorithm="concurrent")
    each.spend(1, limits[0])
    assert each.applies("reserve", 1, *limits, cost=4, tokens=4)
    assert each.left(*limits) == [5, 0]
    endings = [each.applies(kind, 1, *limits, tokens=9) for kind in ("cancel", "cancel", "settle")]
    assert endings == [True, False, False]
    assert not each.run("amend", 1, *limits, tokens=9).allowed
    assert each.left(*limits) == [9, 1]


def test_an_amend_is_tested_and_may_add_a_unit_that_was_skipped(tokens):
    hundred = tokens.limit(100)
    assert verdict_of(tokens.run("reserve", 1, hundred)).skipped == ["a"]
    tokens.spend(30, hundred)
    amends = [verdict_of(tokens.run("amend", 1, hundred, tokens=n)) for n in (50, 71, 70, 10, 101)]
    assert [(v.allowed, *left(v)) for v in amends] == [
        (True, 20),
        (False, 20),
        (True, 0),
        (True, 60),
        (False, 60),
    ]
    assert (amends[1].retry_after_ms > 0, amends[4].retry_after_ms) == (True, None)


def test_an_amount_above_its_estimate_is_charged_past_the_limit(tokens, clock):
    hundred = tokens.limit(100)
    tokens.run("reserve", 1, hundred, tokens=10)
    assert tokens.applies("settle", 1, hundred, tokens=250)
    wait = tokens.spend(1, hundred).retry_after_ms
    assert wait == (90_600 if tokens.algorithm == "bucket" else tokens.window_ms)
    clock.advance(wait)
    assert tokens.spend(1, hundred)


def test_a_refund_makes_no_room_in_a_later_window(tokens, clock):
    hundred = tokens.limit(100)
    clock.advance(tokens.window_ms - 1)
    tokens.run("reserve", 1, hundred, tokens=60)
    clock.advance(1 if tokens.algorithm in ("fixed", "calendar") else MINUTE)
    tokens.spend(100, hundred)
    assert tokens.applies("cancel", 1, hundred)
    assert tokens.left(hundred) == [0]


def test_a_reservation_from_before_a_reset_refunds_nothing(each):
    limits = each.limit(10), limit(5, 0, id="slots", algorithm="concurrent")
    each.run("reserve", 1, *limits, cost=4, tokens=4)
    each.check(*limits, kind="reset")
    each.run("reserve", 2, *limits, cost=3, tokens=3)
    assert each.left(*limits) == [7, 3]
    each.run("cancel", 1, *limits)
    assert each.left(*limits) == [7, 4]
    each.run("cancel", 2, *limits)
    assert each.left(*limits) == [10, 5]


def test_slots_come_back_when_a_lease_ends_and_amounts_can_be_settled_for_an_hour(tokens, clock):
    limits = tokens.limit(100, 2_678_400_000), limit(2, 0, id="slots", algorithm="concurrent")
    for holder in (1, 2):
        assert tokens.applies("reserve", holder, *limits, tokens=40)
    denial = verdict_of(tokens.run("reserve", 3, *limits, tokens=1))
    assert (denial.denied_by, denial.retry_after_ms, denial.limits[1].window_ms) == (
        "slots",
        1_000,
        0,
    )
    assert denial.headers["RateLimit-Policy"].endswith('"slots";q=2;qu="concurrent-requests"')
    clock.advance(9_999)
    assert tokens.applies("renew", 2, *limits) and tokens.left(*limits) == [20, 0]
    clock.advance(1)
    assert not tokens.applies("renew", 1, *limits) and tokens.left(*limits) == [20, 1]
    clock.advance(3_600_000)
    assert [tokens.applies("settle", holder, *limits, tokens=10) for holder in (1, 2)] == [
        False,
        True,
    ]
    assert tokens.left(*limits) == [50, 2]

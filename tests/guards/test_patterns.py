import enum
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.guards.patterns import BLOW_UPS, EVERYDAY
from tests.guards.refusals import refusal
from tidegate import TidegateError
from tidegate.guards import check_pattern, match_values
from tidegate.guards._patterns import guard

pytestmark = pytest.mark.usefixtures("patient")

SLOW = (r"^(a|aa)+$", "a" * 60 + "!")
HUGE = r"(?:a{1000}){1000}"


@pytest.fixture
def jobs(monkeypatch):
    """The names of the jobs that were sent to children."""
    names, run = [], guard._pool.run
    monkeypatch.setattr(guard._pool, "run", lambda job, *rest: names.append(job) or run(job, *rest))
    return names


@pytest.mark.parametrize(("pattern", "value"), EVERYDAY)
def test_an_everyday_pattern_is_accepted_and_matches(pattern, value):
    assert check_pattern(pattern) == {"ok": True}
    assert match_values([(pattern, value)])["passed"] == [0]


@pytest.mark.parametrize("pattern", BLOW_UPS)
def test_a_blow_up_is_refused(pattern):
    error = refusal(check_pattern, pattern)
    assert (error.status, error.code, error.details) == (400, "PATTERN_REFUSED", {"reason": "slow"})


@pytest.mark.parametrize("pattern", ["(", "[z-a]", "a{2,1}", r"\p{Nope}", r"(a)\2", "(?au)x", "*"])
def test_an_invalid_pattern_is_refused_at_save_and_in_a_match(pattern):
    assert refusal(check_pattern, pattern).details == {"reason": "invalid"}
    error = refusal(match_values, [("a", "a"), (pattern, "a")])
    assert (error.code, error.details) == ("PATTERN_REFUSED", {"reason": "invalid", "index": 1})


def test_a_pattern_may_have_200_characters():
    assert check_pattern("é" * 200) == {"ok": True}
    assert refusal(check_pattern, "é" * 201).details == {"reason": "too_long"}
    assert refusal(match_values, [("é" * 201, "")]).details == {"reason": "too_long", "index": 0}


PIECES = (
    r"a 0 . \d \ ( ) (?: (?= (?<! (?P<n> (?i) (?x) (?V1) (?# (?(1) [ ] [^ - | * + ? {2} { \1 $ #"
)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*PIECES.split(), " ", "\ud800"]), max_size=8).map("".join))
def test_any_pattern_is_accepted_or_refused(pattern):
    try:
        assert check_pattern(pattern) == {"ok": True}
    except TidegateError as error:
        assert error.code == "PATTERN_REFUSED"


def test_a_trial_runs_once_for_each_pattern_even_when_callers_come_together(jobs):
    for _ in range(2):
        refusal(check_pattern, SLOW[0])
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(check_pattern, ["a+b"] * 8)) == [{"ok": True}] * 8
    assert jobs == ["try_pattern"] * 2
    assert guard._trial.cache_info().maxsize == 4_096


def test_a_value_must_match_in_full():
    values = ["123", "1234", "x123", "123\n", "", "\ud800"]
    assert match_values((r"\d{3}$", value) for value in values) == {
        "passed": [0],
        "failed": [1, 2, 3, 4, 5],
        "notChecked": [],
    }


def test_matching_runs_no_trial_and_a_slow_value_is_not_checked(jobs):
    result = match_values([(SLOW[0], "aaa"), SLOW, (SLOW[0], "b")])
    assert result == {"passed": [0], "failed": [2], "notChecked": [1]}
    assert jobs == ["match"]


def test_values_that_the_clock_does_not_reach_are_not_checked():
    result = match_values([("a", "a"), *[SLOW] * 30, ("a", "a"), ("a", "b")])
    assert result == {"passed": [0], "failed": [], "notChecked": list(range(1, 33))}


def test_a_pattern_that_ends_its_child_costs_the_others_nothing():
    result = match_values([("a", "a"), (HUGE, "a"), ("a", "b"), (HUGE, "a"), ("b", "b")])
    assert result == {"passed": [0, 4], "failed": [2], "notChecked": [1, 3]}


def test_patterns_that_end_their_children_use_up_the_clock(jobs):
    result = match_values([(HUGE + str(number), "a") for number in range(50)])
    assert result["notChecked"] == list(range(50))
    assert len(jobs) == 3


def test_neither_the_number_nor_the_length_of_values_is_capped():
    pairs = [*(EVERYDAY * 30)[:1_500], ("[a-z]+", "a" * 200_000)]
    assert match_values(pairs)["passed"] == list(range(1_501))


def test_pairs_may_be_lists_mappings_or_subclasses_of_str():
    letter = enum.StrEnum("Letter", ["a"]).a
    pairs = [["a", "a"], {"value": "b", "pattern": "a"}, (letter, letter)]
    assert match_values(pairs) == {"passed": [0, 2], "failed": [1], "notChecked": []}
    assert check_pattern(letter) == {"ok": True}
    assert match_values([]) == {"passed": [], "failed": [], "notChecked": []}


@pytest.mark.parametrize("pair", ["aa", ("a",), ("a", 1), ("a", b"a"), {"pattern": "a"}, None])
def test_a_bad_pair_is_named(pair):
    assert list(refusal(match_values, [("a", "a"), pair]).details["fieldErrors"]) == ["pairs.1"]


def test_arguments_of_the_wrong_type_are_named():
    assert list(refusal(check_pattern, b"a").details["fieldErrors"]) == ["pattern"]
    assert list(refusal(match_values, None).details["fieldErrors"]) == ["pairs"]


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "regex", None)
    for error in (refusal(check_pattern, "a"), refusal(match_values, [("a", "a")])):
        assert (error.code, error.details) == ("EXTRA_MISSING", {"extra": "guards"})

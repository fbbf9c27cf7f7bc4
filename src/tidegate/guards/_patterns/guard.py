"""Checks patterns and matches values, by running the work in child processes."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from importlib.util import find_spec
from typing import Literal, TypedDict

from tidegate._core.errors import TidegateError, extra_missing, invalid
from tidegate._counters.forks import watch_forks
from tidegate.guards._admission import busy, slots
from tidegate.guards._bounds import (
    CACHED_TRIALS,
    COMPILE_CPU_MS,
    MATCH_CPU_MS,
    MATCH_SECONDS,
    MAX_PATTERN_LENGTH,
    PATTERN_MEMORY_BYTES,
    TRIAL_SECONDS,
)
from tidegate.guards._children.pool import Overrun, Pool
from tidegate.guards._deadline import Deadline
from tidegate.guards._patterns.refusals import at_index, refused

# Ending a stalled child and answering must also fit in the trial's time.
_SECONDS_TO_ANSWER = 0.2

_pool = Pool("tidegate.guards._patterns.jobs", PATTERN_MEMORY_BYTES)


class PatternResult(TypedDict):
    ok: Literal[True]


class MatchResult(TypedDict):
    passed: list[int]
    failed: list[int]
    notChecked: list[int]


class _Trial:
    """Tries one pattern, once. Callers that arrive together wait for the first one's result."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._is_done = False
        self._refusal: TidegateError | None = None
        self._after_fork()
        watch_forks(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def enforce(self, deadline: Deadline) -> None:
        if not self._is_done:
            with slots.acquire():
                self._run_once(deadline)
        if error := self._refusal:
            raise TidegateError(error.code, error.message, error.details)

    def _run_once(self, deadline: Deadline) -> None:
        if not self._lock.acquire(timeout=TRIAL_SECONDS - _SECONDS_TO_ANSWER):
            raise busy("This pattern's trial is still running.")
        try:
            if not self._is_done:
                self._refusal = self._run(deadline)
                self._is_done = True
        finally:
            self._lock.release()

    def _run(self, deadline: Deadline) -> TidegateError | None:
        _need_regex()
        try:
            _pool.run("try_pattern", (self._pattern,), deadline)
        except Overrun as overrun:
            stage = "match" if overrun.items else "compile"
            return refused("slow", f"takes too much time or memory to {stage}")
        except TidegateError as error:
            if error.code != "PATTERN_REFUSED":
                raise
            return TidegateError(error.code, error.message, error.details)
        return None


_trial = lru_cache(maxsize=CACHED_TRIALS)(_Trial)


def check_pattern(pattern: str) -> PatternResult:
    """Checks that a regular expression stays quick on hard inputs. Call it when one is saved.

    Raises PATTERN_REFUSED, or GUARDS_BUSY when the machine is too loaded to tell.
    """
    if not isinstance(pattern, str):
        raise invalid("pattern", "must be a string")
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise _too_long(pattern)
    _trial(_plain(pattern)).enforce(Deadline(TRIAL_SECONDS - _SECONDS_TO_ANSWER))
    return {"ok": True}


def match_values(pairs: Iterable[Sequence[str] | Mapping[str, str]]) -> MatchResult:
    """Matches each `(pattern, value)` in full, within a time limit.

    Returns the pairs' indexes in three lists: `passed`, `failed`, and `notChecked` for those that
    ran out of time or memory. Raises PATTERN_REFUSED for an invalid or over-long pattern, or
    GUARDS_BUSY.
    """
    if not isinstance(pairs, Iterable):
        raise invalid("pairs", "must be a list of (pattern, value) pairs")
    work = [_pair(index, pair) for index, pair in enumerate(pairs)]
    _need_regex()
    with slots.acquire():
        outcomes = _match(work)
    result: MatchResult = {"passed": [], "failed": [], "notChecked": []}
    lists = {True: result["passed"], False: result["failed"], None: result["notChecked"]}
    for index, outcome in enumerate(outcomes):
        lists[outcome].append(index)
    result["notChecked"] += range(len(outcomes), len(work))
    return result


def _match(work: list[tuple[str, str]]) -> list[bool | None]:
    """Returns the outcomes that there was time for. If a value ends its child, another goes on."""
    deadline = Deadline(MATCH_SECONDS)
    outcomes: list[bool | None] = []
    left_ms: float = MATCH_CPU_MS
    fatal_patterns: list[str] = []
    while left_ms > 0 and len(outcomes) < len(work):
        start = len(outcomes)
        try:
            reports = _pool.run("match", (work[start:], start, left_ms, fatal_patterns), deadline)
        except Overrun as overrun:
            for more, left_at_report in overrun.items:
                outcomes += more
                left_ms = left_at_report
            fatal_patterns += [pattern for pattern, _ in work[len(outcomes) : len(outcomes) + 1]]
            left_ms -= COMPILE_CPU_MS
        else:
            return outcomes + [outcome for more, _ in reports for outcome in more]
    return outcomes


def _pair(index: int, pair: object) -> tuple[str, str]:
    match pair:
        case (str(pattern), str(value)) | {"pattern": str(pattern), "value": str(value)}:
            if len(pattern) > MAX_PATTERN_LENGTH:
                raise at_index(_too_long(pattern), index)
            return _plain(pattern), _plain(value)
    raise invalid(f"pairs.{index}", "must be a pattern and a value, both strings")


def _plain(text: str) -> str:
    """Returns a plain str, since a subclass such as a StrEnum can't be sent to a child."""
    return str.__str__(text)


def _too_long(pattern: str) -> TidegateError:
    return refused("too_long", f"has {len(pattern):,} characters; the most is {MAX_PATTERN_LENGTH}")


def _need_regex() -> None:
    if find_spec("regex") is None:
        raise extra_missing("Guarding patterns", "guards")

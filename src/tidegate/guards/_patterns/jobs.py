"""A child's jobs: a pattern's trial, and matching values.

Every clock here is CPU time, which a busy machine doesn't use up. The `regex` package's time-out
counts the whole process's, which is why the child has one thread.
"""

import sys
import time
from collections.abc import Iterator

import regex

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError
from tidegate.guards._bounds import COMPILE_CPU_MS, PROBE_CPU_MS, TRIAL_CPU_MS, VALUE_CPU_MS
from tidegate.guards._children.serving import die_after
from tidegate.guards._patterns.probes import probes
from tidegate.guards._patterns.refusals import at_index, refused

# Cold caches, or a neighbour on the same core, can slow one attempt.
_ATTEMPTS = 3
_REPORT_EVERY_MS = 5
_CACHE_BYTES = 32 * MB

# The compiler tests flags at every token, and an enum's `&` makes that a quarter of its time.
# An int's gives equal values. Only children import this module, so no application sees it.
regex.RegexFlag.__and__ = regex.RegexFlag.__rand__ = int.__and__  # type: ignore


class _Compiled(dict[str, "regex.Pattern[str]"]):
    """A cache bounded by size, since 20 characters can compile to many megabytes."""

    _bytes = 0

    def get_or_compile(self, source: str) -> "regex.Pattern[str]":
        if source in self:
            return self[source]
        try:
            pattern = regex.compile(source)
        except MemoryError:
            raise
        except Exception as problem:  # Odd input raises more kinds than regex.error.
            raise refused("invalid", f"is not a valid regular expression: {problem}") from None
        finally:
            regex.purge()
        if self._bytes > _CACHE_BYTES:
            self.clear()
            self._bytes = 0
        self._bytes += sys.getsizeof(pattern)
        self[source] = pattern
        return pattern


_compiled = _Compiled()


def try_pattern(source: str) -> Iterator[None]:
    """Yields once, when the pattern has compiled."""
    die_after(COMPILE_CPU_MS)
    pattern = _compiled.get_or_compile(source)
    die_after(TRIAL_CPU_MS)
    yield None
    for probe in probes(source, pattern.flags):
        if all(_is_slow(pattern, probe) for _ in range(_ATTEMPTS)):
            raise refused(
                "slow",
                f"is too slow: it takes more than {PROBE_CPU_MS} ms on {len(probe):,} characters "
                f"that start with {probe[:20]!r}. Look for repeated parts that can match the "
                "same text in more than one way",
            )


def match(
    pairs: list[tuple[str, str]], first_index: int, budget_ms: float, fatal_patterns: list[str]
) -> Iterator[tuple[list[bool | None], float]]:
    """Yields the outcomes since the last report, and the time left.

    A report precedes each compilation, so that a pattern which ends this process loses nothing.
    """
    outcomes: list[bool | None] = []
    # Reading this clock is a system call, so one value's end is the next one's start.
    now = report_at = _now_ms()
    ends_at = now + budget_ms
    for index, (source, value) in enumerate(pairs, first_index):
        if source in fatal_patterns:
            outcomes.append(None)
            continue
        if now >= report_at or source not in _compiled:
            yield outcomes, ends_at - now
            outcomes, report_at = [], now + _REPORT_EVERY_MS
            die_after(min(COMPILE_CPU_MS, ends_at - now + VALUE_CPU_MS))
            try:
                _compiled.get_or_compile(source)
            except TidegateError as error:
                raise at_index(error, index) from None
            if (now := _now_ms()) >= ends_at:
                break
        outcome, now = _fullmatch(_compiled[source], value, now, min(VALUE_CPU_MS, ends_at - now))
        outcomes.append(outcome)
        if now >= ends_at:
            break
    yield outcomes, 0


def _is_slow(pattern: "regex.Pattern[str]", probe: str) -> bool:
    return _fullmatch(pattern, probe, _now_ms(), PROBE_CPU_MS)[0] is None


def _fullmatch(
    pattern: "regex.Pattern[str]", value: str, started: float, max_ms: float
) -> tuple[bool | None, float]:
    """Returns the outcome and the time at the end. With no time or memory left, it is None."""
    try:
        found = pattern.fullmatch(value, timeout=max_ms / 1000, concurrent=False)
    except (TimeoutError, MemoryError, RuntimeError):
        return None, _now_ms()
    ended = _now_ms()
    # The engine looks at its clock only now and then.
    return found is not None if ended - started <= max_ms else None, ended


def _now_ms() -> float:
    return time.thread_time() * 1000

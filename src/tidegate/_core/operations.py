"""Defines what a counter store is asked, an `Operation`, and what it answers, a `Result`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import msgspec

from tidegate._core.algorithms import algorithm_named
from tidegate._core.algorithms.interface import Algorithm, Reading
from tidegate._core.errors import invalid
from tidegate._core.limits import Limit, Limits, set_problem

Kind = Literal["check", "peek"]
OnFailure = Literal["open", "closed", "local"]

NEVER = -1
"""The wait for an amount that is more than the limit can ever admit."""


class CompiledLimit(msgspec.Struct, frozen=True, eq=False, gc=False):
    """A limit with everything worked out that a store needs to count it."""

    source: Limit
    algorithm: Algorithm
    size: int
    window_ms: int
    capacity: int
    """The most that can be in use at once."""
    cost: int | None
    per_key: bool
    counter: str
    """Which of a subject's counters this is. It is a stored format."""


class LimitSet:
    """The limits of one check, validated and compiled once and then shared by its operations.

    It holds no cost, so checks of any size share it. It is hashed by identity, which is quick.
    """

    __slots__ = ("counted", "skipped")

    def __init__(self, limits: Sequence[Limit], *, has_key: bool, has_tenant: bool) -> None:
        if problem := set_problem(limits):
            raise invalid("limits", problem)
        has_subject = {"key": has_key, "tenant": has_tenant}
        self.counted = tuple(_compile(limit) for limit in limits if has_subject[limit.scope])
        self.skipped = tuple(limit.id for limit in limits if not has_subject[limit.scope])


@lru_cache(maxsize=8_192)
def compile_limits(limits: Limits, has_key: bool, has_tenant: bool) -> LimitSet:
    """Returns a `LimitSet` that is shared by everyone who has the same limits."""
    return LimitSet(limits, has_key=has_key, has_tenant=has_tenant)


def _compile(limit: Limit) -> CompiledLimit:
    algorithm = algorithm_named(limit.algorithm)
    return CompiledLimit(
        source=limit,
        algorithm=algorithm,
        size=limit.limit,
        window_ms=limit.window_ms,
        capacity=limit.limit,
        cost=limit.cost,
        per_key=limit.scope == "key",
        counter=f"{limit.id}:{limit.window_ms}:{algorithm.TAG}",
    )


class Operation(msgspec.Struct, frozen=True, gc=False):
    """One atomic request to a store.

    A check charges all of its limits or none. A peek has a cost of 0, and asks whether a check
    of cost 1 would pass. The subjects are canonical, and present wherever a limit counts them.
    """

    kind: Kind
    limits: LimitSet
    namespace: str
    tenant: str | None
    key: str | None
    cost: int
    on_failure: OnFailure | None = None
    """How to answer if the store fails. None leaves it to the store."""


class Headline(msgspec.Struct, frozen=True, gc=False):
    """The one limit that a result's headers and refusal describe. Seconds are rounded up."""

    limit: CompiledLimit
    remaining: int
    reset_at_seconds: int
    """The Unix time when the check would pass or, if there is no wait, the whole limit is back."""
    reset_after_seconds: int
    retry_after_ms: int | None
    """None if the check passed, or if waiting cannot help."""


class Result(msgspec.Struct, gc=False):
    """A store's answer to an operation. `metered` is false if the store did not count it."""

    operation: Operation
    allowed: bool
    metered: bool
    now_ms: int
    readings: Sequence[Reading] = ()
    """One for each counted limit, after the operation. Empty if no counter was read."""
    waits: Sequence[int] = ()
    """The milliseconds until each counted limit has room. Empty if all of them had room."""
    _headline: Headline | None = None

    def headline(self) -> Headline | None:
        """Returns the refusing limit with the longest wait, or else the one with least left."""
        readings = self.readings
        if self._headline is not None or not readings:
            return self._headline
        counted, now = self.operation.limits.counted, self.now_ms
        if self.allowed:
            chosen, least, wait = 0, counted[0].capacity - readings[0].used, NEVER
            for index in range(1, len(counted)):
                if (left := counted[index].capacity - readings[index].used) < least:
                    chosen, least = index, left
        else:
            wait = NEVER if NEVER in self.waits else max(self.waits)
            chosen = self.waits.index(wait)
        limit, reading = counted[chosen], readings[chosen]
        reset_at = (reading.reset_at_ms if wait == NEVER else now + wait) + 999
        self._headline = Headline(
            limit,
            limit.capacity - reading.used if reading.used < limit.capacity else 0,
            reset_at // 1000,
            (reset_at - now) // 1000,
            None if wait == NEVER else wait,
        )
        return self._headline

    @property
    def denied_by(self) -> str | None:
        """The id of the refusing limit with the longest wait."""
        headline = None if self.allowed else self.headline()
        return None if headline is None else headline.limit.source.id

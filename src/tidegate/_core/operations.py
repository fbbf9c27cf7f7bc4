"""Defines what a counter store is asked, an `Operation`, and what it answers, a `Result`."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from tidegate._core import accounts
from tidegate._core.algorithms import algorithm_named
from tidegate._core.algorithms.interface import NEVER as NEVER
from tidegate._core.algorithms.interface import Algorithm, Reading
from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.errors import invalid
from tidegate._core.limits import (
    Limit,
    Limits,
    Quota,
    counts_requests,
    encode_limit,
    is_known_to_0_1,
    set_problem,
)
from tidegate._core.periods import DEFAULT_ANCHOR_MS, Period, anchor_ms, period_around
from tidegate._core.quotas import DEFAULT_BILLING, REQUESTS, Billing, QuotaUse
from tidegate._core.units import NO_AMOUNTS, Amounts

Kind = Literal["check", "peek", "reset", "reserve", "amend", "settle", "cancel", "renew", "sync"]
LeftOut = Literal["slots", "requests"] | None
OnFailure = Literal["open", "closed", "local"]

WIDE_SUFFIX = "64"
"""Follows the algorithm's tag in the name of a counter whose amounts take 64 bits."""
RECORD_TAG, RESET_TAG = "r", "x"
"""These end the names of a reservation's record, and of the mark that a reset leaves."""
REFUSED = -1
"""Stands for what a shadow limit was charged, if it would have refused."""
RESERVED_COST_RULE = "must be at least 1, since a reservation can't be a peek"
_LONGEST_LABEL = 40
_MOST_VARIANTS = 32


class CompiledLimit(msgspec.Struct, frozen=True, eq=False, gc=False):
    """A limit with everything worked out that a store needs to count it."""

    source: Limit
    algorithm: Algorithm
    size: int
    window_ms: int
    capacity: int
    """The most that can be in use at once."""
    cost: int | None
    unit: str | None
    shadow: bool
    per_key: bool
    has_slots: bool
    wide: bool
    """False for the limits that release 0.1 knows, whose counters keep its format."""
    counter: str
    """Which of a subject's counters this is. It is a stored format."""
    period: Period | None
    anchor_ms: int
    quota: Quota | None
    billing: Billing = DEFAULT_BILLING
    """Set on the copy of a quota that `Operation.limits_with_billing` makes."""


class LimitSet:
    """The limits of one check, validated and compiled once and then shared by its operations.

    A limit is skipped if the check lacks its subject, or an amount of its unit. `units` are those
    that the check has amounts of, or None to count every unit. `left_out` also skips the concurrent
    limits, or those on requests. The set holds no cost or amount, so checks of any size share it.
    It is hashed by identity, which is quick.
    """

    def __init__(
        self,
        limits: Sequence[Limit],
        *,
        has_key: bool,
        has_tenant: bool,
        units: Collection[str] | None = (),
        left_out: LeftOut = None,
    ) -> None:
        if problem := set_problem(limits):
            raise invalid("limits", problem)
        self.given = tuple(limits)
        self._subjects = has_key, has_tenant
        self._options = None if units is None else tuple(units), left_out
        self._variants: dict[tuple[object, LeftOut], LimitSet] = {}
        has_subject = {"key": has_key, "tenant": has_tenant}
        with_subject = [
            limit
            for limit in limits
            if has_subject[limit.scope]
            and not (left_out == "slots" and limit.algorithm == "concurrent")
            and not (left_out == "requests" and counts_requests(limit))
        ]
        self.missing_units = frozenset(
            limit.unit
            for limit in with_subject
            if limit.unit is not None and units is not None and limit.unit not in units
        )
        self.counted = counted = tuple(
            _compile(limit) for limit in with_subject if limit.unit not in self.missing_units
        )
        counted_ids = {limit.source.id for limit in counted}
        self.skipped = tuple(limit.id for limit in limits if limit.id not in counted_ids)
        self.units = tuple(dict.fromkeys(limit.unit for limit in counted if limit.unit))
        self.needs_0_2 = any(limit.wide for limit in counted)
        self.has_slots = any(limit.has_slots for limit in counted)
        self.has_quotas = any(isinstance(limit, Quota) for limit in limits)
        self.units_of_credits: tuple[Any, ...] = tuple(
            (each.unit or REQUESTS) if each.takes_credits else None
            for each in (limit.quota for limit in counted)
            if each is not None
        )
        """For each quota, the unit of its credits, or None if it takes none."""
        # These hold indexes into `counted`.
        self.quotas = tuple(index for index, limit in enumerate(counted) if limit.quota)
        self.with_periods = tuple(index for index, limit in enumerate(counted) if limit.period)
        self.shadows = tuple(index for index, limit in enumerate(counted) if limit.shadow)
        self.enforced = tuple(index for index, limit in enumerate(counted) if not limit.shadow)
        self.capacities = tuple(enumerate(limit.capacity for limit in counted))
        on_requests = tuple(
            index for index in self.enforced if counts_requests(counted[index].source)
        )
        self.headliners = tuple((n, counted[n]) for n in on_requests or self.enforced[:1])
        """The limits that the headers of a pass may describe, each after its index."""

    def __reduce__(self) -> tuple[object, ...]:
        """Lets a verdict be pickled or copied, although an algorithm is a module."""
        return compile_limits, (self.given, *self._subjects, *self._options)

    def variant(self, units: tuple[str, ...] | None, left_out: LeftOut = None) -> "LimitSet":
        """Returns the same limits and subjects, compiled with other `units` and `left_out`."""
        found = self._variants.get((units, left_out))
        if found is None:
            found = compile_limits(self.given, *self._subjects, units, left_out)
            if len(self._variants) < _MOST_VARIANTS:
                self._variants[units, left_out] = found
        return found

    def for_kind(self, kind: Kind, units: tuple[str, ...]) -> "LimitSet":
        """Returns the variant with the limits that an operation of this kind can change."""
        if kind == "reset":
            limits = tuple(limit for limit in self.given if not isinstance(limit, Quota))
            return compile_limits(limits, *self._subjects, None, "slots")
        if kind == "cancel":
            return self.variant(None)
        return self.variant(units, "requests" if kind in ("settle", "renew") else None)

    def refuse_slots(self, inside: str = "") -> None:
        """Raises VALIDATION_FAILED, for a check that was given a concurrent limit."""
        index = next(n for n, limit in enumerate(self.given) if limit.algorithm == "concurrent")
        raise invalid(
            f"{inside}limits.{index}", "is concurrent, and only a reservation can take a slot"
        )


@lru_cache(maxsize=8_192)
def compile_limits(
    limits: Limits,
    has_key: bool,
    has_tenant: bool,
    units: tuple[str, ...] | None = (),
    left_out: LeftOut = None,
) -> LimitSet:
    """Returns a `LimitSet` that is shared by everyone who has the same limits."""
    return LimitSet(limits, has_key=has_key, has_tenant=has_tenant, units=units, left_out=left_out)


def _compile(limit: Limit) -> CompiledLimit:
    quota = limit if isinstance(limit, Quota) else None
    # A store reads and tests a quota as it does an algorithm, but charges it in another way.
    algorithm: Any = algorithm_named(limit.algorithm) if quota is None else accounts
    anchor = DEFAULT_ANCHOR_MS if limit.anchor is None else anchor_ms(limit.anchor) or 0
    span = f"{limit.period}{anchor // 60_000}" if limit.anchor else limit.period or limit.window_ms
    wide = not is_known_to_0_1(encode_limit(limit))
    label, tag = (_label(limit), algorithm.TAG + WIDE_SUFFIX) if wide else (limit.id, algorithm.TAG)
    return CompiledLimit(
        source=limit,
        algorithm=algorithm,
        size=limit.limit,
        window_ms=limit.window_ms,
        capacity=limit.burst or limit.limit,
        cost=limit.cost,
        unit=limit.unit,
        shadow=limit.shadow,
        per_key=limit.scope == "key",
        has_slots=limit.algorithm == "concurrent",
        wide=wide,
        counter=f"{label}:{span}:{tag}",
        period=limit.period,
        anchor_ms=anchor,
        quota=quota,
    )


def _label(limit: Limit) -> str:
    """Names a counter so that other units, and shadows, count apart even under the same id."""
    label = limit.id + (f"/{limit.unit}" if limit.unit else "") + "~shadow" * limit.shadow
    if len(label) <= _LONGEST_LABEL:
        return label
    return "#" + hashlib.sha256(label.encode()).hexdigest()[:32]


class PriorCheck(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """What a plain check charged to each limit, by the limit's id."""

    at_ms: int
    charged: Mapping[str, int]
    quota_uses: Mapping[str, QuotaUse] = {}


NOTHING_CHARGED = PriorCheck(0, {})


class Hold(msgspec.Struct, frozen=True, gc=False):
    """Says which reservation an operation makes or adjusts."""

    id: str
    lease_ms: int | None = None
    """None keeps the reservation's own. A renewal for 0 ends the lease, and so frees the slots."""
    prior: PriorCheck | None = None
    """Stands in for the reservation if the store has none with this id.

    A request can so start with a plain check, and pay for a reservation only if it is corrected.
    An operation that has one is not safe to send twice.
    """
    token: str | None = None
    """The string by which a client of the HTTP API knows the reservation."""


class Operation(msgspec.Struct, frozen=True, gc=False):
    """One atomic request to a store.

    A check charges all of its limits or none. A peek has a cost of 0, and asks whether a check
    of cost 1 would pass. A reset forgets the usage of its limits. A reserve is a check that the
    other kinds can adjust later, and all of those have a `hold`. The subjects are canonical.
    Subjects and amounts are present wherever a limit counts them, but a reset and a cancel have no
    amounts. A sync reads the account of one quota, and with a `repair` also corrects it.
    """

    kind: Kind
    limits: LimitSet
    namespace: str
    tenant: str | None
    key: str | None
    cost: int
    on_failure: OnFailure | None = None
    """How to answer if the store fails. None leaves it to the store."""
    amounts: Amounts = NO_AMOUNTS
    hold: Hold | None = None
    billing: Billing = DEFAULT_BILLING
    repair: accounts.Repair | None = None

    def limits_with_billing(self) -> Sequence[CompiledLimit]:
        """Returns the counted limits, with each quota ready to be tested and charged."""
        limits = self.limits
        if not limits.quotas:
            return limits.counted
        counted = list(limits.counted)
        for index in limits.quotas:  # Credits and overage can take a quota past its size.
            counted[index] = replace(counted[index], billing=self.billing, capacity=MAX_TOTAL)
        return counted


class Adjustment(msgspec.Struct, frozen=True, gc=False):
    """What an operation did to a reservation. A lease's end is 0 where none was running."""

    lease_end_before: int = 0
    lease_end_after: int = 0
    is_above_estimate: bool = False
    changes: tuple[tuple[int, int], ...] = ()
    """The index of each limit with a unit whose estimate was replaced, and by how much it rose."""


class Headline(msgspec.Struct, frozen=True, gc=False):
    """The one limit that a result's headers and refusal describe. Seconds are rounded up."""

    limit: CompiledLimit
    remaining: int
    reset_at_seconds: int
    """The Unix time when the check would pass or, if there is no wait, the whole limit is back."""
    reset_after_seconds: int
    retry_after_ms: int | None = None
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
    """The milliseconds until each counted limit has room. Empty if all of them had room.

    A shadow limit may lack room in a result that is allowed.
    """
    adjustment: Adjustment | None = None
    """Set if a reservation was made or changed."""
    quota_uses: Sequence[tuple[int, QuotaUse]] = ()
    """What was charged to quotas or given back to them, each with its index in the limits."""
    account: accounts.Account | None = None
    """What a sync found, or what its repair left."""
    is_in_doubt: bool = False
    """Set if it is unmetered because a server's answer was lost, so that it may have counted."""
    _refusing: Headline | None = None

    def period_lengths(self) -> tuple[int, ...]:
        """Returns the length of the running period, for each limit in `with_periods`."""
        operation, uses = self.operation, self.quota_uses
        if len(uses) == 1 == len(operation.limits.with_periods) and operation.kind == "check":
            use = uses[0][1]  # The usual check has one quota, and the store has named its period.
            return (use.period_end - use.period_start,)
        lengths = []
        for index in operation.limits.with_periods if self.readings else ():
            limit, billing = operation.limits.counted[index], operation.billing
            assert limit.period is not None
            # The period's last moment is the same for all of its checks, so it is found in a cache.
            at = max(self.readings[index].reset_at_ms - 1, self.now_ms)
            if limit.quota is None:
                start, end = period_around(limit.period, limit.anchor_ms, at)
            else:
                start, end = billing.period_at(limit.period, at)
            lengths.append(end - start)
        return tuple(lengths)

    def headline(self) -> Headline | None:
        """Returns the refusing limit with the longest wait, or the one with least left."""
        if not self.allowed:
            return self._refusing or self._find_refusing()
        readings, chosen, remaining = self.readings, None, 0
        for index, limit in self.operation.limits.headliners if readings else ():
            left = limit.capacity - readings[index].used
            if chosen is None or left < remaining:
                chosen, remaining, at = limit, left, readings[index].reset_at_ms
        if chosen is None:
            return None
        at += 999
        return Headline(
            chosen, remaining if remaining > 0 else 0, at // 1000, (at - self.now_ms) // 1000
        )

    def _find_refusing(self) -> Headline | None:
        limits, waits, now = self.operation.limits, self.waits, self.now_ms
        if not (self.readings and limits.enforced):
            return None
        wait = 0
        for index in limits.enforced:
            if wait != NEVER and (waits[index] > wait or waits[index] == NEVER):
                chosen, wait = index, waits[index]
        limit, reading = limits.counted[chosen], self.readings[chosen]
        remaining = limit.capacity - reading.used if reading.used < limit.capacity else 0
        at = (reading.reset_at_ms if wait == NEVER else now + wait) + 999
        self._refusing = Headline(
            limit, remaining, at // 1000, (at - now) // 1000, None if wait == NEVER else wait
        )
        return self._refusing

    @property
    def denied_by(self) -> str | None:
        """The id of `denied_limit`."""
        limit = None if self.allowed else self.denied_limit
        return None if limit is None else limit.id

    @property
    def denied_limit(self) -> Limit | None:
        """The refusing limit with the longest wait."""
        headline = None if self.allowed else self.headline()
        return None if headline is None else headline.limit.source

    @property
    def shadow_denied_by(self) -> tuple[str, ...]:
        """The ids of the shadow limits that would have refused."""
        waits, limits = self.waits, self.operation.limits
        if not (waits and limits.shadows):
            return ()
        return tuple(limits.counted[index].source.id for index in limits.shadows if waits[index])

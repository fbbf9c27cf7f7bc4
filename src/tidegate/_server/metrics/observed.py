"""Counts and times a store's results in plain numbers, which is cheap enough for every check."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter

import msgspec

from tidegate._core.bounds import LEASE_MS
from tidegate._core.operations import Adjustment, Operation, Result
from tidegate._counters.clock import Clock
from tidegate._counters.store import Health, Store, Waiter
from tidegate._server.metrics.load import Load

BUCKET_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
_MOST_SECONDS = 2 * LEASE_MS.most // 1000


class VerdictCounts(msgspec.Struct):
    denied: int = 0
    allowed: int = 0
    peeked: int = 0


class Counts(msgspec.Struct):
    """What one worker has seen since it started."""

    metered: VerdictCounts = msgspec.field(default_factory=VerdictCounts)
    unmetered: VerdictCounts = msgspec.field(default_factory=VerdictCounts)
    buckets: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    seconds: float = 0.0
    shadow_denials: int = 0
    open_reservations: int = 0
    expired_leases: int = 0
    settled_above_estimate: int = 0
    metering: bool = True
    load: Load = msgspec.field(default_factory=Load)


class _Leases:
    """Counts leases by the second in which they end, since nothing happens when one does.

    A lease is added where it starts and subtracted where it is ended or renewed. That may be on
    another node, so only the sum over all nodes has a meaning.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._by_second = defaultdict[int, int](int)
        self._expired = 0

    def note(self, adjustment: Adjustment) -> None:
        if before := adjustment.lease_end_before:
            self._by_second[(before + 999) // 1000] -= 1
        if after := adjustment.lease_end_after:
            self._by_second[(after + 999) // 1000] += 1
        if len(self._by_second) > _MOST_SECONDS:
            self.totals()

    def totals(self) -> tuple[int, int]:
        """Returns how many leases are running, and how many have run out."""
        now = self._clock() // 1000
        for second in [each for each in self._by_second if each <= now]:
            self._expired += self._by_second.pop(second)
        return sum(self._by_second.values()), self._expired


class Observer:
    """Keeps one worker's counts. `on_quotas` gets each result of an operation that has quotas."""

    def __init__(
        self,
        health: Callable[[], Health],
        load: Load,
        clock: Clock,
        on_quotas: Callable[[Result], None],
    ) -> None:
        self._health = health
        self._on_quotas = on_quotas
        self._leases = _Leases(clock)
        self._counts = Counts(load=load)

    def note(self, result: Result, seconds: float) -> None:
        """Takes a result, and how long its caller waited for it."""
        counts, operation = self._counts, result.operation
        verdicts = counts.metered if result.metered else counts.unmetered
        if (kind := operation.kind) == "check" or kind == "reserve":
            if result.allowed:
                verdicts.allowed += 1
            else:
                verdicts.denied += 1
            if result.waits and result.shadow_denied_by:
                counts.shadow_denials += 1
        elif kind == "peek":
            verdicts.peeked += 1
        if result.adjustment is not None:
            self._leases.note(result.adjustment)
            counts.settled_above_estimate += result.adjustment.is_above_estimate
        if operation.limits.quotas:
            self._on_quotas(result)
        counts.buckets[bisect_left(BUCKET_SECONDS, seconds)] += 1
        counts.seconds += seconds

    def counts(self) -> Counts:
        self._counts.metering = self._health().metering == "metered"
        self._counts.open_reservations, self._counts.expired_leases = self._leases.totals()
        return self._counts


class ObservedStore:
    """Wraps a store that answers at once. Only `submit` is observed, since a server never blocks.

    With Redis, the `CheckQueue` tells the observer instead.
    """

    def __init__(self, store: Store, observer: Observer) -> None:
        self._observer = observer
        self.run, self.probe, self.health = store.run, store.probe, store.health
        self.close, self.aclose = store.close, store.aclose

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        if not waiter.done():
            started = perf_counter()
            result = self.run(operation)
            self._observer.note(result, perf_counter() - started)
            waiter.set_result(result)

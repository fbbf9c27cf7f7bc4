"""Counts and times a store's results in plain numbers, which is cheap enough for every check."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from time import perf_counter

import msgspec

from tidegate._core.operations import Operation, Result
from tidegate._counters.store import Store, Waiter
from tidegate._server.metrics.load import Load

BUCKET_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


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
    metering: bool = True
    load: Load = msgspec.field(default_factory=Load)


class ObservedStore:
    """Wraps a store for one event loop. Only `submit` is observed, since a server never blocks."""

    def __init__(self, store: Store, load: Load) -> None:
        self._counts = Counts(load=load)
        self._submit = store.submit
        self.run, self.probe, self.health = store.run, store.probe, store.health
        self.close, self.aclose = store.close, store.aclose

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        timed = _TimedWaiter(waiter.get_loop, waiter.done, waiter, self._counts, perf_counter())
        self._submit(operation, timed)

    def counts(self) -> Counts:
        self._counts.metering = self.health().metering == "metered"
        return self._counts


class _TimedWaiter(msgspec.Struct, gc=False):
    get_loop: Callable[[], asyncio.AbstractEventLoop]
    done: Callable[[], bool]
    waiter: Waiter
    counts: Counts
    started: float

    def set_result(self, result: Result) -> None:
        seconds = perf_counter() - self.started
        counts = self.counts
        verdicts = counts.metered if result.metered else counts.unmetered
        if (kind := result.operation.kind) == "check":
            if result.allowed:
                verdicts.allowed += 1
            else:
                verdicts.denied += 1
            if result.waits and result.shadow_denied_by:
                counts.shadow_denials += 1
        elif kind == "peek":
            verdicts.peeked += 1
        counts.buckets[bisect_left(BUCKET_SECONDS, seconds)] += 1
        counts.seconds += seconds
        self.waiter.set_result(result)

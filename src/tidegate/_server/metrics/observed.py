"""Counts and times a store's verdicts in plain numbers, which is cheap enough for every check."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from time import perf_counter

import msgspec

from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._counters.store import Store, Waiter

BUCKET_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
OUTCOMES = ("denied", "allowed", "peeked")


class Counts(msgspec.Struct):
    verdicts: list[int] = msgspec.field(default_factory=lambda: [0] * 2 * len(OUTCOMES))
    """For each outcome, unmetered and then metered."""
    buckets: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    seconds: float = 0.0
    metering: bool = True


class ObservedStore:
    """A store for one event loop. Only `submit` is observed, since a server never blocks."""

    def __init__(self, store: Store) -> None:
        self._counts = Counts()
        self._submit = store.submit
        self.check, self.probe, self.health = store.check, store.probe, store.health
        self.close, self.aclose = store.close, store.aclose

    def submit(
        self, terms: Terms, space: str, tenant: str | None, key: str | None, waiter: Waiter
    ) -> None:
        timed = _Timed(waiter.get_loop, waiter.done, waiter, self._counts, perf_counter())
        self._submit(terms, space, tenant, key, timed)

    def counts(self) -> Counts:
        self._counts.metering = self.health().metering == "metered"
        return self._counts


class _Timed(msgspec.Struct, gc=False):
    get_loop: Callable[[], asyncio.AbstractEventLoop]
    done: Callable[[], bool]
    waiter: Waiter
    counts: Counts
    started: float

    def set_result(self, verdict: Verdict) -> None:
        seconds = perf_counter() - self.started
        counts = self.counts
        counts.verdicts[(4 if verdict._terms.peek else 2 * verdict.allowed) + verdict.metered] += 1
        counts.buckets[bisect_left(BUCKET_SECONDS, seconds)] += 1
        counts.seconds += seconds
        self.waiter.set_result(verdict)

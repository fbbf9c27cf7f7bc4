"""Measures how loaded a worker is: how late its event loop runs, and what its queue has shed."""

import asyncio
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

STALL_SECONDS = 0.25
OVERLOAD_SHOWN_SECONDS = 10.0
_SAMPLE_SECONDS = 0.1
_LAG_BUCKET_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0)


class Load(msgspec.Struct):
    """Holds one worker's figures. `shed`, `abandoned` and the sums of lag count from its start."""

    queued: int = 0
    in_flight: int = 0
    """How many counters are with Redis, for checks that have no answer yet."""
    shed: int = 0
    abandoned: int = 0
    lag_seconds: float = 0.0
    """How late the loop was when it was last sampled."""
    lag_sum: float = 0.0
    lag_buckets: list[int] = msgspec.field(
        default_factory=lambda: [0] * (len(_LAG_BUCKET_SECONDS) + 1)
    )


class LoadMonitor:
    """Samples the event loop's lag inside `with`, and remembers a recent overload."""

    def __init__(self, load: Load, monotonic: Callable[[], float]) -> None:
        self.load = load
        self._monotonic = monotonic
        self._shed_seen = 0
        self._overloaded_until = -math.inf

    def __enter__(self) -> None:
        self._schedule()

    def __exit__(self, *exc_info: object) -> None:
        self._timer.cancel()

    def is_overloaded(self) -> bool:
        """Says whether the worker has shed a check, or its loop has stalled, a moment ago."""
        return self.load.shed != self._shed_seen or self._monotonic() < self._overloaded_until

    def _schedule(self) -> None:
        due = self._monotonic() + _SAMPLE_SECONDS
        self._timer = asyncio.get_running_loop().call_later(_SAMPLE_SECONDS, self._sample, due)

    def _sample(self, due: float) -> None:
        load, now = self.load, self._monotonic()
        load.lag_seconds = lag = max(now - due, 0)
        load.lag_sum += lag
        load.lag_buckets[bisect_left(_LAG_BUCKET_SECONDS, lag)] += 1
        if lag >= STALL_SECONDS or load.shed != self._shed_seen:
            self._shed_seen, self._overloaded_until = load.shed, now + OVERLOAD_SHOWN_SECONDS
        self._schedule()


def load_metrics(workers: Sequence[Load]) -> Iterator[Metric]:
    """Yields the metrics of a node, summed over its workers."""
    yield GaugeMetricFamily(
        "tidegate_queued_checks",
        "Checks that wait for room in a call to the counter store.",
        sum(each.queued for each in workers),
    )
    yield CounterMetricFamily(
        "tidegate_shed_checks",
        "Checks that on_failure answered, because the store would not have in time.",
        sum(each.shed for each in workers),
    )
    yield CounterMetricFamily(
        "tidegate_abandoned_checks",
        "Checks whose client hung up while they waited.",
        sum(each.abandoned for each in workers),
    )
    buckets = accumulate(map(sum, zip(*(each.lag_buckets for each in workers), strict=True)))
    yield HistogramMetricFamily(
        "tidegate_loop_lag_seconds",
        "How late the event loop ran a timer.",
        buckets=list(zip([*map(str, _LAG_BUCKET_SECONDS), "+Inf"], buckets, strict=True)),
        sum_value=sum(each.lag_sum for each in workers),
    )

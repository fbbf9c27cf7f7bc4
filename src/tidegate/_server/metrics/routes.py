"""Serves `/metrics`. No label holds an id or a name, so the number of series is fixed."""

import hmac
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from fastapi import APIRouter, Request, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from tidegate._core.credentials import bearer_token
from tidegate._core.errors import TidegateError
from tidegate._server.metrics.load import load_metrics
from tidegate._server.metrics.observed import BUCKET_SECONDS, Counts, VerdictCounts
from tidegate._server.metrics.workers import Workers
from tidegate._server.web.errors import Error
from tidegate._server.web.shared_calls import SharedCalls

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_GAUGE_TIMEOUT_SECONDS = 3.0

Gauges = Callable[[], Awaitable[Iterable[Metric]]]
"""Reads a feature's gauges from the database, so they are the same on every node."""


class _Scrape(NamedTuple):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def metrics_routes(
    token: str | None,
    workers: Workers,
    fullness: Callable[[], Awaitable[float | None]],
    gauges: Sequence[Gauges],
) -> APIRouter:
    router = APIRouter(tags=["Health"], responses={"default": {"model": Error}})
    reads = SharedCalls[list[Metric]]()

    async def read_gauges() -> list[Metric]:
        return [metric for read in gauges for metric in await read()]

    @router.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    async def metrics(request: Request) -> Response:
        """Get the metrics in Prometheus's format. Send TIDEGATE_METRICS_TOKEN as a bearer token."""
        if token is None:
            raise TidegateError("NOT_FOUND", "Metrics are off. Set TIDEGATE_METRICS_TOKEN.")
        given = bearer_token(request.headers.get("authorization", ""))
        if not hmac.compare_digest(given.encode("latin-1"), token.encode()):
            raise TidegateError("UNAUTHENTICATED", "Send TIDEGATE_METRICS_TOKEN as a bearer token.")
        try:
            stored, is_up = await reads.join("gauges", read_gauges, _GAUGE_TIMEOUT_SECONDS), True
        except TidegateError:
            stored, is_up = [], False
        database = GaugeMetricFamily("tidegate_database_up", "1 if the database answered.", is_up)
        counts = await workers.counts()
        load = list(load_metrics([each.load for each in counts]))
        if (used := await fullness()) is not None:
            meaning = "How full the counter store's fullest share or shard is, from 0 to 1."
            load.append(GaugeMetricFamily("tidegate_store_fullness", meaning, used))
        scrape = _Scrape([*_of_checks(counts), *load, database, *stored])
        return Response(generate_latest(scrape), media_type=_TEXT_FORMAT)

    return router


def _of_checks(workers: list[Counts]) -> Iterator[Metric]:
    verdicts = CounterMetricFamily(
        "tidegate_verdicts", "Checks decided.", labels=["outcome", "metered"]
    )
    uncounted = 0
    for outcome in VerdictCounts.__struct_fields__:
        unmetered = sum(getattr(each.unmetered, outcome) for each in workers)
        metered = sum(getattr(each.metered, outcome) for each in workers)
        verdicts.add_metric((outcome, "false"), unmetered)
        verdicts.add_metric((outcome, "true"), metered)
        uncounted += unmetered
    yield verdicts
    yield GaugeMetricFamily(
        "tidegate_open_reservations",
        "Reservations whose lease is running. Sum it over all nodes.",
        sum(each.open_reservations for each in workers),
    )
    yield GaugeMetricFamily(
        "tidegate_expired_leases",
        "Leases that ran out before their reservation was ended. Sum it over all nodes.",
        sum(each.expired_leases for each in workers),
    )
    yield CounterMetricFamily(
        "tidegate_settled_above_estimate",
        "Reservations that were settled with an amount above its estimate.",
        sum(each.settled_above_estimate for each in workers),
    )
    yield CounterMetricFamily(
        "tidegate_shadow_denials",
        "Checks that a shadow limit would have refused.",
        sum(each.shadow_denials for each in workers),
    )
    yield CounterMetricFamily(
        "tidegate_uncounted_calls", "Checks that the store did not count.", uncounted
    )
    yield GaugeMetricFamily(
        "tidegate_metering",
        "1 while every worker's checks are counted.",
        all(each.metering for each in workers),
    )
    buckets = accumulate(map(sum, zip(*(each.buckets for each in workers), strict=True)))
    yield HistogramMetricFamily(
        "tidegate_check_seconds",
        "From asking the counter store to its verdict.",
        buckets=list(zip([*map(str, BUCKET_SECONDS), "+Inf"], buckets, strict=True)),
        sum_value=sum(each.seconds for each in workers),
    )

"""Serves the routes under /v1/ratelimit. The fast lane and the ASGI routes share their lanes."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from fastapi import APIRouter, Request, Response

from tidegate._core.operations import Result
from tidegate._counters.store import Store
from tidegate._server.hot import shapes
from tidegate._server.hot.lanes import LaneWaiter, answer_through_asgi
from tidegate._server.hot.parsing import parse_batch, parse_check, parse_operations, parse_reset
from tidegate._server.hot.rendering import render_verdict
from tidegate._server.web.openapi import documented_body
from tidegate._server.web.routing import api_router


class CheckLane:
    path = "/v1/ratelimit/check"
    tolerant = True
    render = staticmethod(render_verdict)

    def __init__(self, store: Store) -> None:
        self._store = store

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        self._store.submit(parse_check(workspace_id, body), waiter)


class BatchLane:
    path = "/v1/ratelimit/batch"
    tolerant = True
    _parse = staticmethod(parse_batch)

    def __init__(self, store: Store) -> None:
        self._store = store

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        checks = self._parse(workspace_id, body)
        batch = _BatchResults(len(checks), waiter)
        for operation in checks:
            self._store.submit(operation, _ItemWaiter(batch))

    def render(self, result: Sequence[Result]) -> bytes:
        return b'{"verdicts":[%b]}' % b",".join([render_verdict(each, False) for each in result])


class OperationsLane(BatchLane):
    path = "/v1/ratelimit/operations"
    _parse = staticmethod(parse_operations)


class ResetLane:
    path = "/v1/ratelimit/reset"
    tolerant = True

    def __init__(self, store: Store) -> None:
        self._store = store

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        self._store.submit(parse_reset(workspace_id, body), waiter)

    def render(self, result: Result) -> bytes:
        return msgspec.json.encode({"applied": result.metered, "metered": result.metered})


class CheckLanes(NamedTuple):
    check: CheckLane
    batch: BatchLane
    operations: OperationsLane
    reset: ResetLane


def check_lanes(store: Store) -> CheckLanes:
    return CheckLanes(CheckLane(store), BatchLane(store), OperationsLane(store), ResetLane(store))


class _BatchResults:
    __slots__ = ("missing", "results", "waiter")

    def __init__(self, count: int, waiter: LaneWaiter) -> None:
        self.missing = count
        self.waiter = waiter
        self.results: list[Result | None] = []


class _ItemWaiter:
    """Puts one result in its place in a batch. Results may arrive out of order in an outage."""

    __slots__ = ("_batch", "_index")

    def __init__(self, batch: _BatchResults) -> None:
        self._batch = batch
        self._index = len(batch.results)
        batch.results.append(None)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._batch.waiter.get_loop()

    def done(self) -> bool:
        return self._batch.waiter.done()

    def set_result(self, result: Result) -> None:
        batch = self._batch
        batch.results[self._index] = result
        batch.missing -= 1
        if not batch.missing:
            batch.waiter.set_result(batch.results)


def check_routes(lanes: CheckLanes) -> APIRouter:
    router = api_router("Checks", "runtime", tolerant=True)

    @router.post(
        "/ratelimit/check",
        response_model=shapes.Verdict,
        openapi_extra=documented_body(shapes.CheckRequest),
    )
    async def check(request: Request) -> Response:
        """Charge all of the limits, or none. A denial is a 200 too: the 429 is yours to send."""
        return await answer_through_asgi(lanes.check, request)

    @router.post(
        "/ratelimit/batch",
        response_model=shapes.BatchReply,
        openapi_extra=documented_body(shapes.BatchRequest),
    )
    async def batch(request: Request) -> Response:
        """Decide several checks, in order. One invalid check is a 400, and charges nothing."""
        return await answer_through_asgi(lanes.batch, request)

    @router.post(
        "/ratelimit/reset",
        response_model=shapes.Applied,
        openapi_extra=documented_body(shapes.CheckRequest),
    )
    async def reset(request: Request) -> Response:
        """Forget the usage of every limit that has its subject, whatever its unit."""
        return await answer_through_asgi(lanes.reset, request)

    @router.post(
        "/ratelimit/operations",
        response_model=shapes.BatchReply,
        openapi_extra=documented_body(shapes.OperationsRequest),
    )
    async def operations(request: Request) -> Response:
        """For Tidegate's own SDKs: a batch with resets too. Release 0.1 answers it with 404."""
        return await answer_through_asgi(lanes.operations, request)

    return router

"""Serves the routes under /v1/ratelimit. The fast lane and the ASGI routes share their lanes."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
from fastapi import APIRouter, Request, Response

from tidegate._core.errors import TidegateError
from tidegate._core.operations import Operation, Result
from tidegate._counters.store import Store, run_soon
from tidegate._server.hot import shapes
from tidegate._server.hot.heads import MAX_BODY_BYTES
from tidegate._server.hot.lanes import LaneWaiter, answer_through_asgi
from tidegate._server.hot.parsing import (
    batch_items,
    parse_batch,
    parse_check,
    parse_operations,
    parse_reset,
)
from tidegate._server.hot.rendering import render_verdict
from tidegate._server.time_sharing import ITEMS_PER_STEP, Kind, in_steps, parse_traffic, take_turn
from tidegate._server.web.openapi import documented_body
from tidegate._server.web.routing import api_router

_VERDICTS = b'{"verdicts":[%b]}'


class _SingleLane:
    """A lane whose body is one operation."""

    tolerant = True
    _parse: Callable[[str, bytes], Operation]
    render: Callable[[Result], bytes]

    def __init__(self, store: Store) -> None:
        self._store = store

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        self._store.submit(self._parse(workspace_id, body), waiter)

    async def answer(self, workspace_id: str, body: bytes) -> bytes:
        operation = await parse_traffic(partial(self._parse, workspace_id), body)
        return self.render(await run_soon(self._store, operation))


class CheckLane(_SingleLane):
    path = "/v1/ratelimit/check"
    _parse = staticmethod(parse_check)
    render = staticmethod(render_verdict)


class ResetLane(_SingleLane):
    path = "/v1/ratelimit/reset"
    _parse = staticmethod(parse_reset)

    @staticmethod
    def render(result: Result) -> bytes:
        return msgspec.json.encode({"applied": result.metered, "metered": result.metered})


class BatchLane:
    path = "/v1/ratelimit/batch"
    tolerant = True
    _field = "checks"
    _parse = staticmethod(parse_batch)

    def __init__(self, store: Store) -> None:
        self._store = store

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        checks = self._parse(workspace_id, body)
        batch = _BatchResults(len(checks), waiter)
        for operation in checks:
            self._store.submit(operation, _ItemWaiter(batch))

    def render(self, result: Sequence[Result]) -> bytes:
        return _VERDICTS % b",".join([render_verdict(each, False) for each in result])

    async def answer(self, workspace_id: str, body: bytes) -> bytes:
        """Reads, submits and renders a batch in steps. A workspace's batches take turns."""
        turn: Kind = ("checks", workspace_id)
        await take_turn(turn)
        checks, per_step = await self._parse_in_steps(workspace_id, body, turn)
        results: asyncio.Future[Sequence[Result]] = asyncio.get_running_loop().create_future()
        batch = _BatchResults(len(checks), results)
        try:
            async for step in in_steps(checks, per_step, turn):
                for operation in step:
                    self._store.submit(operation, _ItemWaiter(batch))
            steps = in_steps(await results, per_step, turn)
        finally:
            results.cancel()  # If the client has gone, the store drops what it has not yet sent.
        return _VERDICTS % b",".join([render_verdict(r, False) async for s in steps for r in s])

    async def _parse_in_steps(
        self, workspace_id: str, body: bytes, turn: Kind
    ) -> tuple[list[Operation], int]:
        """Returns the operations, and how many of them are a step's worth.

        Each step reads some items as a batch of their own. A body that can't be read that way, as
        when it is invalid, is read whole.
        """
        parse = partial(self._parse, workspace_id)
        items = batch_items(body, self._field) if len(body) > MAX_BODY_BYTES else None
        if items and (per_step := MAX_BODY_BYTES // max(map(len, items))):
            part = b'{"%b":[%%b]}' % self._field.encode()
            with suppress(TidegateError):
                steps = in_steps(items, per_step, turn)
                return [each async for s in steps for each in parse(part % b",".join(s))], per_step
        return await parse_traffic(parse, body), ITEMS_PER_STEP


class OperationsLane(BatchLane):
    path = "/v1/ratelimit/operations"
    _field = "operations"
    _parse = staticmethod(parse_operations)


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

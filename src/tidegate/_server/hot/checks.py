"""Defines the lanes under /v1/ratelimit, which the fast lane and the ASGI routes share."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from tidegate._core.errors import TidegateError
from tidegate._core.operations import Operation, Result
from tidegate._counters.store import Store, Waiter
from tidegate._server.hot.heads import MAX_BODY_BYTES
from tidegate._server.hot.lanes import Lane, LaneWaiter
from tidegate._server.hot.parsing import batch_items, parse_batch, parse_check, parse_reset
from tidegate._server.hot.rendering import (
    render_applied,
    render_batch_item,
    render_reserve,
    render_verdict,
    render_with_applied,
)
from tidegate._server.hot.reservation_parsing import (
    parse_adjustment,
    parse_operations,
    parse_reserve,
)
from tidegate._server.metrics.load import Load
from tidegate._server.time_sharing import ITEMS_PER_STEP, Kind, in_steps, parse_traffic, take_turn

_VERDICTS = b'{"verdicts":[%b]}'
_LONG_QUEUE, _STEPS_AHEAD, _PAUSE_SECONDS = 1_000, 3, 0.005


class OperationLane:
    """A lane whose body is one operation."""

    tolerant = True

    def __init__(
        self,
        name: str,
        parse: Callable[[str, bytes], Operation],
        render: Callable[[Result], bytes],
        store: Store,
    ) -> None:
        self.path, self.render = f"/v1/ratelimit/{name}", render
        self._parse, self._store = parse, store

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        operation = self._parse(workspace_id, body)
        self._store.submit(
            operation, waiter if operation.hold is None else _kept(operation, waiter)
        )

    async def answer(self, workspace_id: str, body: bytes) -> bytes:
        operation = await parse_traffic(partial(self._parse, workspace_id), body)
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._store.submit(operation, _kept(operation, result))
        return self.render(await result)


class BatchLane:
    """A lane whose body has a list of operations under `field`. They run in order."""

    tolerant = True

    def __init__(
        self,
        name: str,
        field: str,
        parse: Callable[[str, bytes], list[Operation]],
        store: Store,
        load: Load,
    ) -> None:
        self.path = f"/v1/ratelimit/{name}"
        self._field, self._parse, self._store, self._load = field, parse, store, load

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        checks = self._parse(workspace_id, body)
        batch = BatchResults(len(checks), waiter)
        for operation in checks:
            self._store.submit(operation, _kept(operation, ItemWaiter(batch)))

    def render(self, result: Sequence[Result]) -> bytes:
        return _VERDICTS % b",".join([render_batch_item(each) for each in result])

    async def answer(self, workspace_id: str, body: bytes) -> bytes:
        """Reads, submits and renders a batch in steps. A workspace's batches take turns."""
        turn: Kind = ("checks", workspace_id)
        await take_turn(turn)
        checks, per_step = await self._parse_in_steps(workspace_id, body, turn)
        results: asyncio.Future[Sequence[Result]] = asyncio.get_running_loop().create_future()
        batch = BatchResults(len(checks), results)
        try:
            async for step in in_steps(checks, per_step, turn):
                # A burst of large batches is slowed here, since the queue could only shed it.
                while (
                    self._load.queued > _LONG_QUEUE
                    and batch.unanswered() >= _STEPS_AHEAD * per_step
                ):
                    await asyncio.sleep(_PAUSE_SECONDS)
                for operation in step:
                    self._store.submit(operation, _kept(operation, ItemWaiter(batch)))
            steps = in_steps(await results, per_step, turn)
        finally:
            results.cancel()  # If the client has gone, the store drops what it has not yet sent.
        return _VERDICTS % b",".join([render_batch_item(r) async for s in steps for r in s])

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


def check_lanes(store: Store, load: Load) -> dict[str, Lane]:
    """Returns the lanes by the last part of their paths."""
    lanes: list[Lane] = [
        OperationLane("check", parse_check, render_verdict, store),
        BatchLane("batch", "checks", parse_batch, store, load),
        BatchLane("operations", "operations", parse_operations, store, load),
        OperationLane("reset", parse_reset, render_applied, store),
        OperationLane("reserve", parse_reserve, render_reserve, store),
        OperationLane("amend", partial(parse_adjustment, "amend"), render_with_applied, store),
        OperationLane("settle", partial(parse_adjustment, "settle"), render_applied, store),
        OperationLane("cancel", partial(parse_adjustment, "cancel"), render_applied, store),
        OperationLane("renew", partial(parse_adjustment, "renew"), render_applied, store),
    ]
    return {lane.path.rpartition("/")[2]: lane for lane in lanes}


def _kept(operation: Operation, waiter: Waiter) -> Waiter:
    """Keeps an ending from being dropped if its client hangs up, as any other operation is."""
    return _EndingWaiter(waiter) if operation.kind in ("settle", "cancel") else waiter


class _EndingWaiter(msgspec.Struct, gc=False):
    waiter: Waiter

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self.waiter.get_loop()

    def done(self) -> bool:
        return False

    def set_result(self, result: Result) -> None:
        if not self.waiter.done():
            self.waiter.set_result(result)


class BatchResults:
    __slots__ = ("missing", "results", "waiter")

    def __init__(self, count: int, waiter: LaneWaiter) -> None:
        self.missing = count
        self.waiter = waiter
        self.results: list[Any] = []

    def unanswered(self) -> int:
        return self.results.count(None)


class ItemWaiter:
    """Puts one result in its place in a batch. Results may arrive out of order in an outage."""

    __slots__ = ("_batch", "_index")

    def __init__(self, batch: BatchResults) -> None:
        self._batch = batch
        self._index = len(batch.results)
        batch.results.append(None)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._batch.waiter.get_loop()

    def done(self) -> bool:
        return self._batch.waiter.done()

    def set_result(self, result: Any) -> None:
        batch = self._batch
        batch.results[self._index] = result
        batch.missing -= 1
        if not batch.missing:
            batch.waiter.set_result(batch.results)

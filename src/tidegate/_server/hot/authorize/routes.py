"""Serves authorize, and takes its reservations on the routes that adjust any other."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from tidegate._core.errors import TidegateError
from tidegate._server.hot.authorize import shapes
from tidegate._server.hot.authorize.answers import decision_fields, encode, reply_fields
from tidegate._server.hot.authorize.deciding import Authorizer, Decision
from tidegate._server.hot.authorize.parts import PREFIX
from tidegate._server.hot.authorize.shapes import Asker, Change
from tidegate._server.hot.checks import BatchResults, ItemWaiter
from tidegate._server.hot.heads import MAX_BODY_BYTES
from tidegate._server.hot.key_cache import NotCached
from tidegate._server.hot.lanes import Lane, LaneWaiter, answer_through_asgi
from tidegate._server.hot.reservation_parsing import read_adjustment
from tidegate._server.time_sharing import in_steps, parse_traffic
from tidegate._server.web.openapi import documented_body
from tidegate._server.web.routing import api_router

_QUOTED_PREFIX = f'"{PREFIX}'.encode()


def _future() -> asyncio.Future[Any]:
    return asyncio.get_running_loop().create_future()


class AuthorizeLane:
    path = "/v1/authorize"
    tolerant = False

    def __init__(self, authorizer: Authorizer) -> None:
        self._authorizer = authorizer

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        self._authorizer.decide_now(*shapes.parse_request(workspace_id, body), waiter)

    def render(self, result: Decision) -> bytes:
        return encode(decision_fields(result))

    async def answer(self, workspace_id: str, body: bytes) -> bytes:
        asker, question = await parse_traffic(partial(shapes.parse_request, workspace_id), body)
        await self._authorizer.decide(asker, question, decision := _future())
        return self.render(await decision)


class AuthorizeBatchLane:
    """Takes an SDK's requests and endings together. A call that fails does not stop the others."""

    path = "/v1/authorize/batch"
    tolerant = True  # Endings outlast the database. Keys are not judged from a stale cache.

    def __init__(self, authorizer: Authorizer) -> None:
        self._authorizer = authorizer

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        asker, calls, may_wait = shapes.parse_batch(workspace_id, body)
        if may_wait:
            raise TidegateError("DATABASE_UNAVAILABLE")  # This leaves the batch to `answer`.
        self._refuse_absent_project(asker)
        batch = BatchResults(len(calls), waiter)
        for call in calls:
            self._run(asker, call, ItemWaiter(batch))

    def render(self, result: Sequence[Any]) -> bytes:
        return encode({"replies": [reply_fields(reply) for reply in result]})

    async def answer(self, workspace_id: str, body: bytes) -> bytes:
        asker, calls, may_wait = await parse_traffic(
            partial(shapes.parse_batch, workspace_id), body
        )
        self._refuse_absent_project(asker)
        batch = BatchResults(len(calls), replies := _future())
        per_step = max(MAX_BODY_BYTES // max(map(len, calls)), 1)
        try:
            async for step in in_steps(calls, per_step, ("checks", workspace_id)):
                for call in step:
                    if may_wait:
                        await self._run_patiently(asker, call, ItemWaiter(batch))
                    else:
                        self._run(asker, call, ItemWaiter(batch))
            return self.render(await replies)
        finally:
            replies.cancel()  # If the client has gone, the store drops what it has not yet sent.

    def _refuse_absent_project(self, asker: Asker) -> None:
        try:
            self._authorizer.keys.view_now(asker.workspace_id, asker.project_id, ())
        except NotCached:
            return

    def _run(self, asker: Asker, raw: msgspec.Raw, waiter: LaneWaiter) -> None:
        try:
            call = shapes.parse_call(raw)
            if isinstance(call, Change):
                self._authorizer.change(asker.workspace_id, call, waiter)
            else:
                self._authorizer.decide_now(asker, call, waiter)
        except TidegateError as error:
            if not waiter.done():
                waiter.set_result(error if error.code == "VALIDATION_FAILED" else None)

    async def _run_patiently(self, asker: Asker, raw: msgspec.Raw, waiter: LaneWaiter) -> None:
        try:
            call = shapes.parse_call(raw)
            if isinstance(call, Change):
                self._authorizer.change(asker.workspace_id, call, waiter)
            else:
                await self._authorizer.decide(asker, call, waiter)
        except TidegateError as error:
            if error.code != "VALIDATION_FAILED":
                raise
            waiter.set_result(error)


class AdjustmentLane:
    """Stands before the lane that amends, settles, cancels or renews a reservation."""

    def __init__(self, lane: Lane, authorizer: Authorizer) -> None:
        self.path, self.tolerant, self.render = lane.path, lane.tolerant, lane.render
        self._lane, self._authorizer = lane, authorizer
        self._step: Any = lane.path.rpartition("/")[2]

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        if _QUOTED_PREFIX in body and (change := self._parse(body)):
            self._authorizer.change(workspace_id, change, waiter)
        else:
            self._lane.start(workspace_id, body, waiter)

    async def answer(self, workspace_id: str, body: bytes) -> bytes:
        if _QUOTED_PREFIX in body and (change := await parse_traffic(self._parse, body)):
            self._authorizer.change(workspace_id, change, result := _future())
            return self.render(await result)
        return await self._lane.answer(workspace_id, body)

    def _parse(self, body: bytes) -> Change | None:
        token, amounts, lease_ms = read_adjustment(self._step, body)
        return (
            Change(self._step, token, dict(amounts), lease_ms) if token.startswith(PREFIX) else None
        )


def with_authorize(checks: dict[str, Lane], authorizer: Authorizer) -> dict[str, Lane]:
    """Returns the check lanes and authorize's own, by name."""
    lanes = dict(checks)
    for name in ("amend", "settle", "cancel", "renew"):
        lanes[name] = AdjustmentLane(checks[name], authorizer)
    lanes["authorize"] = AuthorizeLane(authorizer)
    lanes["authorize_batch"] = AuthorizeBatchLane(authorizer)
    return lanes


def authorize_routes(lanes: dict[str, Lane]) -> list[APIRouter]:
    single = api_router("Authorize", "runtime")
    batch = api_router("Authorize", "runtime", tolerant=True)

    @single.post(
        "/authorize",
        response_model=shapes.Authorization,
        openapi_extra=documented_body(shapes.AuthorizeRequest),
    )
    async def authorize(request: Request) -> Response:
        """Decide a request as the middleware does, and charge it. A refusal is a 200 too."""
        return await answer_through_asgi(lanes["authorize"], request)

    @batch.post(
        "/authorize/batch",
        response_model=shapes.AuthorizeReplies,
        openapi_extra=documented_body(shapes.AuthorizeBatch),
    )
    async def authorize_batch(request: Request) -> Response:
        """For Tidegate's own SDKs: decide several requests, and end others."""
        return await answer_through_asgi(lanes["authorize_batch"], request)

    return [single, batch]

"""Serves the verify route, which judges an API key from the cache and then checks its limits."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, TypeAdapter

from tidegate._core.api_keys import Digests, Env, api_key_digests, metadata_of
from tidegate._core.bounds import CHECK_COST
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.json_input import parse_json
from tidegate._core.operations import Operation, Result
from tidegate._core.project_view import Judgement, ProjectView
from tidegate._core.subjects import UUID_PATTERN
from tidegate._core.units import NO_AMOUNTS, read_amounts
from tidegate._core.usage import UsageTally
from tidegate._counters.clock import Clock
from tidegate._counters.store import Store
from tidegate._server.hot import shapes
from tidegate._server.hot.key_cache import KeyCache
from tidegate._server.hot.lanes import LaneWaiter, answer_through_asgi
from tidegate._server.hot.parsing import UsualAmounts, usual_namespace
from tidegate._server.hot.rendering import render_verdict
from tidegate._server.time_sharing import parse_traffic
from tidegate._server.web.fields import Amounts, Uuid, validate
from tidegate._server.web.openapi import documented_body
from tidegate._server.web.routing import api_router

Tallies = Callable[[str, str, str], UsageTally]
"""The tally for a workspace, project and env."""


class VerifyRequest(shapes.TrafficBody):
    project_id: Uuid
    key: str = Field(repr=False)
    env: Env | None = Field(None, description="`live` if left out.")
    client_id: str | None = Field(None, description="Whom a partner key acts for.")
    cost: shapes.Cost | None = Field(None, description="1 if left out. 0 spends nothing.")
    amounts: Amounts | None = Field(None, description="Of units that the policy declares.")


class Verification(BaseModel):
    valid: bool = Field(description="About the key and its client. Its limits are in `verdict`.")
    code: str | None = Field(description="Why it is not valid.")
    key_id: str | None
    tenant_id: str | None
    external_id: str | None
    plan: str | None
    permissions: list[str] | None = Field(
        description="Null for an unrestricted key. One that is not valid has none."
    )
    metadata: dict[str, Any] = Field(description="The tenant's, with the key's over it.")
    verdict: shapes.Verdict | None


class _UsualRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The usual body. Whatever this refuses is judged by VerifyRequest."""

    project_id: Annotated[str, msgspec.Meta(pattern=rf"\A{UUID_PATTERN}\Z")]
    key: str
    env: Env = "live"
    client_id: str | None = None
    cost: Annotated[int, msgspec.Meta(ge=CHECK_COST.least, le=CHECK_COST.most)] = 1
    amounts: UsualAmounts | None = None


_decode = msgspec.json.Decoder(_UsualRequest).decode
_encode = msgspec.json.Encoder().encode
_REQUEST = TypeAdapter(VerifyRequest)


def _parse(body: bytes) -> _UsualRequest:
    try:
        request = _decode(body)
        request.project_id = request.project_id.lower()
        if request.amounts:
            request.amounts = read_amounts(request.amounts)
        return request
    except (ValueError, msgspec.DecodeError, TidegateError):
        return _UsualRequest(**validate(_REQUEST, parse_json(body)).model_dump(exclude_none=True))


class VerifyLane:
    path = "/v1/keys/verify"
    tolerant = False

    def __init__(self, keys: KeyCache, store: Store, tallies: Tallies, clock: Clock) -> None:
        self._keys = keys
        self._store = store
        self._tallies = tallies
        self._clock = clock

    def start(self, workspace_id: str, body: bytes, waiter: LaneWaiter) -> None:
        request = _parse(body)
        digests = api_key_digests(request.key, request.env)
        view = self._keys.view_now(workspace_id, request.project_id, digests)
        self._decide(workspace_id, request, digests, view, waiter)

    async def answer(self, workspace_id: str, body: bytes) -> bytes:
        """Does what `start` and `render` do, but may wait for the database."""
        request = await parse_traffic(_parse, body)
        digests = api_key_digests(request.key, request.env)
        view = await self._keys.view(workspace_id, request.project_id, digests)
        result: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._decide(workspace_id, request, digests, view, result)
        return self.render(await result)

    def render(self, result: tuple[Judgement, Result | None]) -> bytes:
        judgement, check = result
        key, tenant = judgement.key, judgement.tenant
        return _encode(
            {
                "valid": judgement.code is None,
                "code": judgement.code,
                "key_id": key and key.id,
                "tenant_id": tenant and tenant.id,
                "external_id": tenant and tenant.external_id,
                "plan": tenant and tenant.plan,
                "permissions": key.permissions if key and not judgement.code else (),
                "metadata": metadata_of(tenant, key) if tenant else {},
                "verdict": None if check is None else msgspec.Raw(render_verdict(check)),
            }
        )

    def _decide(
        self,
        workspace_id: str,
        request: _UsualRequest,
        digests: Digests,
        view: ProjectView,
        waiter: LaneWaiter,
    ) -> None:
        amounts = request.amounts or NO_AMOUNTS
        for unit in amounts:
            if problem := view.policy._unit_problem([unit]):
                raise invalid(f"amounts.{unit}", problem)
        judgement = view.judge(digests, request.client_id, self._clock())
        key, tenant = judgement.key, judgement.tenant
        if judgement.code or key is None or tenant is None:
            waiter.set_result((judgement, None))
            return
        operation = Operation(
            "check" if request.cost else "peek",
            view.limits(key, tenant, judgement.overrides, tuple(amounts)),
            usual_namespace(workspace_id, request.project_id, request.env),
            tenant.id,
            judgement.subject,
            request.cost,
            None,
            amounts,
            None,
            tenant.billing_in(request.env),
        )
        self._store.submit(
            operation, _UsageWaiter(self._tallies, workspace_id, request, judgement, waiter)
        )


class _UsageWaiter(msgspec.Struct):
    """Adds a result to usage on its way to the lane's waiter."""

    tallies: Tallies
    workspace_id: str
    request: _UsualRequest
    judgement: Judgement
    waiter: LaneWaiter

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self.waiter.get_loop()

    def done(self) -> bool:
        return self.waiter.done()

    def set_result(self, result: Result) -> None:
        request, key = self.request, self.judgement.key
        if request.cost and key is not None:
            self.tallies(self.workspace_id, request.project_id, request.env).add(
                result.now_ms,
                key.tenant_id,
                key.id,
                "",
                result.allowed,
                request.cost,
                result.denied_limit,
                result.operation.amounts,
                result.shadow_denied_by,
                result.metered,
            )
        self.waiter.set_result((self.judgement, result))


def verify_routes(lane: VerifyLane) -> APIRouter:
    router = api_router("API keys", "runtime")

    @router.post(
        "/keys/verify", response_model=Verification, openapi_extra=documented_body(VerifyRequest)
    )
    async def verify_key(request: Request) -> Response:
        """Judge an API key and charge its limits. A bad key and a denial are both 200s."""
        return await answer_through_asgi(lane, request)

    return router

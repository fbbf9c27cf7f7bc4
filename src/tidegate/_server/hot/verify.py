"""The verify route: judge an API key from the cache, then check its limits."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, TypeAdapter

from tidegate._core.api_keys import Env, api_key_digest
from tidegate._core.bounds import CHECK_COST
from tidegate._core.errors import TidegateError
from tidegate._core.json_input import parse_json
from tidegate._core.project_view import Judgement, ProjectView
from tidegate._core.subjects import UUID_PATTERN, project_space
from tidegate._core.usage import UsageTally
from tidegate._core.verdict import Verdict
from tidegate._counters.clock import Clock
from tidegate._counters.store import Store
from tidegate._server.hot import shapes
from tidegate._server.hot.key_cache import KeyCache
from tidegate._server.hot.lanes import Reply
from tidegate._server.hot.rendering import render_verdict
from tidegate._server.web.bodies import read_body
from tidegate._server.web.fields import Uuid, validate
from tidegate._server.web.openapi import documented_body
from tidegate._server.web.routing import Authenticated, api_router

Tallies = Callable[[str, str, str], UsageTally]
"""The tally for a workspace, project and env."""


class VerifyRequest(shapes.TrafficBody):
    project_id: Uuid
    key: str = Field(repr=False)
    env: Env | None = Field(None, description="`live` if left out.")
    client_id: str | None = Field(None, description="Whom a partner key acts for.")
    cost: shapes.Cost | None = Field(None, description="1 if left out. 0 spends nothing.")


class Verification(BaseModel):
    valid: bool = Field(description="About the key and its client. The quota is in `verdict`.")
    code: str | None = Field(description="Why it is not valid.")
    key_id: str | None
    tenant_id: str | None
    external_id: str | None
    plan: str | None
    verdict: shapes.Verdict | None


class _Question(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The usual body. Whatever this refuses is judged by VerifyRequest."""

    project_id: Annotated[str, msgspec.Meta(pattern=rf"\A{UUID_PATTERN}\Z")]
    key: str
    env: Env = "live"
    client_id: str | None = None
    cost: Annotated[int, msgspec.Meta(ge=CHECK_COST.least, le=CHECK_COST.most)] = 1


_decode = msgspec.json.Decoder(_Question).decode
_encode = msgspec.json.Encoder().encode
_REQUEST = TypeAdapter(VerifyRequest)


def _parse(body: bytes) -> _Question:
    try:
        question = _decode(body)
        question.project_id = question.project_id.lower()
        return question
    except (ValueError, msgspec.DecodeError, TidegateError):
        return _Question(**validate(_REQUEST, parse_json(body)).model_dump(exclude_none=True))


class VerifyLane:
    path = "/v1/keys/verify"
    tolerant = False

    def __init__(self, keys: KeyCache, store: Store, tallies: Tallies, clock: Clock) -> None:
        self._keys = keys
        self._store = store
        self._tallies = tallies
        self._clock = clock

    def start(self, workspace_id: str, body: bytes, reply: Reply) -> None:
        question = _parse(body)
        digest = api_key_digest(question.key, question.env)
        view = self._keys.view_now(workspace_id, question.project_id, digest)
        self._decide(workspace_id, question, digest, view, reply)

    async def answer(self, workspace_id: str, body: bytes) -> bytes:
        """The same, but it may wait for the database."""
        question = _parse(body)
        digest = api_key_digest(question.key, question.env)
        view = await self._keys.view(workspace_id, question.project_id, digest)
        result: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._decide(workspace_id, question, digest, view, result)
        return self.render(await result)

    def render(self, result: tuple[Judgement, Verdict | None]) -> bytes:
        judgement, verdict = result
        key, tenant = judgement.key, judgement.tenant
        return _encode(
            {
                "valid": judgement.code is None,
                "code": judgement.code,
                "key_id": key and key.id,
                "tenant_id": tenant and tenant.id,
                "external_id": tenant and tenant.external_id,
                "plan": tenant and tenant.plan,
                "verdict": None if verdict is None else msgspec.Raw(render_verdict(verdict)),
            }
        )

    def _decide(
        self,
        workspace_id: str,
        question: _Question,
        digest: bytes | None,
        view: ProjectView,
        reply: Reply,
    ) -> None:
        judgement = view.judge(digest, question.client_id, self._clock())
        key, tenant = judgement.key, judgement.tenant
        if judgement.code or key is None or tenant is None:
            reply.set_result((judgement, None))
            return
        self._store.submit(
            view.terms(key, tenant, question.cost),
            project_space(workspace_id, question.project_id, question.env),
            tenant.id,
            judgement.subject,
            _Counting(self._tallies, workspace_id, question, judgement, reply),
        )


class _Counting(msgspec.Struct):
    """Adds a verdict to usage on its way to the reply."""

    tallies: Tallies
    workspace_id: str
    question: _Question
    judgement: Judgement
    reply: Reply

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self.reply.get_loop()

    def done(self) -> bool:
        return self.reply.done()

    def set_result(self, verdict: Verdict) -> None:
        question, key = self.question, self.judgement.key
        if question.cost and key is not None:
            self.tallies(self.workspace_id, question.project_id, question.env).add(
                verdict.now_ms,
                key.tenant_id,
                key.id,
                "",
                verdict.allowed,
                question.cost,
                verdict.denied_by,
            )
        self.reply.set_result((self.judgement, verdict))


def verify_routes(lane: VerifyLane) -> APIRouter:
    router = api_router("API keys", "runtime")

    @router.post(
        "/keys/verify", response_model=Verification, openapi_extra=documented_body(VerifyRequest)
    )
    async def verify_key(caller: Authenticated, request: Request) -> Response:
        """Judge an API key and charge its limits. A bad key and a denial are both 200s."""
        body = await lane.answer(caller.workspace_id, await read_body(request))
        return Response(body, media_type="application/json")

    return router

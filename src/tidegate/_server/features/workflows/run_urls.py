"""Serves the `/runflow` routes. A request is authenticated before any of its body is read."""

import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Request, Response
from sqlalchemy import select

from tidegate._core.api_keys import api_key_digests
from tidegate._core.credentials import key_digest
from tidegate._core.errors import TidegateError
from tidegate._core.permissions import RUNS_PERMISSION, permission_refusal
from tidegate._core.subjects import is_uuid
from tidegate._counters.clock import Clock
from tidegate._sdk.enforcement.api_keys import presented_client, presented_key
from tidegate._server.db.database import Database
from tidegate._server.features.keys.last_use import LastUse
from tidegate._server.features.workflows.admission import wrong_token
from tidegate._server.features.workflows.routes import ANY_BODY, accepted, read_input
from tidegate._server.features.workflows.run_request import RunRequest
from tidegate._server.features.workflows.service import RUN_PATHS, TOKEN_PREFIX
from tidegate._server.features.workflows.shapes import Mode, Started
from tidegate._server.features.workflows.starter import RunStarter
from tidegate._server.features.workflows.sync_runs import SyncRuns
from tidegate._server.features.workflows.tables import workflows
from tidegate._server.hot.key_cache import KeyCache
from tidegate._server.web.bodies import RequestMemory
from tidegate._server.web.errors import Error

MAX_CACHED_WORKFLOWS = 50_000

_FIELDS = ("id", "workspace_id", "project_id", "tenant_id", "env", "queue_id", "mode")
_NO_KEY = "Send an API key as 'Authorization: Bearer …' or in X-API-Key, or the run URL's ?token=."
_PARAMETERS = [
    {"name": "workflow_id", "in": "path", "required": True, "schema": {"type": "string"}},
    {"name": "token", "in": "query", "required": False, "schema": {"type": "string"}},
    {"name": "X-API-Key", "in": "header", "required": False, "schema": {"type": "string"}},
]
_ANY_REPLY: dict[str, Any] = {"content": {"*/*": {"schema": {}}}}


class RunUrls:
    """Authenticates a request to a run URL, and turns it into a `RunRequest`.

    Its cache of workflows may be out of date, so admission checks the mode and the token again.
    """

    def __init__(
        self,
        database: Database,
        keys: KeyCache,
        last_use: LastUse,
        memory: RequestMemory,
        clock: Clock,
    ) -> None:
        self._database = database
        self._keys = keys
        self._last_use = last_use
        self._memory = memory
        self._clock = clock
        self._known: dict[str, Any] = {}

    @asynccontextmanager
    async def run_request(self, request: Request, mode: Mode) -> AsyncIterator[RunRequest]:
        """Yields the run that is asked for. Its input is counted until the block ends."""
        headers: Any = request.headers
        token, key = request.query_params.get("token", "").strip(), presented_key(headers)
        request.scope["query_string"] = b""  # Not even an access log gets the token.
        digest = key_digest(token, TOKEN_PREFIX)
        if token and digest is None:
            raise wrong_token()
        if not token and not key:
            raise TidegateError("API_KEY_MISSING", _NO_KEY)
        workflow = await self._find(request.path_params["workflow_id"].lower(), mode, digest)
        if digest is None:
            await self._verify_key(workflow, key, presented_client(headers))
        with self._memory.holding(request, (workflow.queue_id, mode)):
            yield RunRequest(
                workflow_id=workflow.id,
                queue_id=workflow.queue_id,
                source="webhook",
                input=await read_input(request),
                url_mode=mode,
                token_digest=digest,
            )

    async def _find(self, workflow_id: str, mode: Mode, digest: bytes | None) -> Any:
        row = self._known.get(workflow_id)
        if is_uuid(workflow_id) and not (row and row.mode == mode and _token_matches(digest, row)):
            query = select(*workflows.c[(*_FIELDS, "token_digest")]).filter_by(id=workflow_id)
            async with self._database.read() as connection:
                row = (await connection.execute(query)).first()
            self._known.pop(workflow_id, None)
            if row is not None:
                if len(self._known) >= MAX_CACHED_WORKFLOWS:
                    del self._known[next(iter(self._known))]
                self._known[workflow_id] = row
        if row is None or row.mode != mode:
            raise _no_such_url()
        if not _token_matches(digest, row):
            raise wrong_token()
        return row

    async def _verify_key(self, workflow: Any, key: str, client: str | None) -> None:
        digests = api_key_digests(key, workflow.env)
        view = await self._keys.view(workflow.workspace_id, workflow.project_id, digests)
        judgement = view.judge(digests, client, self._clock())
        if judgement.tenant and judgement.tenant.id != workflow.tenant_id:
            raise _no_such_url()
        if judgement.code:
            raise TidegateError(judgement.code)
        assert judgement.key is not None
        held = judgement.key.permissions
        if held is not None and (refusal := permission_refusal([RUNS_PERMISSION], held)):
            raise refusal
        self._last_use.note(workflow.project_id, judgement.key.id, self._clock())


def _token_matches(digest: bytes | None, workflow: Any) -> bool:
    return digest is None or hmac.compare_digest(digest, workflow.token_digest)


def _no_such_url() -> TidegateError:
    return TidegateError("NOT_FOUND", "There is no such workflow at this URL.")


def run_url_routes(urls: RunUrls, starter: RunStarter, sync_runs: SyncRuns) -> APIRouter:
    errors: Any = {"default": {"model": Error, "description": "An error"}}
    router = APIRouter(tags=["Workflows"], responses=errors)
    extra = ANY_BODY | {"parameters": _PARAMETERS}

    @router.post(
        RUN_PATHS["sync"] + "/{workflow_id}",
        response_class=Response,
        responses={
            200: {"description": "The target's reply", **_ANY_REPLY},
            "default": {"description": "An error, or the target's reply", **_ANY_REPLY},
        },
        openapi_extra=extra,
    )
    async def run_and_wait(request: Request) -> Response:
        """Start a run, and answer with the target's status, content type and body."""
        async with urls.run_request(request, "sync") as run:
            status, headers, body = await sync_runs.run(run)
        return Response(body, status, headers)

    @router.post(
        RUN_PATHS["async"] + "/{workflow_id}",
        status_code=202,
        response_model=Started,
        openapi_extra=extra,
    )
    async def run_later(request: Request) -> Response:
        """Queue a run. It is committed when this answers."""
        async with urls.run_request(request, "async") as run:
            return accepted(await starter.start(run))

    return router

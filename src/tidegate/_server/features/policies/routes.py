"""Serves the routes for policies."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from tidegate._core.errors import invalid
from tidegate._core.policy import Policy
from tidegate._server.features.policies.service import Policies, document_of
from tidegate._server.web.bodies import read_body
from tidegate._server.web.fields import Uuid
from tidegate._server.web.routing import Authenticated, api_router

_EXAMPLE = {"default": {"limits": "1000/hour"}, "plans": {"starter": {"limits": "500/hour"}}}
_BODY = {
    "required": True,
    "content": {
        "application/json": {"schema": {"type": "object"}, "example": _EXAMPLE},
        "application/toml": {"schema": {"type": "string"}},
    },
}


def policy_routes(policies: Policies) -> APIRouter:
    router = api_router("Policies")

    @router.get("/projects/{project_id}/policy", response_model=dict[str, Any])
    async def get_policy(caller: Authenticated, project_id: Uuid) -> Response:
        """Get the policy, with every limit written out. It can be sent back as it is."""
        return await _shown(await policies.get(caller.workspace_id, project_id))

    @router.put(
        "/projects/{project_id}/policy",
        response_model=dict[str, Any],
        openapi_extra={"requestBody": _BODY},
    )
    async def put_policy(caller: Authenticated, project_id: Uuid, request: Request) -> Response:
        """Replace the policy. One that drops a plan in use is a 409."""
        return await _shown(await policies.put(caller, project_id, await _read_file(request)))

    # It has a path of its own, since a server of release 0.1 would ignore a flag and apply it.
    @router.post(
        "/projects/{project_id}/policy/dry-run",
        response_model=dict[str, Any],
        openapi_extra={"requestBody": _BODY},
    )
    async def try_policy(caller: Authenticated, project_id: Uuid, request: Request) -> Response:
        """Answer as replacing the policy would, and change nothing."""
        file = await _read_file(request)
        return await _shown(await policies.put(caller, project_id, file, dry_run=True))

    return router


async def _read_file(request: Request) -> bytes:
    file = await read_body(request)
    if not file.strip():  # That is valid TOML, but far more often a failed `cat`.
        raise invalid("policy", "is empty; send {} for a policy with no plans")
    return file


async def _shown(policy: Policy) -> Response:
    return Response(msgspec.json.encode(await document_of(policy)), media_type="application/json")

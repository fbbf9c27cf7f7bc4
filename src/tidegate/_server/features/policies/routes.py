from typing import Any

from fastapi import APIRouter, Request

from tidegate._core.errors import invalid
from tidegate._server.features.policies.service import Policies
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

    @router.get("/projects/{project_id}/policy")
    async def get_policy(caller: Authenticated, project_id: Uuid) -> dict[str, Any]:
        """The policy with every limit written out. It can be sent back as it is."""
        return (await policies.get(caller.workspace_id, project_id)).document()

    @router.put("/projects/{project_id}/policy", openapi_extra={"requestBody": _BODY})
    async def put_policy(
        caller: Authenticated, project_id: Uuid, request: Request
    ) -> dict[str, Any]:
        """Replace the policy. One that drops a plan in use is a 409."""
        file = await read_body(request)
        if not file.strip():  # That is valid TOML, but far more often a failed `cat`.
            raise invalid("policy", "is empty; send {} for a policy with no plans")
        return (await policies.put(caller, project_id, file)).document()

    return router

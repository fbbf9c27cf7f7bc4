"""Serves the routes for the limits page."""

from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Response

from tidegate._server.features.limits.markdown import as_markdown
from tidegate._server.features.limits.page import limits_page
from tidegate._server.features.policies.service import Policies
from tidegate._server.settings import Settings
from tidegate._server.time_sharing import off_loop
from tidegate._server.web.fields import Uuid
from tidegate._server.web.routing import Authenticated, api_router


def limits_routes(policies: Policies, settings: Settings) -> APIRouter:
    router = api_router("Policies")

    @router.get(
        "/projects/{project_id}/limits",
        response_model=dict[str, Any],
        responses={200: {"content": {"text/markdown": {"schema": {"type": "string"}}}}},
    )
    async def get_limits(
        caller: Authenticated, project_id: Uuid, format: Literal["json", "markdown"] = "json"
    ) -> Response:
        """Get every limit, cap and error code in force, read from the code that enforces it."""
        policy = await policies.get(caller.workspace_id, project_id)
        page = await off_loop(limits_page, policy, settings)
        if format == "markdown":
            return Response(await off_loop(as_markdown, page), media_type="text/markdown")
        return Response(msgspec.json.encode(page), media_type="application/json")

    return router

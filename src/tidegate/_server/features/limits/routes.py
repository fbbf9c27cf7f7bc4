from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from tidegate._server.features.limits.markdown import as_markdown
from tidegate._server.features.limits.page import limits_page
from tidegate._server.features.policies.service import Policies
from tidegate._server.settings import Settings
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
        """Every limit, cap and error code in force, read from the code that enforces it."""
        page = limits_page(await policies.get(caller.workspace_id, project_id), settings)
        if format == "markdown":
            return Response(as_markdown(page), media_type="text/markdown")
        return JSONResponse(page)

    return router

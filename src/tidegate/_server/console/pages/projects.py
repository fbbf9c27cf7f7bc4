"""Every project of the workspace, for when the switch can't list them all."""

from fastapi import Response

from tidegate._server.console.routing import project_router
from tidegate._server.console.visit import Visiting

router = project_router("/projects")


@router.get("")
async def projects_page(visit: Visiting) -> Response:
    page = await visit.services.projects.page(visit.workspace_id, visit.paging())
    return visit.show("projects.html", "/projects", projects=page.body)

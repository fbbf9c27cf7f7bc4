"""Gives each page of the console its context: the operator, the project and the env."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request

from tidegate._core.api_keys import Env
from tidegate._server.console.bounds import ROWS_PER_PAGE
from tidegate._server.console.page_context import PageContext
from tidegate._server.console.services import Services
from tidegate._server.console.sessions import Session
from tidegate._server.db.pages import Page, Paging
from tidegate._server.features.tenants.service import find_tenants
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.web.fields import Uuid

_NOTICES = {
    "project-created": "The project was created.",
    "tenant-created": "The tenant was created. Next, give it a key.",
    "tenant-saved": "Saved. The change is in force, and usage so far still counts.",
    "tenant-deleted": "The tenant was deleted.",
    "key-revoked": "The key was revoked.",
    "client-added": "The client was added.",
    "client-removed": "The client was removed.",
    "policy-applied": "The policy is in force.",
    "redelivering": "The circuit is closed, and the backlog is being sent in order.",
    "skipped": "The delivery was skipped.",
    "run-queued": "The run was queued.",
}


@dataclass
class RequestContext(PageContext):
    """Describes one request of a signed-in operator, inside a project and env."""

    notices = _NOTICES

    session: Session
    projects: Page

    @property
    def root(self) -> str:
        return f"/console/{self.project.id}/{self.env}"

    async def tenants_of(self, rows: Iterable[Any]) -> dict[str, Tenant]:
        async with self.services.database.read() as connection:
            return await find_tenants(connection, (row.tenant_id for row in rows if row.tenant_id))


async def _request_context(request: Request, project_id: Uuid, env: Env) -> RequestContext:
    services: Services = request.app.state.console
    session: Session = request.state.session
    projects = await services.projects.page(session.workspace_id, Paging(ROWS_PER_PAGE))
    project = next((each for each in projects.body["data"] if each.id == project_id), None)
    project = project or await services.projects.get(session.workspace_id, project_id)
    return RequestContext(request, services, session, request.state.form, project, env, projects)


Context = Annotated[RequestContext, Depends(_request_context)]

"""Gives each page of the console its context: the operator, the project and the env."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from tidegate._core.api_keys import Env
from tidegate._core.errors import TidegateError
from tidegate._server.console.bounds import ROWS_PER_PAGE
from tidegate._server.console.deliveries import SKIP_NOTICES
from tidegate._server.console.forms import Link
from tidegate._server.console.names import links_to, told_apart
from tidegate._server.console.page_context import PageContext
from tidegate._server.console.services import Services
from tidegate._server.console.sessions import Session
from tidegate._server.db.pages import Page, Paging
from tidegate._server.web.fields import Uuid

# A notice outlasts the page's refreshes, so it says only what happened, and never how things stand.
_NOTICES = SKIP_NOTICES | {
    "saved": "The change was saved.",
    "project-created": "The project was created.",
    "project-deleted": "The project was deleted.",
    "tenant-created": "The tenant was created.",
    "tenant-deleted": "The tenant was deleted.",
    "usage-reset": "The usage was reset.",
    "credits-granted": "The credits were recorded.",
    "credits-repeated": "That reference had been granted before, so nothing was added.",
    "key-revoked": "The key was revoked.",
    "client-added": "The client was added.",
    "client-removed": "The client was removed.",
    "policy-applied": "The policy was applied.",
    "webhook-deleted": "The webhook was deleted.",
    "test-queued": "A test event was added to the deliveries.",
    "workflow-deleted": "The workflow was deleted.",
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

    @property
    def is_admin(self) -> bool:
        return self.session.role == "admin"

    @property
    def project_links(self) -> dict[str, Link]:
        return told_apart("project", self.projects.body["data"], self.env)

    @asynccontextmanager
    async def attempt(self, name: str) -> AsyncIterator[None]:
        """Does what `Form.attempt` does, and finds the records that an error names."""
        with self.form.attempt(name):
            yield
        if self.form.error:
            self.form.mentions = await self.mentions_in(self.form.error)

    async def mentions_in(self, error: TidegateError) -> dict[str, Link]:
        details = error.details
        return await links_to(self, tenant=[details.get("tenantId")], key=[details.get("keyId")])


async def _request_context(request: Request, project_id: Uuid, env: Env) -> RequestContext:
    services: Services = request.app.state.console
    session: Session = request.state.session
    projects = await services.projects.page(session.workspace_id, Paging(ROWS_PER_PAGE))
    project = next((each for each in projects.body["data"] if each.id == project_id), None)
    project = project or await services.projects.get(session.workspace_id, project_id)
    return RequestContext(request, services, session, request.state.form, project, env, projects)


Context = Annotated[RequestContext, Depends(_request_context)]

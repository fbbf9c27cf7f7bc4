"""One request of a signed-in operator, inside a project and env."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import TypeAdapter

from tidegate._core.api_keys import Env
from tidegate._core.subjects import project_space
from tidegate._server.console.bounds import ROWS_PER_PAGE
from tidegate._server.console.forms import Form
from tidegate._server.console.rendering import render
from tidegate._server.console.services import Services
from tidegate._server.console.sessions import Session
from tidegate._server.db.pages import Page, Paging
from tidegate._server.db.rows import not_found
from tidegate._server.features.tenants.service import find_tenants
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.features.workspaces.projects import Project
from tidegate._server.web.fields import Name, Uuid, validate

_TEXT = TypeAdapter(Name)
# The address names a notice and never holds its words, so that a link can't put words on a page.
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
class Visit:
    request: Request
    services: Services
    session: Session
    form: Form
    projects: Page
    project: Project
    env: Env

    @property
    def workspace_id(self) -> str:
        return self.session.workspace_id

    @property
    def space(self) -> str:
        return project_space(self.workspace_id, self.project.id, self.env)

    @property
    def notice(self) -> str | None:
        return _NOTICES.get(self.request.query_params.get("done", ""))

    def asked(self, name: str, shape: TypeAdapter[Any] = _TEXT) -> Any:
        """A query parameter. None if it is blank."""
        text = self.request.query_params.get(name, "").strip()
        return validate(shape, text, name) if text else None

    def paging(self, name: str = "after") -> Paging:
        return Paging(ROWS_PER_PAGE, self.request.query_params.get(name))

    def require_own(self, noun: str, project_id: str, env: str | None = None) -> None:
        """A page under the address of one project and env shows nothing of another's."""
        if project_id != self.project.id or env not in (None, self.env):
            raise not_found(noun)

    async def tenants_of(self, rows: Iterable[Any]) -> dict[str, Tenant]:
        async with self.services.database.read() as connection:
            return await find_tenants(connection, (row.tenant_id for row in rows if row.tenant_id))

    def url(self, path: str = "", **query: Any) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        return f"/console/{self.project.id}/{self.env}{path}{'?' if given else ''}{given}"

    def url_with(self, path: str, **changes: Any) -> str:
        """`path`, with this request's query but for `changes`."""
        kept = {**self.request.query_params, "done": None} | changes
        given = urlencode({name: value for name, value in kept.items() if value})
        return self.url(path) + (given and f"?{given}")

    def show(self, template: str, path: str, /, **values: Any) -> Response:
        """`path` is the page's own address, which an action's is not."""
        status = self.form.error.status if self.form.error else 200
        health = self.services.store.health()
        return render(
            template, status, visit=self, form=self.form, path=path, health=health, **values
        )

    def done(self, notice: str, path: str) -> Response:
        return RedirectResponse(self.url(path, done=notice), 303)


async def _visit(request: Request, project_id: Uuid, env: Env) -> Visit:
    services: Services = request.app.state.console
    session: Session = request.state.session
    projects = await services.projects.page(session.workspace_id, Paging(ROWS_PER_PAGE))
    project = next((each for each in projects.body["data"] if each.id == project_id), None)
    project = project or await services.projects.get(session.workspace_id, project_id)
    return Visit(request, services, session, request.state.form, projects, project, env)


Visiting = Annotated[Visit, Depends(_visit)]

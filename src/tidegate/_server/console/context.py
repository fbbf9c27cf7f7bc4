"""Gives each page its request context: the services, the session, the project and the env."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import TypeAdapter

from tidegate._core.api_keys import Env
from tidegate._core.subjects import project_namespace
from tidegate._counters.clock import Clock
from tidegate._counters.store import Store
from tidegate._server.console.bounds import ROWS_PER_PAGE
from tidegate._server.console.forms import Form
from tidegate._server.console.ranking import TenantRanking
from tidegate._server.console.rendering import render
from tidegate._server.console.sessions import Session, Sessions
from tidegate._server.db.database import Database
from tidegate._server.db.pages import Page, Paging
from tidegate._server.db.rows import not_found
from tidegate._server.features.audit.service import Audit
from tidegate._server.features.keys.service import Keys
from tidegate._server.features.policies.service import Policies
from tidegate._server.features.tenants.clients import Clients
from tidegate._server.features.tenants.service import Tenants, find_tenants
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.features.usage.service import Usage
from tidegate._server.features.webhooks.backlog import Backlog
from tidegate._server.features.webhooks.service import Webhooks
from tidegate._server.features.workflows.history import Runs
from tidegate._server.features.workflows.service import Workflows
from tidegate._server.features.workflows.starter import RunStarter
from tidegate._server.features.workspaces.projects import Project, Projects
from tidegate._server.settings import Settings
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


@dataclass(frozen=True, kw_only=True)
class Services:
    """Holds the services that the console's pages call."""

    settings: Settings
    clock: Clock
    database: Database
    store: Store
    sessions: Sessions
    ranking: TenantRanking
    audit: Audit
    projects: Projects
    policies: Policies
    tenants: Tenants
    clients: Clients
    keys: Keys
    usage: Usage
    webhooks: Webhooks
    backlog: Backlog
    workflows: Workflows
    runs: Runs
    starter: RunStarter


@dataclass
class RequestContext:
    """Describes one request of a signed-in operator, inside a project and env."""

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
    def namespace(self) -> str:
        return project_namespace(self.workspace_id, self.project.id, self.env)

    @property
    def notice(self) -> str | None:
        return _NOTICES.get(self.request.query_params.get("done", ""))

    def query(self, name: str, shape: TypeAdapter[Any] = _TEXT) -> Any:
        """Returns a validated query parameter, or None if it is blank."""
        text = self.request.query_params.get(name, "").strip()
        return validate(shape, text, name) if text else None

    def paging(self, name: str = "after") -> Paging:
        return Paging(ROWS_PER_PAGE, self.request.query_params.get(name))

    def require_own(self, noun: str, project_id: str, env: str | None = None) -> None:
        """Raises NOT_FOUND for a record that belongs to another project or env."""
        if project_id != self.project.id or env not in (None, self.env):
            raise not_found(noun)

    async def tenants_of(self, rows: Iterable[Any]) -> dict[str, Tenant]:
        async with self.services.database.read() as connection:
            return await find_tenants(connection, (row.tenant_id for row in rows if row.tenant_id))

    def url(self, path: str = "", **query: Any) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        return f"/console/{self.project.id}/{self.env}{path}{'?' if given else ''}{given}"

    def url_with(self, path: str, **changes: Any) -> str:
        """Returns the URL of `path` with this request's query, after applying `changes` to it."""
        kept = {**self.request.query_params, "done": None} | changes
        given = urlencode({name: value for name, value in kept.items() if value})
        return self.url(path) + (given and f"?{given}")

    def render(self, template: str, path: str, /, **values: Any) -> Response:
        """Renders a page. `path` is the page's own address, even when an action is rendering it."""
        status = self.form.error.status if self.form.error else 200
        health = self.services.store.health()
        return render(
            template, status, ctx=self, form=self.form, path=path, health=health, **values
        )

    def redirect(self, notice: str, path: str) -> Response:
        """Redirects to `path` after a successful action, where the named notice is shown."""
        return RedirectResponse(self.url(path, done=notice), 303)


async def _request_context(request: Request, project_id: Uuid, env: Env) -> RequestContext:
    services: Services = request.app.state.console
    session: Session = request.state.session
    projects = await services.projects.page(session.workspace_id, Paging(ROWS_PER_PAGE))
    project = next((each for each in projects.body["data"] if each.id == project_id), None)
    project = project or await services.projects.get(session.workspace_id, project_id)
    return RequestContext(request, services, session, request.state.form, projects, project, env)


Context = Annotated[RequestContext, Depends(_request_context)]

"""Installs the console's routes, in the order that they are matched."""

from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from tidegate._server.console import access
from tidegate._server.console.pages import (
    audit,
    billing,
    keys,
    monitor,
    overview,
    policy,
    projects,
    tenant,
    tenant_limits,
    tenants,
    webhooks,
    workflows,
)
from tidegate._server.console.routing import no_such_page, open_router
from tidegate._server.console.services import Services

_PAGES = (
    overview,
    projects,
    tenants,
    tenant,
    tenant_limits,
    billing,
    keys,
    policy,
    webhooks,
    monitor,
    workflows,
    audit,
)
SIGNED_IN_ROUTERS = (access.signed_in_routes, *(page.router for page in _PAGES))

_fallback = open_router()


@_fallback.get("/{path:path}")
async def _missing(request: Request, path: str) -> Response:
    if path.endswith("/"):
        query = request.url.query
        return RedirectResponse(f"/console/{quote(path.rstrip('/'))}{query and '?'}{query}", 303)
    raise no_such_page()


class Assets(StaticFiles):
    """Serves the styles, scripts and images. Those of the given packages go before these."""

    def __init__(self, *packages: str) -> None:
        super().__init__(packages=[(each, "static") for each in (*packages, __package__)])

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        # Revalidated on each use, so that an upgrade never pairs new pages with an old script.
        response.headers["Cache-Control"] = "no-cache"
        return response


def install_console(app: FastAPI, services: Services) -> None:
    app.state.console = services
    app.mount("/console/static", Assets())
    for router in (access.open_routes, *SIGNED_IN_ROUTERS, _fallback):
        app.router.routes += router.routes

"""Installs the portal's routes, in the order that they are matched."""

from fastapi import FastAPI, Response

from tidegate._server.console.routing import no_such_page
from tidegate._server.console.site import Assets
from tidegate._server.portal import access
from tidegate._server.portal.pages import keys, runs, usage, webhooks
from tidegate._server.portal.rendering import ROOT
from tidegate._server.portal.routing import Portal, session_router

_fallback = session_router(None)


@_fallback.get("/{path:path}")
async def _missing() -> Response:
    raise no_such_page()


def install_portal(app: FastAPI, portal: Portal) -> None:
    app.state.portal = portal
    app.mount(f"{ROOT}/static", Assets(__package__))
    pages = (page.router for page in (usage, keys, webhooks, runs))
    for router in (access.open_routes, access.session_routes, *pages, _fallback):
        app.router.routes += router.routes

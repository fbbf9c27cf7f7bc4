"""Opens a session from a link, and ends it."""

from typing import Any

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from tidegate._server.console.access import cookie_options
from tidegate._server.portal.context import Context
from tidegate._server.portal.links import Grant
from tidegate._server.portal.rendering import ROOT, render
from tidegate._server.portal.routing import (
    COOKIE,
    find_grant,
    find_session,
    open_router,
    portal_of,
    session_router,
)

open_routes, session_routes = open_router(), session_router(None)


@open_routes.get("/link")
async def link_page(request: Request) -> Response:
    """Asks for a click, since a mail scanner follows links but sends no forms."""
    link = await _find_link(request)
    if link and link.is_valid:
        return render("link.html", 200, link)
    return await _ended_link(request, link)


@open_routes.post("/link")
async def open_session(request: Request) -> Response:
    portal, link = portal_of(request), await _find_link(request)
    if not (link and link.is_valid and (token := await portal.links.spend(link))):
        return await _ended_link(request, link)
    portal.admission.remember(token, link.tenant_id)
    response = RedirectResponse(f"{ROOT}/{link.can[0]}", 303)
    # The cookie outlasts the session, so that the page for an ended one can lead to the vendor.
    options: dict[str, Any] = cookie_options(request) | {"path": ROOT}
    response.set_cookie(COOKIE, token, **options)
    return response


@session_routes.get("")
@session_routes.get("/")
async def home(ctx: Context) -> Response:
    return RedirectResponse(ctx.url(f"/{ctx.session.can[0]}"), 303)


@session_routes.post("/sign-out")
async def sign_out(ctx: Context) -> Response:
    await portal_of(ctx.request).links.close(ctx.session)
    return RedirectResponse(ROOT, 303)


async def _find_link(request: Request) -> Grant | None:
    token = request.query_params.get("token", "")
    return await find_grant(request, portal_of(request).links.find_link, token)


async def _ended_link(request: Request, link: Grant | None) -> Response:
    """Says that a link is no good, and offers this browser's session if it is the same tenant's."""
    session = await find_session(request) if link else None
    is_own = link and session and (session.tenant_id, session.env) == (link.tenant_id, link.env)
    current = session if is_own and session and session.is_valid else None
    return render("ended.html", 410 if link else 404, link, what="link", current=current)

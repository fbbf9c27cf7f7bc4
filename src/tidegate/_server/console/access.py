"""Signs operators in and out, and leads them to a project."""

import secrets
from typing import Any

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from tidegate._core.errors import TidegateError
from tidegate._server.console.bounds import SESSION_SECONDS
from tidegate._server.console.forms import Form
from tidegate._server.console.rendering import render
from tidegate._server.console.routing import COOKIE, open_router, signed_in_router
from tidegate._server.console.services import Services
from tidegate._server.console.submissions import acting_once, submission_id
from tidegate._server.db.pages import Paging
from tidegate._server.features.workspaces.projects import NewProject
from tidegate._server.web.authentication import Authenticator
from tidegate._server.web.routing import also_for

_SIGN_IN_BYTES = 16_384
_NOT_A_KEY = "That is not a valid secret key. Check that it is whole, and has not been revoked."

open_routes, signed_in_routes = open_router(), signed_in_router()


@open_routes.get("/sign-in")
async def sign_in_page(request: Request) -> Response:
    return render("sign_in.html", problem=None, next=request.query_params.get("next", ""))


@open_routes.post("/sign-in")
async def sign_in(request: Request) -> Response:
    services: Services = request.app.state.console
    authenticator: Authenticator = request.app.state.authenticator
    form = await Form.read(request, _SIGN_IN_BYTES)
    wanted = form.text("next") or ""
    try:
        principal = await authenticator.authenticate_key(form.text("key") or "", request)
        if principal.role not in ("admin", "support"):
            message = f"That is a {principal.role} key. Sign in with an admin or a support key."
            raise TidegateError("FORBIDDEN", message)
    except TidegateError as error:
        problem = _NOT_A_KEY if error.code == "UNAUTHENTICATED" else error.message
        page = render("sign_in.html", error.status, problem=problem, next=wanted)
        page.headers.update(error.headers)
        return page
    response = RedirectResponse(wanted if wanted.startswith("/console/") else "/console", 303)
    token = await services.sessions.open(principal.key_id)
    response.set_cookie(COOKIE, token, SESSION_SECONDS, **cookie_options(request))
    return response


@signed_in_routes.post("/sign-out")
@also_for("support")
async def sign_out(request: Request) -> Response:
    await request.app.state.console.sessions.close(request.state.session.token)
    response = RedirectResponse("/console/sign-in", 303)
    response.delete_cookie(COOKIE, **cookie_options(request))
    return response


@signed_in_routes.get("")
@signed_in_routes.get("/")
async def home(request: Request) -> Response:
    services: Services = request.app.state.console
    oldest = await services.projects.page(request.state.session.workspace_id, Paging(1))
    found = oldest.body["data"]
    address = f"/console/{found[0].id}/live" if found else "/console/projects"
    return RedirectResponse(address + (request.url.query and f"?{request.url.query}"), 303)


@signed_in_routes.get("/projects")
async def new_project_page(request: Request) -> Response:
    form: Form = request.state.form
    status = form.error.status if form.error else 200
    once = secrets.token_urlsafe(16)
    return render("new_project.html", status, form=form, session=request.state.session, once=once)


@signed_in_routes.post("/projects")
async def create_project(request: Request) -> Response:
    services: Services = request.app.state.console
    form: Form = request.state.form
    with form.attempt("new-project"):
        actor = acting_once(request.state.session, submission_id(form, request.url.path))
        made = await services.projects.create(actor, form.body(NewProject, "name"))
        return RedirectResponse(f"/console/{made.id}/live?done=project-created", 303)
    return await new_project_page(request)


def cookie_options(request: Request) -> dict[str, Any]:
    # Any sender is believed here, since claiming TLS only makes its own cookie stricter.
    headers = request.headers
    claims = (request.url.scheme, headers.get("x-forwarded-proto", ""), headers.get("origin", ""))
    secure = any(claim.lower().startswith("https") for claim in claims)
    return {"path": "/console", "httponly": True, "samesite": "lax", "secure": secure}

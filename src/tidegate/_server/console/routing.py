"""Applies what every page shares: access control, security headers and error pages."""

import hmac
import logging
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from tidegate._core.bounds import MAX_JSON_BYTES
from tidegate._core.errors import TidegateError
from tidegate._server.console.forms import Form
from tidegate._server.console.rendering import finished, render
from tidegate._server.console.services import Services
from tidegate._server.web.routing import also_for

COOKIE = "tidegate_session"

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

_Handler = Callable[[Request], Coroutine[Any, Any, Response]]

logger = logging.getLogger("tidegate")


class PageRoute(APIRoute):
    """Serves a page with the security headers, and turns any error into a page."""

    def error_page(self, request: Request, error: TidegateError) -> Response:
        """Returns the page for an error. It leads back to the form, or to the nearest list."""
        parts = request.url.path.split("/")
        back = form_page(request, "/console/") if error.status != 404 else None
        nearest = "/".join(parts[:5]) if len(parts) > 5 else "/console"
        return render("error.html", error.status, error=error, back=back, nearest=nearest)

    async def admit(self, request: Request) -> Response | None:
        """Returns a response to send instead of the page, or None to let the request through."""
        # Signing in has no session to tie a token to, so the browser's own word is used too.
        site = request.headers.get("sec-fetch-site", "same-origin")
        if request.method == "POST" and site not in ("same-origin", "none"):
            raise TidegateError("FORBIDDEN", "The form was sent from another site.")
        return None

    def get_route_handler(self) -> _Handler:
        handle = super().get_route_handler()

        async def refuse(request: Request, error: TidegateError) -> Response:
            response = self.error_page(request, error)
            response.headers.update(error.headers)
            return await finished(response)

        async def admit_then_handle(request: Request) -> Response:
            try:
                response = await finished(await self.admit(request) or await handle(request))
            except TidegateError as error:
                response = await refuse(request, error)
            except RequestValidationError:  # A malformed id names nothing.
                response = await refuse(request, no_such_page())
            except ClientDisconnect:
                raise
            except Exception:
                logger.exception("The page %s failed.", self.path)
                response = await refuse(request, TidegateError("INTERNAL"))
            response.headers.update(_HEADERS)
            return response

        return admit_then_handle


class _SignedInRoute(PageRoute):
    async def admit(self, request: Request) -> Response | None:
        await super().admit(request)
        services: Services = request.app.state.console
        session = await services.sessions.find(request.cookies.get(COOKIE, ""))
        if session is None:
            return _to_sign_in(request)
        if session.role != "admin" and not self._is_for_support(request):
            raise TidegateError("FORBIDDEN", "That needs an admin key. Yours is a support key.")
        form = Form()
        if request.method == "POST":
            form = await Form.read(request, MAX_JSON_BYTES)
            sent = form.values.pop("csrf", "")
            if not hmac.compare_digest(sent.encode(), session.csrf_token.encode()):
                message = "Nothing was done, because the form is from an earlier sign-in."
                raise TidegateError("FORBIDDEN", message)
        request.state.session, request.state.form = session, form
        return None

    def _is_for_support(self, request: Request) -> bool:
        """Support may read any page but the editors, and send only the forms marked for it."""
        usual = ("support",) if request.method == "GET" else ()
        return "support" in getattr(self.endpoint, "other_roles", usual)


admins_only = also_for()
"""Keeps the support role from a page that is of use only to change something."""


def open_router() -> APIRouter:
    return APIRouter(prefix="/console", route_class=PageRoute, include_in_schema=False)


def signed_in_router(prefix: str = "") -> APIRouter:
    return APIRouter(
        prefix=f"/console{prefix}", route_class=_SignedInRoute, include_in_schema=False
    )


def project_router(prefix: str = "") -> APIRouter:
    """Returns a router under a project and env, whose routes may take a `Context`."""
    return signed_in_router(f"/{{project_id}}/{{env}}{prefix}")


def no_such_page() -> TidegateError:
    return TidegateError("NOT_FOUND", "There is no such page.")


def form_page(request: Request, under: str) -> str | None:
    """Returns the address of the page that sent a form, if its path starts with `under`."""
    referrer = request.headers.get("referer", "") if request.method == "POST" else ""
    address = "/" + "".join(referrer.split("/", 3)[3:])
    return address if address.startswith(under) else None


def _to_sign_in(request: Request) -> Response:
    """Leads to signing in, and from there back to the page, which restores what was typed."""
    url, wanted = request.url, form_page(request, "/console/")
    if request.method == "GET" and url.path.rstrip("/") != "/console":
        wanted = url.path + (url.query and f"?{url.query}")
    query = f"?{urlencode({'next': wanted})}" if wanted else ""
    return RedirectResponse(f"/console/sign-in{query}", 303)

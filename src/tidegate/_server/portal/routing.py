"""Admits a request to the portal: its limits, its session, its section and its form."""

import hmac
from dataclasses import dataclass
from typing import ClassVar

from fastapi import APIRouter, Request, Response

from tidegate._core.errors import TidegateError
from tidegate._server.console.forms import Form
from tidegate._server.console.routing import PageRoute, form_page
from tidegate._server.console.services import Services
from tidegate._server.portal.admission import Admission, Find
from tidegate._server.portal.bounds import MAX_FORM_BYTES
from tidegate._server.portal.links import Grant, Links
from tidegate._server.portal.rendering import ROOT, for_customers, render
from tidegate._server.portal.shapes import Section
from tidegate._server.web.authentication import Authenticator

COOKIE = "tidegate_portal"

# A leaked key must be revocable whatever was done with the session before.
_ALWAYS_ALLOWED = (f"{ROOT}/sign-out", f"{ROOT}/keys/{{key_id}}/revoke")


@dataclass(frozen=True)
class Portal:
    """Holds what the portal's routes depend on."""

    services: Services
    links: Links
    admission: Admission


def portal_of(request: Request) -> Portal:
    portal: Portal = request.app.state.portal
    return portal


async def find_grant(request: Request, find: Find, token: str) -> Grant | None:
    """Finds a link or a session, within the portal's limits."""
    if not token:
        return None
    authenticator: Authenticator = request.app.state.authenticator
    return await portal_of(request).admission.look_up(find, token, authenticator.address(request))


async def find_session(request: Request) -> Grant | None:
    token = request.cookies.get(COOKIE, "")
    return await find_grant(request, portal_of(request).links.find_session, token)


class _OpenRoute(PageRoute):
    def error_page(self, request: Request, error: TidegateError) -> Response:
        grant = getattr(request.state, "grant", None)
        back = form_page(request, f"{ROOT}/") if error.status != 404 else None
        return render("error.html", error.status, grant, error=for_customers(error), back=back)


class _SessionRoute(_OpenRoute):
    section: ClassVar[Section | None]

    async def admit(self, request: Request) -> Response | None:
        await super().admit(request)
        grant = await find_session(request)
        if not (grant and grant.is_valid):
            return render(
                "ended.html",
                401,
                grant,
                what="session",
                current=None,
                has_form=request.method == "POST",
            )
        request.state.grant, request.state.form = grant, Form()
        if self.section and self.section not in grant.can:
            raise TidegateError("FORBIDDEN", "The link that you opened doesn't include this page.")
        if request.method == "POST":
            request.state.form = await self._admit_form(request, grant)
        return None

    async def _admit_form(self, request: Request, grant: Grant) -> Form:
        form = await Form.read(request, MAX_FORM_BYTES)
        sent = form.values.pop("csrf", "")
        if not hmac.compare_digest(sent.encode(), grant.csrf_token.encode()):
            message = "Nothing was done, because that page was opened from an earlier link."
            raise TidegateError("FORBIDDEN", message)
        if self.path not in _ALWAYS_ALLOWED:
            if grant.disabled:
                message = "Nothing was done, because your account is disabled."
                raise TidegateError("TENANT_DISABLED", message)
            portal_of(request).admission.charge_change(grant.tenant_id)
        return form


def open_router() -> APIRouter:
    return APIRouter(prefix=ROOT, route_class=_OpenRoute, include_in_schema=False)


def session_router(section: Section | None) -> APIRouter:
    """Returns a router for a section's pages, which only a session that `can` use it reaches."""
    return APIRouter(
        prefix=f"{ROOT}/{section}" if section else ROOT,
        route_class=type("SessionRoute", (_SessionRoute,), {"section": section}),
        include_in_schema=False,
    )

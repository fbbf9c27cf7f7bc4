"""Gives each page of the portal its context, and the scope through which it reaches any data."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from jinja2 import Template

from tidegate._server.console.deliveries import SKIP_NOTICES
from tidegate._server.console.page_context import PageContext
from tidegate._server.portal.links import Grant
from tidegate._server.portal.rendering import ROOT, for_customers, templates
from tidegate._server.portal.routing import portal_of
from tidegate._server.portal.scope import Scope

# Each says only what was done. What follows from it is in the parts of a page that stay current.
_NOTICES = SKIP_NOTICES | {
    "key-renamed": "The key's name was saved.",
    "key-revoked": "The key was revoked.",
    "webhook-saved": "The webhook was saved.",
    "webhook-deleted": "The webhook was deleted.",
    "test-queued": "A test event was added to the deliveries.",
}


@dataclass
class PortalContext(PageContext):
    """Describes one request of a portal session."""

    notices = _NOTICES

    session: Grant

    @property
    def root(self) -> str:
        return ROOT

    @property
    def scope(self) -> Scope:
        return Scope(self, self.session)

    def render(self, template: str | Template, path: str, /, **values: Any) -> Response:
        error = self.form.error = self.form.error and for_customers(self.form.error)
        page = templates.get_template(f"portal/{template}")
        response = super().render(page, path, site_name=self.project.name, **values)
        response.headers.update(error.headers if error else {})
        return response


async def _portal_context(request: Request) -> AsyncIterator[PortalContext]:
    portal, grant = portal_of(request), request.state.grant
    async with portal.admission.slot(grant.tenant_id):
        form = request.state.form
        yield PortalContext(request, portal.services, grant, form, grant.project, grant.env)


Context = Annotated[PortalContext, Depends(_portal_context)]

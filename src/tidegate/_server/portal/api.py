"""The one route of the API that belongs to the portal."""

from fastapi import APIRouter, Request

from tidegate._server.portal.links import Links
from tidegate._server.portal.routing import portal_of
from tidegate._server.portal.shapes import NewPortalLink, PortalLink
from tidegate._server.web.fields import Uuid
from tidegate._server.web.routing import Authenticated, api_router


def portal_link_routes(links: Links) -> APIRouter:
    router = api_router("Portal", "portal")

    @router.post("/tenants/{tenant_id}/portal-links", status_code=201)
    async def create_portal_link(
        caller: Authenticated, request: Request, tenant_id: Uuid, new: NewPortalLink | None = None
    ) -> PortalLink:
        """The link works once, within 10 minutes, and opens a session of one hour.

        Revoking the secret key that made it ends both. A key of role `portal` may call this.
        """
        base = str(request.base_url)
        link, token = await links.create(caller, tenant_id, new or NewPortalLink(), base)
        # Then a stranger's failures from the customer's address can't keep it from opening here.
        portal_of(request).admission.remember(token, tenant_id)
        return link

    return router

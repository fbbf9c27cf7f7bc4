"""Shows what is left of the tenant's quotas and limits, and why its calls were refused."""

from fastapi import Response

from tidegate._core.operations import NEVER
from tidegate._server.portal.context import Context
from tidegate._server.portal.routing import session_router

router = session_router("usage")


@router.get("")
async def usage_page(ctx: Context) -> Response:
    standing, chart, reasons = await ctx.scope.usage()
    values = {"standing": standing, "chart": chart, "reasons": reasons}
    return ctx.render("usage.html", "/usage", never=NEVER, **values)

"""Serves the audit log."""

from fastapi import Response

from tidegate._server.console.context import Context
from tidegate._server.console.history import read_history
from tidegate._server.console.names import told_apart
from tidegate._server.console.routing import project_router
from tidegate._server.console.search import tenant_filter
from tidegate._server.db.pages import Paging
from tidegate._server.features.audit.service import AuditFilter
from tidegate._server.web.routing import also_for

_SECRET_KEYS_OFFERED = Paging(100)

router = project_router("/audit")


@router.get("")
@router.post("")
@also_for("support")
async def audit_page(ctx: Context) -> Response:
    """Lists audit entries. A POST also verifies the chain, which reads all of it."""
    services, workspace_id = ctx.services, ctx.workspace_id
    result = await services.audit.verify(workspace_id) if ctx.request.method == "POST" else None
    tenant, search = await tenant_filter(ctx), ctx.query("search")
    only = AuditFilter(ctx.query("project"), ctx.query("kind"), ctx.query("by"), None, tenant.id)
    keys = (await services.secret_keys.page(workspace_id, _SECRET_KEYS_OFFERED)).body["data"]
    return ctx.render(
        "audit.html",
        "/audit",
        lines=await read_history(ctx, ctx.paging(), only, search),
        only=only,
        search=search,
        tenant=tenant,
        actors=told_apart("secret_key", keys, ctx.env),
        result=result,
    )

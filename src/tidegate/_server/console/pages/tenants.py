"""Lists and creates tenants."""

from fastapi import Response

from tidegate._core.limits import encode_limits
from tidegate._core.rates import UNLIMITED
from tidegate._server.console.context import Context
from tidegate._server.console.meters import TenantCounters
from tidegate._server.console.routing import project_router
from tidegate._server.features.limits.plans import plan_summaries
from tidegate._server.features.tenants.shapes import NewTenant

router = project_router("/tenants")


@router.get("")
async def tenants_page(ctx: Context) -> Response:
    services, search = ctx.services, ctx.query("search")
    page = await services.tenants.page(
        ctx.workspace_id, ctx.paging(), project_id=ctx.project.id, search=search
    )
    policy = await services.policies.get(ctx.workspace_id, ctx.project.id)
    limits = {
        tenant.id: encode_limits(TenantCounters(policy, tenant).allowance.limits) or UNLIMITED
        for tenant in page.body["data"]
    }
    return ctx.render(
        "tenants.html",
        "/tenants",
        tenants=page.body,
        limits=limits,
        search=search,
        plans=plan_summaries(policy),
    )


@router.post("")
async def create_tenant(ctx: Context) -> Response:
    with ctx.form.attempt("new-tenant"):
        new = ctx.form.body(NewTenant, "name", "external_id", "plan", project_id=ctx.project.id)
        tenant = await ctx.services.tenants.create(ctx.session, new)
        return ctx.redirect("tenant-created", f"/tenants/{tenant.id}")
    return await tenants_page(ctx)

"""Lists, finds and creates tenants."""

from fastapi import Response
from fastapi.responses import RedirectResponse

from tidegate._core.limits import encode_limits
from tidegate._core.rates import UNLIMITED
from tidegate._server.console.context import Context
from tidegate._server.console.meters import TenantCounters
from tidegate._server.console.names import links_to
from tidegate._server.console.routing import project_router
from tidegate._server.console.search import page_of, search_tenants
from tidegate._server.features.limits.plans import plan_summaries
from tidegate._server.features.tenants.shapes import NewTenant

router = project_router("/tenants")


@router.get("")
async def tenants_page(ctx: Context) -> Response:
    search, plan = ctx.query("search"), ctx.query("plan")
    page = await search_tenants(ctx, search, ctx.paging(), plan)
    if not page["data"] and (address := await page_of(ctx, search)):
        return RedirectResponse(address, 303)
    policy = await ctx.services.policies.get(ctx.workspace_id, ctx.project.id)
    limits = {
        tenant.id: encode_limits(TenantCounters(policy, tenant).allowance.limits) or UNLIMITED
        for tenant in page["data"]
    }
    return ctx.render(
        "tenants.html",
        "/tenants",
        tenants=page,
        links=await links_to(ctx, tenant=limits),
        limits=limits,
        search=search,
        plan=plan,
        plans=plan_summaries(policy),
    )


@router.post("")
async def create_tenant(ctx: Context) -> Response:
    async with ctx.attempt("new-tenant"):
        new = ctx.form.body(NewTenant, "name", "external_id", "plan", project_id=ctx.project.id)
        tenant = await ctx.services.tenants.create(ctx.actor(), new)
        return ctx.redirect("tenant-created", f"/tenants/{tenant.id}")
    return await tenants_page(ctx)

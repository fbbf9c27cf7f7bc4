"""The table of tenants."""

from fastapi import Response

from tidegate._core.policy import stored_limits
from tidegate._server.console.meters import Gauges
from tidegate._server.console.routing import project_router
from tidegate._server.console.visit import Visiting
from tidegate._server.features.limits.plans import plan_summaries
from tidegate._server.features.tenants.shapes import NewTenant

router = project_router("/tenants")


@router.get("")
async def tenants_page(visit: Visiting) -> Response:
    services, search = visit.services, visit.asked("search")
    page = await services.tenants.page(
        visit.workspace_id, visit.paging(), project_id=visit.project.id, search=search
    )
    policy = await services.policies.get(visit.workspace_id, visit.project.id)
    limits = {
        tenant.id: stored_limits(Gauges(policy, tenant).allowance.limits)
        for tenant in page.body["data"]
    }
    return visit.show(
        "tenants.html",
        "/tenants",
        tenants=page.body,
        limits=limits,
        search=search,
        plans=plan_summaries(policy),
    )


@router.post("")
async def create_tenant(visit: Visiting) -> Response:
    with visit.form.attempt("new-tenant"):
        new = visit.form.body(NewTenant, "name", "external_id", "plan", project_id=visit.project.id)
        tenant = await visit.services.tenants.create(visit.session, new)
        return visit.done("tenant-created", f"/tenants/{tenant.id}")
    return await tenants_page(visit)

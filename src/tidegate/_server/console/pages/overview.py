"""Serves a project's overview, and the list of the workspace's projects."""

from fastapi import Response

from tidegate._server.console.charts import usage_chart
from tidegate._server.console.context import Context
from tidegate._server.console.routing import project_router
from tidegate._server.db.pages import Paging

_FEW = Paging(4)

router = project_router()


@router.get("")
async def overview_page(ctx: Context) -> Response:
    services, project_id = ctx.services, ctx.project.id
    policy = await services.policies.get(ctx.workspace_id, project_id)
    chart = await usage_chart(ctx)
    ranking = await services.ranking.read(project_id, ctx.env, ctx.namespace, policy)
    has_tenants = isinstance(ranking, list) and bool(ranking)
    if not has_tenants:
        first = await services.tenants.page(ctx.workspace_id, Paging(1), project_id=project_id)
        has_tenants = bool(first.body["data"])
    circuits = await services.webhooks.page(
        ctx.workspace_id, _FEW, project_id=project_id, env=ctx.env, circuit="open"
    )
    failed = await services.runs.page(
        ctx.workspace_id, _FEW, project_id=project_id, env=ctx.env, status="failed"
    )
    return ctx.render(
        "overview.html",
        "",
        chart=chart,
        ranking=ranking,
        has_tenants=has_tenants,
        circuits=circuits.body,
        failed=failed.body,
        tenants=await ctx.tenants_of(circuits.body["data"]),
    )


@router.get("/projects")
async def projects_page(ctx: Context) -> Response:
    """Lists every project, for a workspace that has more than the project switch can show."""
    page = await ctx.services.projects.page(ctx.workspace_id, ctx.paging())
    return ctx.render("projects.html", "/projects", projects=page.body)

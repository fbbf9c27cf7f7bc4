"""Serves a project's overview, and the full lists of the tenants that were refused."""

from functools import partial
from typing import Annotated, Any

from fastapi import Response
from pydantic import Field, TypeAdapter

from tidegate._server.console.bounds import ROWS_PER_PAGE
from tidegate._server.console.charts import usage_chart
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.names import links_to, told_apart
from tidegate._server.console.readings import read_quotas
from tidegate._server.console.refusals import has_usage
from tidegate._server.console.routing import project_router
from tidegate._server.db.pages import Paging

_FEW = Paging(4)
_SHADOWED_SHOWN = 8
_OFFSET = TypeAdapter[int](Annotated[int, Field(ge=0)])

router = project_router()


@router.get("")
async def overview_page(ctx: Context) -> Response:
    services, workspace_id, project_id = ctx.services, ctx.workspace_id, ctx.project.id
    policy = await services.policies.get(workspace_id, project_id)
    chart = await usage_chart(ctx)
    circuits, _ = await services.webhooks.page(
        workspace_id, _FEW, project_id=project_id, env=ctx.env, circuit="open"
    )
    retrying, _ = await services.webhooks.page(
        workspace_id, _FEW, project_id=project_id, env=ctx.env, only_retrying=True
    )
    failed, _ = await services.runs.page(
        workspace_id, _FEW, project_id=project_id, env=ctx.env, status="failed"
    )
    first_steps = await _first_steps(ctx)
    # Last, since a summary that is still being made slows every query beside it.
    summary = await services.ranking.summary(project_id, ctx.env, policy)
    ranking, quotas_of = None, partial(read_quotas, ctx)
    if summary:
        ranking = await services.ranking.read(summary, ctx.env, ctx.namespace, policy, quotas_of)
    shadowed = summary.shadowed[:_SHADOWED_SHOWN] if summary else []
    webhooks = circuits["data"] + retrying["data"]
    tenant_ids = [each.tenant.id for each in ranking or ()] + [each.id for each in shadowed]
    tenant_ids += [each.tenant_id for each in webhooks + failed["data"]]
    return ctx.render(
        "overview.html",
        "",
        first_steps=first_steps,
        chart=chart,
        summary=summary,
        ranking=ranking,
        shadowed=shadowed,
        circuits=circuits,
        retrying=retrying,
        failed=failed,
        links=told_apart("webhook", webhooks, ctx.env) | await links_to(ctx, tenant=tenant_ids),
    )


@router.get("/refused")
@router.get("/shadowed")
async def refused_page(ctx: Context) -> Response:
    services, path = ctx.services, "/" + ctx.request.url.path.rpartition("/")[2]
    policy = await services.policies.get(ctx.workspace_id, ctx.project.id)
    summary = await services.ranking.summary(ctx.project.id, ctx.env, policy)
    every = (summary.refused if path == "/refused" else summary.shadowed) if summary else []
    end = (start := ctx.query("after", _OFFSET) or 0) + ROWS_PER_PAGE
    page = {"data": every[start:end], "meta": {"hasMore": end < len(every), "nextCursor": end}}
    links = await links_to(ctx, tenant=(each.id for each in every[start:end]))
    return ctx.render("refused.html", path, summary=summary, page=page, links=links)


async def _first_steps(ctx: RequestContext) -> dict[str, Any] | None:
    """Returns how far the project is on the way to its first call, or None once it has had one."""
    services, project_id = ctx.services, ctx.project.id
    async with services.database.read() as connection:
        if await has_usage(connection, project_id):
            return None
    tenants, _ = await services.tenants.page(ctx.workspace_id, Paging(1), project_id=project_id)
    keys, _ = await services.keys.page(
        ctx.workspace_id, Paging(1), project_id=project_id, env=ctx.env, status="active"
    )
    return {"tenant": next(iter(tenants["data"]), None), "has_key": bool(keys["data"])}

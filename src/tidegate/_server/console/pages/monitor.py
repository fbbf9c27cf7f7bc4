"""Serves the pages of runs, and of the workflows that they belong to."""

from typing import Annotated, Any

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._core.json_input import raw_json
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.routing import project_router
from tidegate._server.db.pages import Paging
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.features.workflows.run_request import Input
from tidegate._server.features.workflows.shapes import Run, Source, Status
from tidegate._server.web.fields import Uuid

_ID = TypeAdapter[str](Uuid)
_SOURCE = TypeAdapter[Source](Source)
_STATUS = TypeAdapter[Status](Status)
_MATCHES_OFFERED = Paging(10)

router = project_router("/monitor")


async def _run(ctx: Context, run_id: Uuid) -> Run:
    run = await ctx.services.runs.get(ctx.workspace_id, run_id)
    ctx.require_own("run", run.project_id, run.env)
    return run


_CurrentRun = Annotated[Run, Depends(_run)]


@router.get("")
async def runs_page(ctx: Context) -> Response:
    services, workflow, runs = ctx.services, None, None
    tenant, matches = await _tenant_filter(ctx)
    if workflow_id := ctx.query("workflow", _ID):
        workflow = await services.workflows.get(ctx.workspace_id, workflow_id)
        ctx.require_own("workflow", workflow.project_id, workflow.env)
    status, source = ctx.query("status", _STATUS), ctx.query("source", _SOURCE)
    if matches is None:
        runs, _ = await services.runs.page(
            ctx.workspace_id,
            ctx.paging(),
            project_id=ctx.project.id,
            env=ctx.env,
            tenant_id=tenant.id if tenant else None,
            workflow_id=workflow_id,
            status=status,
            source=source,
        )
    filters = {"tenant": tenant, "workflow": workflow, "status": status, "source": source}
    return ctx.render("runs.html", "/monitor", runs=runs, matches=matches, filters=filters)


@router.get("/runs/{run_id}")
async def run_page(ctx: Context, run: _CurrentRun) -> Response:
    return ctx.render("run.html", f"/monitor/runs/{run.id}", run=run)


@router.post("/runs/{run_id}/retry")
async def retry_run(ctx: Context, run: _CurrentRun) -> Response:
    with ctx.form.attempt("retry"):
        await ctx.services.starter.retry(ctx.workspace_id, run.id)
        return ctx.redirect("run-queued", f"/monitor/runs/{run.id}")
    return await run_page(ctx, run)


@router.get("/workflows")
async def workflows_page(ctx: Context) -> Response:
    tenant, matches = await _tenant_filter(ctx)
    page, _ = await ctx.services.workflows.page(
        ctx.workspace_id,
        ctx.paging(),
        project_id=ctx.project.id,
        env=ctx.env,
        tenant_id=tenant.id if tenant else None,
    )
    return ctx.render(
        "workflows.html",
        "/monitor/workflows",
        workflows=page,
        tenants=await ctx.tenants_of(page["data"]),
        tenant=tenant,
        matches=matches,
    )


@router.post("/workflows/{workflow_id}/runs")
async def run_manually(ctx: Context, workflow_id: Uuid) -> Response:
    workflow = await ctx.services.workflows.get(ctx.workspace_id, workflow_id)
    ctx.require_own("workflow", workflow.project_id, workflow.env)
    with ctx.form.attempt(f"run-{workflow_id}"):
        body = (ctx.form.text("input") or "{}").encode()
        raw_json(body, "input")
        run = await ctx.services.starter.run_manually(ctx.workspace_id, workflow_id, Input(body))
        return ctx.redirect("run-queued", f"/monitor/runs/{run.run_id}")
    return await workflows_page(ctx)


async def _tenant_filter(ctx: RequestContext) -> tuple[Tenant | None, dict[str, Any] | None]:
    """Returns the tenant to filter by, or the matches if the search did not find exactly one."""
    tenants = ctx.services.tenants
    if tenant_id := ctx.query("tenant_id", _ID):
        tenant = await tenants.get(ctx.workspace_id, tenant_id)
        ctx.require_own("tenant", tenant.project_id)
        if ctx.request.query_params.get("tenant", tenant.name) == tenant.name:
            return tenant, None
    if not (search := ctx.query("tenant")):
        return None, None
    found, _ = await tenants.page(
        ctx.workspace_id, _MATCHES_OFFERED, project_id=ctx.project.id, search=search
    )
    return (found["data"][0], None) if len(found["data"]) == 1 else (None, found)

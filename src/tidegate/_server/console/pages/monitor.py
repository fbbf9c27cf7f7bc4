"""Lists runs, shows one, and retries it."""

from typing import Annotated

from fastapi import Depends, Response
from fastapi.responses import RedirectResponse
from pydantic import TypeAdapter

from tidegate._server.console import states
from tidegate._server.console.context import Context
from tidegate._server.console.names import links_to
from tidegate._server.console.routing import project_router
from tidegate._server.console.search import page_of, tenant_filter
from tidegate._server.features.workflows.shapes import Run, Source, Status
from tidegate._server.web.fields import Uuid
from tidegate._server.web.routing import also_for

_ID = TypeAdapter[str](Uuid)
_SOURCE = TypeAdapter[Source](Source)
_STATUS = TypeAdapter[Status](Status)

router = project_router("/monitor")


async def _run(ctx: Context, run_id: Uuid) -> Run:
    run = await ctx.services.runs.get(ctx.workspace_id, run_id)
    ctx.require_own("run", run.project_id, run.env)
    return run


_CurrentRun = Annotated[Run, Depends(_run)]


@router.get("")
async def runs_page(ctx: Context) -> Response:
    tenant, workflow_id = await tenant_filter(ctx), ctx.query("workflow", _ID)
    if not tenant.id and (address := await page_of(ctx, ctx.query("tenant"))):
        return RedirectResponse(address, 303)
    filters = {
        "workflow_id": workflow_id,
        "status": ctx.query("status", _STATUS),
        "source": ctx.query("source", _SOURCE),
        "reason": ctx.query("reason"),
    }
    runs, _ = await ctx.services.runs.page(
        ctx.workspace_id,
        ctx.paging(),
        project_id=ctx.project.id,
        env=ctx.env,
        tenant_id=tenant.id,
        **filters,
    )
    links = await links_to(
        ctx,
        tenant=(run.tenant_id for run in runs["data"]),
        workflow=[workflow_id, *(run.workflow_id for run in runs["data"])],
    )
    return ctx.render(
        "runs.html", "/monitor", runs=runs, tenant=tenant, filters=filters, links=links
    )


@router.get("/runs/{run_id}")
async def run_page(ctx: Context, run: _CurrentRun) -> Response:
    links = await links_to(ctx, tenant=[run.tenant_id], workflow=[run.workflow_id])
    return ctx.render("run.html", f"/monitor/runs/{run.id}", run=run, links=links)


@router.post("/runs/{run_id}/retry")
@also_for("support")
async def retry_run(ctx: Context, run: _CurrentRun) -> Response:
    async with ctx.attempt("retry"), ctx.only_once():
        ctx.form.rebase(states.run_retries(run))
        await ctx.services.starter.retry(ctx.workspace_id, run.id)
        return ctx.redirect("retried", f"/monitor/runs/{run.id}")
    return await run_page(ctx, run)

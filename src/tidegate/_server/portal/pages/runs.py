"""Lists the runs of the tenant's workflows, shows one, and retries a failed one."""

from fastapi import Response
from pydantic import TypeAdapter

from tidegate._server.console import states
from tidegate._server.features.workflows.shapes import Source, Status
from tidegate._server.portal.context import Context
from tidegate._server.portal.routing import session_router
from tidegate._server.web.fields import Uuid

_SOURCE = TypeAdapter[Source](Source)
_STATUS = TypeAdapter[Status](Status)

router = session_router("runs")


@router.get("")
async def runs_page(ctx: Context) -> Response:
    status, source = ctx.query("status", _STATUS), ctx.query("source", _SOURCE)
    runs = await ctx.scope.runs(ctx.paging(), status, source)
    return ctx.render("runs.html", "/runs", runs=runs, status=status, source=source)


@router.get("/{run_id}")
async def run_page(ctx: Context, run_id: Uuid) -> Response:
    return ctx.render("run.html", f"/runs/{run_id}", run=await ctx.scope.run(run_id))


@router.post("/{run_id}/retry")
async def retry_run(ctx: Context, run_id: Uuid) -> Response:
    with ctx.form.attempt("retry"):
        ctx.form.rebase(states.run_retries(await ctx.scope.run(run_id)))
        async with ctx.only_once():
            await ctx.scope.retry_run(run_id)
        return ctx.back("retried", f"/runs/{run_id}")
    return await run_page(ctx, run_id)

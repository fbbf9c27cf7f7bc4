"""Runs, and the workflows that they belong to."""

from typing import Annotated, Any

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._core.json_input import parse_json
from tidegate._server.console.routing import project_router
from tidegate._server.console.visit import Visit, Visiting
from tidegate._server.db.pages import Paging
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.features.workflows.shapes import Run, Source, Status
from tidegate._server.features.workflows.starts import Input
from tidegate._server.web.fields import Uuid

_ID = TypeAdapter[str](Uuid)
_SOURCE = TypeAdapter[Source](Source)
_STATUS = TypeAdapter[Status](Status)
_MATCHES_OFFERED = Paging(10)

router = project_router("/monitor")


async def _run(visit: Visiting, run_id: Uuid) -> Run:
    run = await visit.services.runs.get(visit.workspace_id, run_id)
    visit.require_own("run", run.project_id, run.env)
    return run


_Viewed = Annotated[Run, Depends(_run)]


@router.get("")
async def runs_page(visit: Visiting) -> Response:
    services, workflow, runs = visit.services, None, None
    tenant, matches = await _wanted_tenant(visit)
    if workflow_id := visit.asked("workflow", _ID):
        workflow = await services.workflows.get(visit.workspace_id, workflow_id)
        visit.require_own("workflow", workflow.project_id, workflow.env)
    status, source = visit.asked("status", _STATUS), visit.asked("source", _SOURCE)
    if matches is None:
        runs, _ = await services.runs.page(
            visit.workspace_id,
            visit.paging(),
            project_id=visit.project.id,
            env=visit.env,
            tenant_id=tenant.id if tenant else None,
            workflow_id=workflow_id,
            status=status,
            source=source,
        )
    filters = {"tenant": tenant, "workflow": workflow, "status": status, "source": source}
    return visit.show("runs.html", "/monitor", runs=runs, matches=matches, filters=filters)


@router.get("/runs/{run_id}")
async def run_page(visit: Visiting, run: _Viewed) -> Response:
    return visit.show("run.html", f"/monitor/runs/{run.id}", run=run)


@router.post("/runs/{run_id}/retry")
async def retry_run(visit: Visiting, run: _Viewed) -> Response:
    with visit.form.attempt("retry"):
        await visit.services.starter.retry(visit.workspace_id, run.id)
        return visit.done("run-queued", f"/monitor/runs/{run.id}")
    return await run_page(visit, run)


@router.get("/workflows")
async def workflows_page(visit: Visiting) -> Response:
    tenant, matches = await _wanted_tenant(visit)
    page, _ = await visit.services.workflows.page(
        visit.workspace_id,
        visit.paging(),
        project_id=visit.project.id,
        env=visit.env,
        tenant_id=tenant.id if tenant else None,
    )
    return visit.show(
        "workflows.html",
        "/monitor/workflows",
        workflows=page,
        tenants=await visit.tenants_of(page["data"]),
        tenant=tenant,
        matches=matches,
    )


@router.post("/workflows/{workflow_id}/runs")
async def run_manually(visit: Visiting, workflow_id: Uuid) -> Response:
    workflow = await visit.services.workflows.get(visit.workspace_id, workflow_id)
    visit.require_own("workflow", workflow.project_id, workflow.env)
    with visit.form.attempt(f"run-{workflow_id}"):
        body = (visit.form.text("input") or "{}").encode()
        parse_json(body, "input")
        run = await visit.services.starter.run_manually(
            visit.workspace_id, workflow_id, Input(body)
        )
        return visit.done("run-queued", f"/monitor/runs/{run.run_id}")
    return await workflows_page(visit)


async def _wanted_tenant(visit: Visit) -> tuple[Tenant | None, dict[str, Any] | None]:
    """The tenant to filter by, or else the list to choose from if what was typed isn't just one."""
    tenants = visit.services.tenants
    if tenant_id := visit.asked("tenant_id", _ID):
        tenant = await tenants.get(visit.workspace_id, tenant_id)
        visit.require_own("tenant", tenant.project_id)
        if visit.request.query_params.get("tenant", tenant.name) == tenant.name:
            return tenant, None
    if not (search := visit.asked("tenant")):
        return None, None
    found, _ = await tenants.page(
        visit.workspace_id, _MATCHES_OFFERED, project_id=visit.project.id, search=search
    )
    return (found["data"][0], None) if len(found["data"]) == 1 else (None, found)

"""Serves the routes for workflows and runs."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request, Response

from tidegate._core.api_keys import Env
from tidegate._server.features.tenants.scopes import TenantFilter
from tidegate._server.features.workflows import shapes
from tidegate._server.features.workflows.history import Runs
from tidegate._server.features.workflows.run_request import MAX_INPUT_BYTES, Input
from tidegate._server.features.workflows.service import Workflows
from tidegate._server.features.workflows.shapes import Run, Started, Workflow, WorkflowWithSecret
from tidegate._server.features.workflows.starter import Admitted, RunStarter
from tidegate._server.web.bodies import read_body
from tidegate._server.web.fields import RangeBound, Uuid
from tidegate._server.web.lists import ListOf, Paged, list_response
from tidegate._server.web.routing import Authenticated, also_for, api_router

ANY_BODY: dict[str, object] = {
    "requestBody": {
        "description": "The run's input, of any type. The target gets it unchanged.",
        "content": {"application/json": {"schema": {}, "example": {}}, "*/*": {"schema": {}}},
    }
}


async def _base_url(request: Request) -> str:
    return str(request.base_url)


_Base = Annotated[str, Depends(_base_url)]


async def read_input(request: Request) -> Input:
    """Reads a run's input. Encodings that came in several header lines are joined, in order."""
    content_type = request.headers.get("content-type") or None
    encodings = ", ".join(filter(None, request.headers.getlist("content-encoding"))) or None
    return Input(await read_body(request, MAX_INPUT_BYTES), content_type, encodings)


def accepted(admitted: Admitted) -> Response:
    body = f'{{"run_id":"{admitted.run_id}"}}'
    return Response(body, 202, admitted.headers, "application/json")


def workflow_routes(workflows: Workflows) -> APIRouter:
    router = api_router("Workflows")

    @router.post("/workflows", status_code=201)
    async def create_workflow(
        caller: Authenticated, base: _Base, new: shapes.NewWorkflow
    ) -> WorkflowWithSecret:
        """Create a workflow. Its secret, and the token in `run_url`, are shown only now."""
        return await workflows.create(caller, new, base)

    @router.get("/workflows", response_model=ListOf[Workflow])
    async def list_workflows(
        caller: Authenticated,
        base: _Base,
        paging: Paged,
        project_id: Uuid | None = None,
        tenant_id: TenantFilter = None,
        env: Env | None = None,
    ) -> Response:
        owners = {"project_id": project_id, "tenant_id": tenant_id, "env": env}
        return list_response(await workflows.page(caller.workspace_id, paging, base=base, **owners))

    @router.get("/workflows/{workflow_id}")
    async def get_workflow(caller: Authenticated, base: _Base, workflow_id: Uuid) -> Workflow:
        return await workflows.get(caller.workspace_id, workflow_id, base)

    @router.patch("/workflows/{workflow_id}")
    async def update_workflow(
        caller: Authenticated, base: _Base, workflow_id: Uuid, edit: shapes.WorkflowEdit
    ) -> Workflow:
        """Change a workflow. A new URL gets the runs that are still queued."""
        return await workflows.update(caller, workflow_id, edit, base)

    @router.delete("/workflows/{workflow_id}", status_code=204)
    async def delete_workflow(caller: Authenticated, workflow_id: Uuid) -> None:
        """Delete a workflow, with its runs."""
        await workflows.delete(caller, workflow_id)

    @router.post("/workflows/{workflow_id}/rotate-token")
    async def rotate_run_token(caller: Authenticated, base: _Base, workflow_id: Uuid) -> Workflow:
        """Make a new `run_url`. The old one stops working at once."""
        return await workflows.rotate_token(caller, workflow_id, base)

    @router.post("/workflows/{workflow_id}/rotate-secret")
    async def rotate_workflow_secret(
        caller: Authenticated, base: _Base, workflow_id: Uuid
    ) -> WorkflowWithSecret:
        """Make a new signing secret. The old one also signs for 24 hours."""
        return await workflows.rotate_secret(caller, workflow_id, base)

    return router


def run_routes(runs: Runs, starter: RunStarter) -> APIRouter:
    router = api_router("Workflows")

    @router.post(
        "/workflows/{workflow_id}/runs",
        status_code=202,
        response_model=Started,
        openapi_extra=ANY_BODY,
    )
    async def start_run(caller: Authenticated, workflow_id: Uuid, request: Request) -> Response:
        """Start a run by hand, under the async budget. With no body, its input is `{}`."""
        input = await read_input(request)
        given = input if input.body else None
        return accepted(await starter.run_manually(caller.workspace_id, workflow_id, given))

    @router.get("/runs", response_model=shapes.RunsPage)
    async def list_runs(
        caller: Authenticated,
        paging: Paged,
        project_id: Uuid | None = None,
        tenant_id: TenantFilter = None,
        workflow_id: Uuid | None = None,
        env: Env | None = None,
        status: shapes.Status | None = None,
        source: shapes.Source | None = None,
        since: RangeBound | None = None,
        order: Literal["newest", "oldest"] = "newest",
    ) -> Response:
        page = await runs.page(
            caller.workspace_id,
            paging,
            project_id=project_id,
            tenant_id=tenant_id,
            workflow_id=workflow_id,
            env=env,
            status=status,
            source=source,
            since=since,
            newest_first=order == "newest",
        )
        return list_response(page)

    @router.get("/runs/{run_id}")
    async def get_run(caller: Authenticated, run_id: Uuid) -> Run:
        return await runs.get(caller.workspace_id, run_id)

    @router.post("/runs/{run_id}/retry", status_code=202, response_model=Started)
    @also_for("support")
    async def retry_run(caller: Authenticated, run_id: Uuid) -> Response:
        """Queue a failed run again, under the same id. It spends the async budget."""
        return accepted(await starter.retry(caller.workspace_id, run_id))

    @router.get("/run-refusals", response_model=ListOf[shapes.RefusalCount])
    async def count_refused_runs(
        caller: Authenticated,
        paging: Paged,
        project_id: Uuid | None = None,
        tenant_id: TenantFilter = None,
        env: Env | None = None,
    ) -> Response:
        """Count refused runs by tenant and minute, newest first, including those with no record."""
        owners = {"project_id": project_id, "tenant_id": tenant_id, "env": env}
        return list_response(await runs.refusals(caller.workspace_id, paging, **owners))

    return router

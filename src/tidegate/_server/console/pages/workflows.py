"""Lists, creates, changes and starts workflows."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

from fastapi import Depends, Response

from tidegate._core.json_input import raw_json
from tidegate._server.console import states
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.forms import State
from tidegate._server.console.names import links_to, told_apart
from tidegate._server.console.routing import project_router
from tidegate._server.console.search import tenant_filter, tenant_in_form
from tidegate._server.db.pages import Paging
from tidegate._server.features.audit.service import AuditFilter
from tidegate._server.features.changes.service import Actor
from tidegate._server.features.workflows.run_request import Input
from tidegate._server.features.workflows.shapes import NewWorkflow, Workflow, WorkflowEdit
from tidegate._server.web.fields import Uuid

_LIST = "/monitor/workflows"
_FIELDS = ("name", "mode", "on_limit", "schedule")

router = project_router(_LIST)


async def _workflow(ctx: Context, workflow_id: Uuid) -> Workflow:
    workflow = await ctx.services.workflows.get(ctx.workspace_id, workflow_id, _base(ctx))
    ctx.require_own("workflow", workflow.project_id, workflow.env)
    return workflow


_CurrentWorkflow = Annotated[Workflow, Depends(_workflow)]


@router.get("")
async def workflows_page(ctx: Context) -> Response:
    tenant = await tenant_filter(ctx)
    page, _ = await ctx.services.workflows.page(
        ctx.workspace_id, ctx.paging(), project_id=ctx.project.id, env=ctx.env, tenant_id=tenant.id
    )
    links = told_apart("workflow", page["data"], ctx.env)
    links |= await links_to(ctx, tenant=(each.tenant_id for each in page["data"]))
    return ctx.render("workflows.html", _LIST, workflows=page, links=links, tenant=tenant)


@router.post("")
async def create_workflow(ctx: Context) -> Response:
    form = ctx.form
    async with ctx.attempt("new-workflow"):
        given = {"tenant_id": await tenant_in_form(ctx), "event_types": form.names("event_types")}
        new = form.body(NewWorkflow, *_FIELDS, "url", "timezone", env=ctx.env, **given)
        made = await ctx.services.workflows.create(ctx.actor(), new, _base(ctx))
        return await _page(ctx, made, made.secret, made.run_url)
    return await workflows_page(ctx)


@router.get("/{workflow_id}")
async def workflow_page(ctx: Context, workflow: _CurrentWorkflow) -> Response:
    return await _page(ctx, workflow)


@router.post("/{workflow_id}/runs")
async def run_manually(ctx: Context, workflow_id: Uuid) -> Response:
    async with ctx.attempt(f"run-{workflow_id}"), ctx.only_once():
        await _workflow(ctx, workflow_id)
        body = (ctx.form.text("input") or "{}").encode()
        raw_json(body, "input")
        run = await ctx.services.starter.run_manually(ctx.workspace_id, workflow_id, Input(body))
        return ctx.redirect("started", f"/monitor/runs/{run.run_id}")
    if ctx.form.text("from") == "workflow":
        return await _page(ctx, await _workflow(ctx, workflow_id))
    return await workflows_page(ctx)


@router.post("/{workflow_id}/edit")
async def edit_workflow(ctx: Context, workflow: _CurrentWorkflow) -> Response:
    form = ctx.form
    async with ctx.attempt("edit"):
        actor = await _actor_on(ctx, workflow, states.workflow_details)
        given = states.edited_url(form, await _workflow(ctx, workflow.id))
        given |= {
            "event_types": form.names("event_types"),
            "timezone": form.text("timezone") or "UTC",
        }
        edit = form.body(WorkflowEdit, *_FIELDS, **given)
        await ctx.services.workflows.update(actor, workflow.id, edit)
        return ctx.back("saved", f"{_LIST}/{workflow.id}")
    return await _page(ctx, workflow)


@router.post("/{workflow_id}/pause")
@router.post("/{workflow_id}/resume")
async def pause_or_resume_workflow(ctx: Context, workflow: _CurrentWorkflow) -> Response:
    action = ctx.request.url.path.rpartition("/")[2]
    async with ctx.attempt(action):
        actor, edit = await _actor_on(ctx, workflow, states.switch), {"active": action == "resume"}
        await ctx.services.workflows.update(actor, workflow.id, ctx.form.body(WorkflowEdit, **edit))
        return ctx.back("saved", f"{_LIST}/{workflow.id}")
    return await _page(ctx, workflow)


@router.post("/{workflow_id}/rotate-secret")
async def rotate_secret(ctx: Context, workflow: _CurrentWorkflow) -> Response:
    async with ctx.attempt("rotate-secret"):
        actor = await _actor_on(ctx, workflow, states.signing_secret)
        rotated = await ctx.services.workflows.rotate_secret(actor, workflow.id, _base(ctx))
        return await _page(ctx, rotated, secret=rotated.secret)
    return await _page(ctx, workflow)


@router.post("/{workflow_id}/rotate-token")
async def replace_run_url(ctx: Context, workflow: _CurrentWorkflow) -> Response:
    async with ctx.attempt("rotate-token"):
        actor = await ctx.actor_on(partial(_last_token_change, ctx, workflow), dict)
        rotated = await ctx.services.workflows.rotate_token(actor, workflow.id, _base(ctx))
        return await _page(ctx, await _workflow(ctx, workflow.id), run_url=rotated.run_url)
    return await _page(ctx, workflow)


@router.post("/{workflow_id}/delete")
async def delete_workflow(ctx: Context, workflow: _CurrentWorkflow) -> Response:
    async with ctx.attempt("delete"):
        actor = await _actor_on(ctx, workflow, states.workflow_details)
        await ctx.services.workflows.delete(actor, workflow.id)
        return ctx.redirect("workflow-deleted", _LIST)
    return await _page(ctx, workflow)


def _base(ctx: RequestContext) -> str:
    return str(ctx.request.base_url)


def _actor_on(
    ctx: RequestContext, workflow: Workflow, state_of: Callable[[Workflow], State]
) -> Awaitable[Actor]:
    return ctx.actor_on(partial(_workflow, ctx, workflow.id), state_of)


async def _last_token_change(ctx: RequestContext, workflow: Workflow) -> State:
    """Tells one run URL from the next, which nothing in the workflow itself does."""
    only = AuditFilter(kind="workflow.token_rotated", target_id=workflow.id)
    page = await ctx.services.audit.page(ctx.workspace_id, Paging(1), only, newest_first=True)
    return {"entry": "".join(str(entry.sequence) for entry in page.body["data"])}


async def _page(
    ctx: RequestContext, workflow: Workflow, secret: str | None = None, run_url: str | None = None
) -> Response:
    return ctx.render(
        "workflow.html",
        f"{_LIST}/{workflow.id}",
        workflow=workflow,
        links=await links_to(ctx, tenant=[workflow.tenant_id]),
        token_state=await _last_token_change(ctx, workflow),
        secret=secret,
        run_url=run_url,
    )

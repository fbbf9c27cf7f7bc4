"""Lists, renames and deletes the workspace's projects."""

from functools import partial

from fastapi import Response
from fastapi.responses import RedirectResponse

from tidegate._core.errors import invalid
from tidegate._server.console import states
from tidegate._server.console.context import Context
from tidegate._server.console.names import told_apart
from tidegate._server.console.routing import project_router
from tidegate._server.features.workspaces.projects import NewProject
from tidegate._server.web.fields import Uuid

router = project_router("/projects")


@router.get("")
async def projects_page(ctx: Context) -> Response:
    page = (await ctx.services.projects.page(ctx.workspace_id, ctx.paging())).body
    links = told_apart("project", page["data"], ctx.env)
    return ctx.render("projects.html", "/projects", projects=page, links=links)


@router.post("/{other_id}/rename")
async def rename_project(ctx: Context, other_id: Uuid) -> Response:
    projects = ctx.services.projects
    async with ctx.attempt(f"rename-{other_id}"):
        actor = await ctx.actor_on(partial(projects.get, ctx.workspace_id, other_id), states.name)
        await projects.rename(actor, other_id, ctx.form.body(NewProject, "name"))
        return ctx.back("saved", "/projects")
    return await projects_page(ctx)


@router.post("/{other_id}/delete")
async def delete_project(ctx: Context, other_id: Uuid) -> Response:
    projects = ctx.services.projects
    read = partial(projects.get, ctx.workspace_id, other_id)
    async with ctx.attempt(f"delete-{other_id}"):
        actor, name = await ctx.actor_on(read, states.known_as), (await read()).name
        if (ctx.form.text("typed_name") or "").split() != name.split():
            raise invalid("typed_name", f"must be the project's name, {name}")
        await projects.delete(actor, other_id)
        if other_id == ctx.project.id:
            return RedirectResponse("/console?done=project-deleted", 303)
        return ctx.back("project-deleted", "/projects")
    return await projects_page(ctx)

"""Creates, lists, renames and deletes a workspace's projects."""

import uuid
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.db.rows import owned_row
from tidegate._server.features.changes.service import Actor, Change, Changes
from tidegate._server.features.workspaces.tables import projects
from tidegate._server.web.fields import Name, NewBody


class NewProject(NewBody):
    name: Name


class Project(BaseModel):
    id: str
    name: str
    created_at: datetime


async def find_project(connection: AsyncConnection, workspace_id: str, project_id: str) -> Project:
    return _shown(await owned_row(connection, projects, workspace_id, project_id, "project"))


async def add_project(change: Change, name: str) -> Project:
    project = Project(id=str(uuid.uuid4()), name=name, created_at=change.now)
    place = {"workspace_id": change.workspace_id, "position": change.position}
    await change.connection.execute(projects.insert(), dict(project) | place)
    await change.record("project.created", project.id, project.id, {"name": name})
    return project


class Projects:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._database = changes.database

    async def create(self, actor: Actor, new: NewProject) -> Project:
        async with self._changes.make(actor) as change:
            return await add_project(change, new.name)

    async def get(self, workspace_id: str, project_id: str) -> Project:
        async with self._database.read() as connection:
            return await find_project(connection, workspace_id, project_id)

    async def page(self, workspace_id: str, paging: Paging) -> Page:
        query = select(projects).where(projects.c.workspace_id == workspace_id)
        order = projects.c["position", "id"].values()
        async with self._database.read() as connection:
            return await read_page(connection, query, order, "projects", paging, _shown)

    async def rename(self, actor: Actor, project_id: str, new: NewProject) -> None:
        async with self._changes.make(actor) as change:
            old = await find_project(change.connection, actor.workspace_id, project_id)
            if new.name != old.name:
                await change.connection.execute(projects.update().filter_by(id=old.id), dict(new))
                details = {"before": {"name": old.name}, "after": dict(new)}
                await change.record("project.updated", project_id, project_id, details)

    async def delete(self, actor: Actor, project_id: str) -> None:
        """Deletes a project and all in it. Its history is hidden at once, and removed in steps."""
        async with self._changes.make(actor) as change:
            project = await find_project(change.connection, actor.workspace_id, project_id)
            await change.record("project.deleted", project_id, project_id, {"name": project.name})
            await change.connection.execute(projects.delete().where(projects.c.id == project_id))
            await change.publish(project_id, "project", project_id)


def _shown(row: Any) -> Project:
    return Project(**row._mapping)

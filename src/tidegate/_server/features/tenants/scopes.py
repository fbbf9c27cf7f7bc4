"""Works out whose rows a list shows."""

from typing import Annotated, NamedTuple

from fastapi import Depends, Query, Request
from sqlalchemy import ColumnElement, Table, false, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import invalid
from tidegate._core.subjects import is_uuid
from tidegate._server.db.rows import not_found
from tidegate._server.features.tenants.service import find_tenant
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.features.workspaces.tables import projects
from tidegate._server.web.fields import Name, Uuid
from tidegate._server.web.routing import Authenticated


class Scope(NamedTuple):
    workspace_id: str
    project_id: str | None
    tenant_id: str | None
    env: str | None
    is_empty: bool = False
    """Whether the filters contradict each other."""

    def within(self, project_id: str, tenant_id: str) -> "Scope":
        """Returns the scope, narrowed to a tenant of the workspace."""
        agrees = self.project_id in (None, project_id) and self.tenant_id in (None, tenant_id)
        is_empty = self.is_empty or not agrees
        return Scope(self.workspace_id, project_id, tenant_id, self.env, is_empty)

    def by_narrowest_owner(self, table: Table) -> list[ColumnElement[bool]]:
        """Returns conditions on the narrowest owner alone, so that the planner uses its index."""
        name = (
            "tenant_id" if self.tenant_id else "project_id" if self.project_id else "workspace_id"
        )
        return self.by(table, **{name: getattr(self, name)})

    def by_every_owner(self, table: Table) -> list[ColumnElement[bool]]:
        return self.by(
            table,
            workspace_id=self.workspace_id,
            project_id=self.project_id,
            tenant_id=self.tenant_id,
        )

    def by(self, table: Table, **owners: str | None) -> list[ColumnElement[bool]]:
        """Returns conditions on `owners`, which must be known to lie within the scope."""
        if self.is_empty:
            return [false()]
        wanted = owners | {"env": self.env}
        return [table.c[name] == value for name, value in wanted.items() if value]


async def scope_of(
    connection: AsyncConnection,
    workspace_id: str,
    project_id: str | None,
    tenant_id: str | None,
    env: str | None,
) -> Scope:
    """Returns the scope of these filters. An id of another workspace raises NOT_FOUND."""
    scope = Scope(workspace_id, project_id, None, env)
    if project_id:
        await find_project(connection, workspace_id, project_id)
    if tenant_id:
        tenant = await find_tenant(connection, workspace_id, tenant_id)
        return scope.within(tenant.project_id, tenant_id)
    return scope


async def _filtered_tenant(
    request: Request,
    caller: Authenticated,
    tenant_id: Uuid | None = None,
    external_id: Annotated[Name | None, Query(description="In place of `tenant_id`.")] = None,
) -> str | None:
    if external_id is None:
        return tenant_id
    searched = select(projects.c.id).where(projects.c.workspace_id == caller.workspace_id)
    # The route declares `project_id` itself, as optional or required, and refuses a bad one.
    if is_uuid(project_id := request.query_params.get("project_id", "")):
        searched = searched.where(projects.c.id == project_id.lower())
    query = select(tenants.c.id).where(
        tenants.c.project_id.in_(searched), tenants.c.external_id == external_id
    )
    async with request.app.state.database.read() as connection:
        found: list[str] = (await connection.scalars(query)).all()
    if not found:
        raise not_found("tenant")
    if tenant_id is not None and tenant_id not in found:
        raise invalid("external_id", "is not that of the tenant in tenant_id")
    if tenant_id is None and len(found) > 1:
        raise invalid("project_id", "is needed, since several projects have that external_id")
    return tenant_id or found[0]


TenantFilter = Annotated[str | None, Depends(_filtered_tenant)]
"""A route's parameter of this type is the id of the tenant in `tenant_id` or `external_id`."""

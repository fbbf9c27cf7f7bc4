"""Whose rows a list shows."""

from typing import NamedTuple

from sqlalchemy import ColumnElement, Table, false
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._server.features.tenants.service import find_tenant
from tidegate._server.features.workspaces.projects import find_project


class Scope(NamedTuple):
    workspace_id: str
    project_id: str | None
    tenant_id: str | None
    env: str | None
    is_empty: bool = False
    """Whether the filters contradict each other."""

    def within(self, project_id: str, tenant_id: str) -> "Scope":
        """Narrowed to a tenant of the workspace."""
        agrees = self.project_id in (None, project_id) and self.tenant_id in (None, tenant_id)
        is_empty = self.is_empty or not agrees
        return Scope(self.workspace_id, project_id, tenant_id, self.env, is_empty)

    def by_narrowest_owner(self, table: Table) -> list[ColumnElement[bool]]:
        """With no wider owner to choose from, the planner takes that one's index."""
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
        """For `owners` that are known to lie within the scope."""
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
    """Any id of another workspace is NOT_FOUND."""
    scope = Scope(workspace_id, project_id, None, env)
    if project_id:
        await find_project(connection, workspace_id, project_id)
    if tenant_id:
        tenant = await find_tenant(connection, workspace_id, tenant_id)
        return scope.within(tenant.project_id, tenant_id)
    return scope

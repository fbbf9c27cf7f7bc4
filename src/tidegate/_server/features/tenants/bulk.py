"""Finds and creates many tenants at once, for an import of keys."""

import uuid
from collections.abc import Collection
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.policy import Policy
from tidegate._server.features.changes.service import Change
from tidegate._server.features.tenants.shapes import NewTenant, Tenant
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.time_sharing import in_steps

_ROWS_PER_STEP = 125


async def tenants_with(
    connection: AsyncConnection, project_id: str, column: str, values: Collection[str]
) -> list[Tenant]:
    """Returns the project's tenants whose `id` or `external_id` is one of the values."""
    query = select(tenants).where(tenants.c[column].in_(values))
    if column != "id":  # With ids, SQLite might scan the project's tenants and skip their index.
        query = query.where(tenants.c.project_id == project_id)
    rows = await connection.execute(query)
    return [Tenant.model_validate(row._asdict()) for row in rows if row.project_id == project_id]


def draft_tenant(policy: Policy, new: NewTenant, now: datetime) -> Tenant:
    """Returns the tenant that `add_tenants` would store. It must have no overrides."""
    made = {"id": str(uuid.uuid4()), "created_at": now, "plan": policy._plan_name(new.plan)}
    return Tenant.model_validate(dict(new) | made)


async def add_tenants(change: Change, drafts: list[Tenant]) -> None:
    """Stores tenants of one project. The caller records the change, with one audit entry."""
    place = {"workspace_id": change.workspace_id, "position": change.position}
    async for some in in_steps(drafts, _ROWS_PER_STEP):
        await change.connection.execute(tenants.insert(), [dict(each) | place for each in some])
    if drafts:
        await change.publish_all(drafts[0].project_id, "tenant", [(e.id, None) for e in drafts])

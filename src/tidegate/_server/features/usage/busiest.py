"""Finds a project's busiest tenants, from its recent usage."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, Text, cast, func, or_, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.usage import MINUTE_MS
from tidegate._server.db.schema import Id
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.usage.selection import UsageQuery as UsageQuery
from tidegate._server.features.usage.tables import EVERYONE, usage_rollups

_ROLLUP = usage_rollups.c


async def busiest_tenants(
    connection: AsyncConnection, project_id: str, env: str, now_ms: int, count: int
) -> Sequence[Row[*tuple[Any, ...]]]:
    """Finds the tenants that were busiest in this clock hour and the one before.

    Returns rows of `id, plan, limits, units, denied` for the `count` that were denied most, and for
    the `count` that spent most among tenants with the same limits. A small plan's tenant is thus
    never hidden behind a large plan's. It reads only recent rollups, however long the history is.
    """
    this_hour = now_ms // MINUTE_MS // 60 * 60
    recent = (
        select(_ROLLUP.tenant_id, *(func.sum(_ROLLUP[n]).label(n) for n in ("units", "denied")))
        .where(_ROLLUP.span == 60, _ROLLUP.minute.between(this_hour - 60, this_hour))
        # As an expression, the project can't draw the planner from the index by time.
        .where(_ROLLUP.project_id + "" == project_id, _ROLLUP.env == env)
        .where(_ROLLUP.tenant_id.not_in(["", EVERYONE]))
        .group_by(_ROLLUP.tenant_id + "", _ROLLUP.tenant_id)
        .subquery()
    )
    same_limits, rank = (tenants.c.plan, cast(tenants.c.limits, Text)), func.row_number()
    ranked = (
        select(
            *tenants.c["id", "plan", "limits"],
            *recent.c["units", "denied"],
            rank.over(partition_by=same_limits, order_by=recent.c.units.desc()).label("by_units"),
            rank.over(order_by=recent.c.denied.desc()).label("by_denied"),
        )
        # SQLite stores a UUID without hyphens, and PostgreSQL reads one either way.
        .join_from(recent, tenants, tenants.c.id == cast(func.replace(recent.c[0], "-", ""), Id))
        .subquery()
    )
    leading = or_(ranked.c.by_units <= count, ranked.c.by_denied <= count)
    query = select(*ranked.c["id", "plan", "limits", "units", "denied"]).where(leading)
    return (await connection.execute(query)).all()

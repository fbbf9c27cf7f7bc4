"""Finds the denials in a batch of usage, and the limit that made each."""

from contextlib import suppress
from typing import Any

from sqlalchemy import Table, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit
from tidegate._core.policy import Policy, key_overrides, resolve, tenant_overrides
from tidegate._server.db.schema import milliseconds
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.events.limit_notices import Denial, report_denials
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.policies.service import read_policy
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.usage.ingest import Batch


async def report_denied_usage(ledger: Ledger, connection: AsyncConnection, batch: Batch) -> None:
    """A hook on ingest, which verify, forward-auth and the SDK all feed."""
    denied = {
        (milliseconds(each.at), each.tenant_id, each.key_id, each.denied_by): None
        for each in batch.events
        if each.denied_by and each.count and not each.allowed and (each.tenant_id or each.key_id)
    }
    if not denied:
        return
    policy = await read_policy(connection, batch.project_id)
    callers = {(tenant_id, key_id) for _, tenant_id, key_id, _ in denied}
    known_tenants = await _rows(connection, tenants, batch, {tenant for tenant, _ in callers})
    known_keys = await _rows(connection, api_keys, batch, {key for _, key in callers})
    of_routes = {limit.id: limit for route in policy.routes for limit in route.limits}
    of_callers = {
        (tenant_id, key_id): _limits(policy, known_tenants.get(tenant_id), known_keys.get(key_id))
        for tenant_id, key_id in callers
    }
    denials = [
        Denial(at, tenant, key, by, of_callers[tenant, key].get(by) or of_routes.get(by))
        for at, tenant, key, by in denied
    ]
    await report_denials(
        ledger, connection, batch.workspace_id, batch.project_id, batch.env, denials
    )


async def _rows(
    connection: AsyncConnection, table: Table, batch: Batch, ids: set[str | None]
) -> dict[str | None, Any]:
    query = select(table).where(table.c.id.in_(ids - {None}))
    rows = await connection.execute(query)
    return {row.id: row for row in rows if row.project_id == batch.project_id}


def _limits(policy: Policy, tenant: Any, key: Any) -> dict[str, Limit]:
    # The policy may have changed since the tenant was read.
    with suppress(TidegateError):
        allowance = resolve(
            policy,
            tenant and tenant.plan,
            tenant_overrides({"limits": tenant and tenant.limits}),
            key_overrides({"limits": key and key.limits}),
        )
        return {limit.id: limit for limit in allowance.limits}
    return {}

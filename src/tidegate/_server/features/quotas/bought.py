"""Reads from the database which quotas and credits tenants have now."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.limits import Quota
from tidegate._core.policy import tenant_overrides
from tidegate._core.policy.resolving import quotas_of
from tidegate._core.quotas import Billing, Quotas
from tidegate._server.features.policies.service import read_policy
from tidegate._server.features.quotas.books import Payer
from tidegate._server.features.tenants.billing import BillingByEnv, stored_billing
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.time_sharing import in_steps


class Bought(NamedTuple):
    """What one tenant has bought."""

    tenant_id: str
    quotas: Quotas
    billing: BillingByEnv


async def read_bought(
    connection: AsyncConnection, project_id: str, tenant_ids: Collection[str]
) -> list[Bought]:
    """Returns those of a project's tenants that exist and have quotas."""
    policy, found = await read_policy(connection, project_id), []
    async for ids in in_steps(tenant_ids):
        query = select(*tenants.c["id", "project_id", "plan", "quotas", "billing"])
        for row in await connection.execute(query.where(tenants.c.id.in_(ids))):
            own = None if row.quotas is None else tenant_overrides({"quotas": row.quotas})
            if row.project_id == project_id and (quotas := quotas_of(policy, row.plan, own)):
                found.append(Bought(row.id, quotas, stored_billing(row.billing)))
    return found


async def read_current(
    connection: AsyncConnection, payers: Iterable[Payer]
) -> dict[tuple[Payer, str], tuple[Quota, Billing]]:
    """Returns each quota with its billing, by payer and quota id.

    A worker knows a quota from the last operation that it saw, which an upgrade or a grant may have
    followed. A quota from an application's own policy is not among these.
    """
    by_project: defaultdict[str, set[Payer]] = defaultdict(set)
    for payer in payers:
        by_project[payer.project_id].add(payer)
    current = {}
    for project_id, own in by_project.items():
        found = await read_bought(connection, project_id, {each.tenant_id for each in own})
        by_tenant = {each.tenant_id: each for each in found}
        for payer in own:
            if (bought := by_tenant.get(payer.tenant_id)) is not None:
                for quota in bought.quotas:
                    current[payer, quota.id] = quota, bought.billing[payer.env]
    return current

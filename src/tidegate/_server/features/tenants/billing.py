"""Keeps each tenant's `Billing` for each env in its row, so that the feed carries it to SDKs.

The column is null until the tenant has an anchor or credits, or its quotas have been reset. It is
written only under the workspace's lock.
"""

from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.api_keys import API_KEY_PREFIXES
from tidegate._core.periods import DEFAULT_ANCHOR_MS
from tidegate._core.quotas import DEFAULT_BILLING, Billing
from tidegate._server.db.schema import milliseconds
from tidegate._server.features.tenants.tables import tenants

BillingByEnv = dict[str, Billing]


def stored_billing(column: Any) -> BillingByEnv:
    if column is None:
        return dict.fromkeys(API_KEY_PREFIXES, DEFAULT_BILLING)
    return msgspec.convert(column, BillingByEnv)


async def read_billing(connection: AsyncConnection, tenant_id: str) -> BillingByEnv:
    query = select(tenants.c.billing).where(tenants.c.id == tenant_id)
    return stored_billing(await connection.scalar(query))


async def write_billing(connection: AsyncConnection, tenant_id: str, new: BillingByEnv) -> None:
    update = tenants.update().where(tenants.c.id == tenant_id)
    await connection.execute(update.values(billing=msgspec.to_builtins(new)))


def in_next_generation(billing: Billing, now: datetime) -> Billing:
    """Returns the billing after a reset. A clock that is behind never repeats a generation."""
    return replace(billing, generation=max(milliseconds(now), billing.generation + 1))


async def set_anchor(
    connection: AsyncConnection, tenant_id: str, anchor: datetime | None, since: datetime | None
) -> None:
    """Moves the anchor from the time `since`, which is None for a new tenant."""
    anchor_ms = DEFAULT_ANCHOR_MS if anchor is None else milliseconds(anchor)
    by_env = await read_billing(connection, tenant_id)
    for env, billing in by_env.items():
        if since is not None:
            billing = in_next_generation(billing, since)
        by_env[env] = replace(billing, anchor_ms=anchor_ms, anchored_at_ms=billing.generation)
    await write_billing(connection, tenant_id, by_env)

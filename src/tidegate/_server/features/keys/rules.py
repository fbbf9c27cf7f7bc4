"""Checks that a key fits under its tenant's cap, and in one check with its tenant's limits."""

from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, and_, func, not_, or_, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.audit_chain import AuditEntry
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.policy import key_overrides, resolve, tenant_overrides
from tidegate._server.features.changes.service import Change
from tidegate._server.features.keys.shapes import Status
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.policies.service import read_policy
from tidegate._server.features.tenants.service import allowance_of
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.time_sharing import one_by_one


def status_of(expires_at: datetime | None, revoked_at: datetime | None, now: datetime) -> Status:
    if revoked_at is not None:
        return "revoked"
    return "active" if expires_at is None or expires_at > now else "expired"


def has_status(status: Status, now: datetime) -> ColumnElement[bool]:
    """Expresses `status_of` as SQL."""
    if status == "revoked":
        return api_keys.c.revoked_at.is_not(None)
    current = or_(api_keys.c.expires_at.is_(None), api_keys.c.expires_at > now)
    return and_(api_keys.c.revoked_at.is_(None), current if status == "active" else not_(current))


async def count_active(connection: AsyncConnection, tenant_id: str, now: datetime) -> int:
    """Counts the keys that count toward the tenant's cap, in both envs."""
    active = select(func.count()).where(
        api_keys.c.tenant_id == tenant_id, has_status("active", now)
    )
    return (await connection.execute(active)).scalar_one()


async def check_key_cap(change: Change, tenant: Tenant) -> None:
    """Raises API_KEY_LIMIT_REACHED unless the tenant may have another key.

    The count is exact, because the change holds its workspace's lock until the key is committed.
    """
    cap = (await allowance_of(change.connection, tenant)).caps["api_keys"]
    if await count_active(change.connection, tenant.id, change.now) >= cap:
        message = f"The tenant may have {cap:,} active keys. Revoke one, or raise caps.api_keys."
        raise TidegateError("API_KEY_LIMIT_REACHED", message, {"limit": cap})


async def checked_limits(
    connection: AsyncConnection, tenant: Tenant, kind: str, limits: Any
) -> Any:
    """Validates a key's own limits, and returns them as they are stored."""
    if limits is None:
        return None
    if kind == "partner":
        raise invalid("limits", "a partner key has none of its own; set them on its tenant")
    layer = key_overrides({"limits": limits})
    await allowance_of(connection, tenant, layer)
    return layer.document()["limits"]


async def refuse_incompatible_keys(change: Change, entry: AuditEntry) -> None:
    """Refuses a change after which a key's own limits would no longer be valid.

    It is a hook on `policy.updated` and `tenant.updated`.
    """
    assert entry.project_id is not None
    policy = await read_policy(change.connection, entry.project_id)
    owner = api_keys.c.project_id if entry.action == "policy.updated" else api_keys.c.tenant_id
    query = (
        select(api_keys.c.id, api_keys.c.limits, tenants.c.plan, tenants.c.limits)
        .join(tenants)
        .where(owner == entry.target_id)
        .where(api_keys.c.limits.is_not(None), api_keys.c.revoked_at.is_(None))
    )
    async for key_id, own, plan, of_tenant in one_by_one(await change.connection.execute(query)):
        try:
            tenant, key = tenant_overrides({"limits": of_tenant}), key_overrides({"limits": own})
            resolve(policy, plan, tenant, key)
        except TidegateError as error:
            message = f"The limits of key {key_id} would no longer fit: {error.message}."
            raise TidegateError("CONFLICT", message, {"keyId": key_id}) from None

"""Creates, lists, changes and deletes tenants, and works out what each may do."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace
from sqlalchemy import func, or_, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.audit_chain import AuditEntry
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.policy import Allowance, Layer, resolve, tenant_overrides
from tidegate._core.policy.layers import TENANT_FIELDS
from tidegate._server.db.engines import holds_text
from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.db.rows import owned_row
from tidegate._server.db.schema import moment, rfc_3339
from tidegate._server.features.changes.service import Actor, Change, Changes
from tidegate._server.features.policies.service import read_policy
from tidegate._server.features.tenants.billing import set_anchor
from tidegate._server.features.tenants.shapes import Boost, NewTenant, Tenant, TenantEdit
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.time_sharing import one_by_one
from tidegate._server.web.fields import given

_COLUMN_NAMES = [str(column.name) for column in tenants.c]
_LISTED_NAMES = (*Tenant.model_fields, "position")
_LISTED = select(*tenants.c[_LISTED_NAMES])


async def find_tenant(connection: AsyncConnection, workspace_id: str, tenant_id: str) -> Tenant:
    return _shown(await owned_row(connection, tenants, workspace_id, tenant_id, "tenant"))


async def find_tenants(connection: AsyncConnection, ids: Iterable[str]) -> dict[str, Tenant]:
    """Returns the tenants that still exist. The ids must come from the workspace's own rows."""
    found = await connection.execute(select(tenants).where(tenants.c.id.in_(set(ids))))
    return {row.id: _shown(row) for row in found}


async def allowance_of(
    connection: AsyncConnection, tenant: Tenant, key: Layer | None = None
) -> Allowance:
    """Returns the tenant's limits, caps and workflow budgets under the policy in force."""
    policy = await read_policy(connection, tenant.project_id)
    return resolve(policy, tenant.plan, _overrides(dict(tenant)), key)


def overrides_at(tenant: Tenant, now: datetime) -> Layer:
    """Returns the tenant's own settings as they are enforced at this time, with any boost."""
    boost = tenant.at(now).boost
    return replace(_overrides(dict(tenant)), boost=boost.factor if boost else 1)


async def refuse_incompatible_tenants(change: Change, entry: AuditEntry) -> None:
    """Refuses a policy that the project's tenants would not fit, as a hook on `policy.updated`."""
    connection = change.connection
    policy = await read_policy(connection, entry.target_id)
    own = tenants.c.project_id == entry.target_id
    dropped = select(tenants.c.plan, func.count()).where(
        own, tenants.c.plan.is_not(None), tenants.c.plan.not_in(list(policy.plans))
    )
    if rows := (await connection.execute(dropped.group_by(tenants.c.plan))).all():
        in_use = dict(rows)
        listed = ", ".join(f"{plan} ({count:,})" for plan, count in in_use.items())
        message = f"The policy drops plans that tenants are on: {listed}. Move them first."
        raise TidegateError("CONFLICT", message, {"plansInUse": in_use})
    overriding = select(*tenants.c["id", "plan", "limits", "quotas"]).where(
        own, or_(tenants.c.limits.is_not(None), tenants.c.quotas.is_not(None))
    )
    async for row in one_by_one(await connection.execute(overriding)):
        try:
            resolve(
                policy, row.plan, tenant_overrides({"limits": row.limits, "quotas": row.quotas})
            )
        except TidegateError as error:
            message = f"The overrides of tenant {row.id} would no longer fit: {error.message}."
            raise TidegateError("CONFLICT", message, {"tenantId": row.id}) from None


class Tenants:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._database = changes.database

    async def create(self, actor: Actor, new: NewTenant) -> Tenant:
        async with self._changes.make(actor) as change:
            await find_project(change.connection, actor.workspace_id, new.project_id)
            _refuse_ended(new.boost, change.now)
            fields = dict(new) | {"id": str(uuid.uuid4()), "created_at": change.now}
            tenant = await _checked(change.connection, fields)
            row = _columns(dict(tenant)) | {"metadata": tenant.metadata or None}
            place = {"workspace_id": actor.workspace_id, "position": change.position}
            await change.connection.execute(tenants.insert(), row | place)
            if tenant.billing_anchor is not None:
                await set_anchor(change.connection, tenant.id, tenant.billing_anchor, None)
            details = tenant.model_dump(exclude={"id", "project_id", "created_at"})
            await change.record("tenant.created", tenant.id, tenant.project_id, details)
            await change.publish(tenant.project_id, "tenant", tenant.id)
        return tenant

    async def get(self, workspace_id: str, tenant_id: str) -> Tenant:
        async with self._database.read() as connection:
            tenant = await find_tenant(connection, workspace_id, tenant_id)
        return tenant.at(moment(self._changes.clock()))

    async def page(
        self,
        workspace_id: str,
        paging: Paging,
        *,
        project_id: str | None = None,
        external_id: str | None = None,
        search: str | None = None,
        plan: str | None = None,
        ids: Iterable[str] | None = None,
    ) -> Page:
        scope = tenants.c.project_id if project_id else tenants.c.workspace_id
        query = _LISTED.where(scope == (project_id or workspace_id))
        if external_id:
            query = query.where(tenants.c.external_id == external_id)
        if plan:
            query = query.where(tenants.c.plan == (None if plan == "default" else plan))
        if ids is not None:
            query = query.where(tenants.c.id.in_(set(ids)))
        order, now = tenants.c["position", "id"].values(), moment(self._changes.clock())

        def shown(row: Any) -> Tenant:
            return _shown(row, _LISTED_NAMES).at(now)

        async with self._database.read() as connection:
            if search:
                texts = tenants.c["name", "external_id"]
                query = query.where(or_(*(holds_text(connection, text, search) for text in texts)))
            if project_id:
                await find_project(connection, workspace_id, project_id)
            return await read_page(connection, query, order, "tenants", paging, shown)

    async def update(self, actor: Actor, tenant_id: str, edit: TenantEdit) -> Tenant:
        async with self._changes.make(actor) as change:
            _refuse_ended(edit.boost, change.now)
            found = await find_tenant(change.connection, actor.workspace_id, tenant_id)
            old = found.at(change.now)
            tenant = await _checked(change.connection, dict(old) | given(edit))
            if after := {name: value for name, value in tenant if value != getattr(old, name)}:
                after = _columns(after)
                await change.connection.execute(
                    tenants.update().where(tenants.c.id == tenant_id).values(after)
                )
                if "billing_anchor" in after:
                    anchor = tenant.billing_anchor
                    await set_anchor(change.connection, tenant_id, anchor, change.now)
                details = {"before": old.model_dump(include=set(after)), "after": after}
                await change.record("tenant.updated", tenant_id, tenant.project_id, details)
                await change.publish(tenant.project_id, "tenant", tenant_id)
        return tenant

    async def boost(self, actor: Actor, tenant_id: str, boost: Boost | None) -> Tenant:
        """Starts or replaces the tenant's boost. None ends it."""
        return await self.update(actor, tenant_id, TenantEdit(boost=boost))

    async def delete(self, actor: Actor, tenant_id: str) -> None:
        """Deletes a tenant, with its keys and clients. Its usage stays in the project's."""
        async with self._changes.make(actor) as change:
            tenant = await find_tenant(change.connection, actor.workspace_id, tenant_id)
            details = {"name": tenant.name, "external_id": tenant.external_id}
            await change.record("tenant.deleted", tenant_id, tenant.project_id, details)
            await change.connection.execute(tenants.delete().where(tenants.c.id == tenant_id))
            await change.publish(tenant.project_id, "tenant", tenant_id)


async def _checked(connection: AsyncConnection, fields: dict[str, Any]) -> Tenant:
    """Returns the tenant to store, or raises if its policy or another tenant rules it out."""
    policy, overrides = await read_policy(connection, fields["project_id"]), _overrides(fields)
    resolve(policy, fields["plan"], overrides)
    stored = dict.fromkeys(TENANT_FIELDS) | overrides.document()
    tenant = Tenant(**fields | stored | {"plan": policy._plan_name(fields["plan"])})
    if tenant.external_id is not None:
        same = select(tenants.c.id).where(
            tenants.c.project_id == tenant.project_id, tenants.c.external_id == tenant.external_id
        )
        if (holder := await connection.scalar(same)) not in (None, tenant.id):
            message = f"Tenant {holder} already has that external_id."
            raise TidegateError("CONFLICT", message, {"tenantId": holder})
    return tenant


def _refuse_ended(boost: Boost | None, now: datetime) -> None:
    if boost is not None and boost.until <= now:
        raise invalid("boost.until", f"must be in the future; it is now {rfc_3339(now, 'seconds')}")


def _columns(fields: dict[str, Any]) -> dict[str, Any]:
    boost = fields.get("boost")
    return fields | {"boost": boost.model_dump(mode="json")} if boost else fields


def _overrides(fields: Mapping[str, Any]) -> Layer:
    return tenant_overrides({name: fields[name] for name in TENANT_FIELDS})


def _shown(row: Any, names: Sequence[str] = _COLUMN_NAMES) -> Tenant:
    # Unpacking `row._mapping` looks each column up by name, which is slow for a whole page.
    return Tenant.model_validate(dict(zip(names, row, strict=True)))

"""Finds the tenant of each key in an import, and makes up those that it is to create."""

from datetime import datetime
from functools import cache
from typing import NamedTuple

from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.policy import Layer, Policy, resolve
from tidegate._server.features.keys.shapes import ImportedKey, KeyImport
from tidegate._server.features.policies.service import read_policy
from tidegate._server.features.tenants.bulk import draft_tenant, tenants_with
from tidegate._server.features.tenants.service import overrides_at
from tidegate._server.features.tenants.shapes import NewTenant, Tenant
from tidegate._server.time_sharing import in_steps, one_by_one

_TENANTS_PER_STEP = 125


class Owner(NamedTuple):
    tenant: Tenant
    cap: int
    is_new: bool


def row_error(code: str, place: int, problem: str, **details: int) -> TidegateError:
    """Returns an error about one key of a batch, whose `details.index` says which."""
    return TidegateError(code, f"keys.{place}: {problem}.", {"index": place, **details})


async def find_owners(connection: AsyncConnection, batch: KeyImport, now: datetime) -> list[Owner]:
    """Returns the owner of each key, in order."""
    policy = await read_policy(connection, batch.project_id)

    @cache
    def cap_of(plan: str | None, overrides: Layer) -> int:
        return resolve(policy, plan, overrides).caps["api_keys"]

    def owner_of(tenant: Tenant, *, is_new: bool) -> Owner:
        return Owner(tenant, cap_of(tenant.plan, overrides_at(tenant, now)), is_new)

    known: dict[tuple[str, str | None], Owner] = {}
    for column, field in (("id", "tenant_id"), ("external_id", "external_id")):
        names = {name for key in batch.keys if (name := getattr(key, field))}
        async for some in in_steps(names, _TENANTS_PER_STEP):
            for tenant in await tenants_with(connection, batch.project_id, column, some):
                known[field, getattr(tenant, column)] = owner_of(tenant, is_new=False)

    owners = []
    async for place, key in one_by_one(enumerate(batch.keys)):
        field = "tenant_id" if key.tenant_id else "external_id"
        name = field, getattr(key, field)
        if name not in known:
            if key.tenant_id or not batch.create_tenants:
                raise row_error("NOT_FOUND", place, f"no tenant of this project has its {field}")
            tenant = _new_tenant(policy, batch.project_id, key, place, now)
            known[name] = owner_of(tenant, is_new=True)
        if key.external_id not in (None, known[name].tenant.external_id):
            raise invalid(f"keys.{place}.external_id", "is not that of the tenant in tenant_id")
        owners.append(known[name])
    return owners


def _new_tenant(
    policy: Policy, project_id: str, key: ImportedKey, place: int, now: datetime
) -> Tenant:
    name = key.tenant_name or key.external_id
    assert name is not None
    new = NewTenant(project_id=project_id, name=name, external_id=key.external_id, plan=key.plan)
    try:
        return draft_tenant(policy, new, now)
    except TidegateError as error:
        raise invalid(f"keys.{place}.plan", error.message.removeprefix("plan: ")) from None

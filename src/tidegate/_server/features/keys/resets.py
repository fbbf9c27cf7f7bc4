"""Forgets what a tenant, or one of its keys, has used of its limits.

The counters are found in the store, since no table has them all: an application counts by key ids
and `@throttle` limits of its own.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace
from pydantic import Field
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.algorithms import algorithm_named
from tidegate._core.api_keys import Env
from tidegate._core.bounds import LIMIT_SIZE, WINDOW_MS
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.limits import Limit, decode_limit
from tidegate._core.operations import WIDE_SUFFIX, LimitSet, Operation, compile_limits
from tidegate._core.policy import key_overrides, partner_subject
from tidegate._core.subjects import project_namespace
from tidegate._counters.store import Store, run_soon
from tidegate._server.db.rows import not_found, owned_row
from tidegate._server.features.changes.service import Actor, Changes
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.policies.service import read_policy
from tidegate._server.features.tenants.clients import MAX_CLIENTS_PER_PRACTICE, clients_of
from tidegate._server.features.tenants.service import allowance_of, find_tenant
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.time_sharing import in_steps, one_by_one
from tidegate._server.web.fields import NewBody, Uuid

CountersOf = Callable[[str, str], Awaitable[set[tuple[str | None, str]]]]
"""Takes a namespace and a tenant's id, and gives the key, if any, and the name of each counter."""

# Slots and quotas are not among these.
_ALGORITHM_OF_TAG = {algorithm_named(name).TAG: name for name in ("sliding", "fixed", "bucket")}
_ALGORITHM_OF_TAG[algorithm_named("calendar").TAG] = "fixed"  # Their counters are alike.
_NOT_DONE = "The counter store failed, so some usage may not have been forgotten. Try again."


class TenantReset(NewBody):
    env: Env | None = Field(None, description="If left out, the key's env, or else `live`.")
    key_id: Uuid | None = Field(None, description="Only this key's own limits.")
    quotas: bool = Field(False, description="Also the tenant's use of its quotas in this period.")


class _Target(NamedTuple):
    env: str
    subjects: Container[str | None] | None
    """Whose counters to reset. None means all of the tenant's."""


class Resets:
    def __init__(self, changes: Changes, store: Store, counters_of: CountersOf) -> None:
        self._changes = changes
        self._store = store
        self._counters_of = counters_of
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def reset(self, actor: Actor, tenant_id: str, asked: TenantReset) -> None:
        """Resets the counters, and then records `tenant.reset`, whose hooks see to the quotas."""
        # A dry run lets the actor's precondition refuse before any counter is touched.
        async with self._changes.make(actor, dry_run=True) as change:
            tenant = await find_tenant(change.connection, actor.workspace_id, tenant_id)
        async with self._changes.database.read() as connection:
            target = await _target(connection, actor.workspace_id, tenant_id, asked)
            known = await _limits_by_counter(connection, tenant)
        namespace = project_namespace(actor.workspace_id, tenant.project_id, target.env)
        # A workspace's resets take turns, since each walks the whole store.
        async with self._locks.setdefault(actor.workspace_id, asyncio.Lock()):
            async for counters in in_steps(await self._counters_of(namespace, tenant_id)):
                operations = [
                    Operation("reset", limits, namespace, tenant_id, key, 0)
                    for key, counter in counters
                    if target.subjects is None or key in target.subjects
                    if (limits := _limit_set(counter, key is not None, known))
                ]
                results = [run_soon(self._store, operation) for operation in operations]
                if not all(result.metered for result in await asyncio.gather(*results)):
                    raise TidegateError("LIMITER_UNAVAILABLE", _NOT_DONE)
        async with self._changes.make(actor) as change:
            await find_tenant(change.connection, actor.workspace_id, tenant_id)
            details = dict(asked) | {"env": target.env}
            await change.record("tenant.reset", tenant_id, tenant.project_id, details)


async def _target(
    connection: AsyncConnection, workspace_id: str, tenant_id: str, asked: TenantReset
) -> _Target:
    if asked.key_id is None:
        return _Target(asked.env or "live", None)
    key = await owned_row(connection, api_keys, workspace_id, asked.key_id, "key")
    if key.tenant_id != tenant_id:
        raise not_found("key of that tenant")
    if asked.env not in (None, key.env):
        raise invalid("env", f"must be left out, or be the key's own, {key.env!r}")
    if key.kind == "standard":
        return _Target(key.env, {key.id})
    # A partner key has no counters of its own: it spends its clients'.
    clients = one_by_one(await clients_of(connection, [tenant_id], MAX_CLIENTS_PER_PRACTICE))
    return _Target(key.env, {partner_subject(tenant_id, each.client_id) async for each in clients})


async def _limits_by_counter(connection: AsyncConnection, tenant: Tenant) -> dict[str, Limit]:
    """Returns the tenant's buckets, whose counters can't be read rightly without their size."""
    allowance = await allowance_of(connection, tenant)
    sets = [allowance.limits, *allowance.workflows.values()]
    sets += [route.limits for route in (await read_policy(connection, tenant.project_id)).routes]
    of_keys = select(api_keys.c.limits).where(
        api_keys.c.tenant_id == tenant.id, api_keys.c.limits.is_not(None)
    )
    async for own in one_by_one(await connection.scalars(of_keys)):
        sets.append(key_overrides({"limits": own}).limits or ())
    buckets = (limit for limits in sets for limit in limits if limit.algorithm == "bucket")
    return {
        compile_limits((limit,), True, True, None).counted[0].counter: limit
        async for limit in one_by_one(buckets)
    }


def _limit_set(counter: str, has_key: bool, known: dict[str, Limit]) -> LimitSet | None:
    """Returns a set whose one limit has this counter, or None if a reset leaves it alone."""
    parts = counter.split(":")
    algorithm = _ALGORITHM_OF_TAG.get(parts[-1].removesuffix(WIDE_SUFFIX))
    if algorithm is None:
        return None
    limit = known.get(counter) or decode_limit(
        {
            "id": "reset",
            "scope": "key",
            "algorithm": algorithm,
            "limit": LIMIT_SIZE.most,
            "window_ms": int(parts[1]) if parts[1].isdigit() else WINDOW_MS.least,
        }
    )
    limits = LimitSet([limit], has_key=True, has_tenant=True, units=None)
    is_wide = parts[-1].endswith(WIDE_SUFFIX)
    limits.counted = (replace(limits.counted[0], counter=counter, per_key=has_key, wide=is_wide),)
    return limits

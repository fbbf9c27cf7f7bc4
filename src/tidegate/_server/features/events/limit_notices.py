"""Turns denials into `limit.exceeded` events.

There is one event for each subject, limit and window, whichever nodes saw the denials.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import Table, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit
from tidegate._core.policy import Policy, key_overrides, resolve, tenant_overrides
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.schema import milliseconds, moment, rfc_3339
from tidegate._server.features.events.ledger import Event, Ledger, own_event
from tidegate._server.features.events.tables import limit_notices
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.policies.service import read_policy
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.usage.ingest import Batch

# For a limit that the project's policy doesn't have, such as one given to `check`.
UNKNOWN_LIMIT_WINDOW_SECONDS = 3_600
_KEPT_FOR_LATE_REPORTS_MS = 86_400_000


class Denial(NamedTuple):
    """Describes one denied call. It has a tenant, a key or both."""

    at_ms: int
    tenant_id: str | None
    key_id: str | None
    limit_id: str
    limit: Limit | None

    @property
    def scope(self) -> str:
        per_tenant = self.limit is not None and self.limit.scope == "tenant"
        return "tenant" if self.tenant_id and (per_tenant or not self.key_id) else "key"

    @property
    def subject_id(self) -> str | None:
        return self.tenant_id if self.scope == "tenant" else self.key_id

    @property
    def window_ms(self) -> int:
        known = 0 if self.limit is None else self.limit.window_ms  # A concurrent limit has none.
        return known or UNKNOWN_LIMIT_WINDOW_SECONDS * 1000

    @property
    def start_ms(self) -> int:
        """Returns the start of the window. For a sliding limit, the first denial starts one."""
        is_fixed = self.limit is not None and self.limit.algorithm == "fixed"
        return self.at_ms - (self.at_ms % self.window_ms if is_fixed else 0)


async def report_denials(
    ledger: Ledger,
    connection: AsyncConnection,
    workspace_id: str,
    project_id: str,
    env: str,
    denials: Sequence[Denial],
) -> None:
    """Appends an event for each denial that is new, in the caller's transaction.

    If all of them were already reported, it takes no lock.
    """
    if not (denials and await _unreported(connection, project_id, env, denials)):
        return
    await lock_ledger(connection, workspace_id)
    if fresh := await _unreported(connection, project_id, env, denials):
        kept_from = ledger.clock() + _KEPT_FOR_LATE_REPORTS_MS
        rows = [
            {"project_id": project_id, "env": env, "subject_id": each.subject_id}
            | {"start_ms": each.start_ms, "limit_id": each.limit_id}
            | {"expires_ms": kept_from + each.window_ms}
            for each in fresh
        ]
        await connection.execute(limit_notices.insert(), rows)
        new = [_event(project_id, env, each) for each in fresh]
        await ledger.append(connection, workspace_id, new)


async def _unreported(
    connection: AsyncConnection, project_id: str, env: str, denials: Sequence[Denial]
) -> list[Denial]:
    c = limit_notices.c
    near = select(*c["subject_id", "limit_id", "start_ms"]).where(
        c.project_id == project_id,
        c.env == env,
        c.subject_id.in_({each.subject_id for each in denials}),
        c.start_ms > min(each.start_ms - each.window_ms for each in denials),
        c.start_ms < max(each.start_ms + each.window_ms for each in denials),
    )
    # Notices by the window that they start in: one that is near lies in the same or a neighbour.
    windows = {(each.subject_id, each.limit_id): each.window_ms for each in denials}
    starts: defaultdict[tuple[object, int], list[int]] = defaultdict(list)
    for subject_id, limit_id, start in await connection.execute(near):
        if window := windows.get((subject_id, limit_id)):
            starts[(subject_id, limit_id), start // window].append(start)
    fresh = []
    for each in sorted(denials, key=lambda each: each.at_ms):
        name, start = (each.subject_id, each.limit_id), each.start_ms
        window = windows[name]
        nearby = (other for step in (-1, 0, 1) for other in starts[name, start // window + step])
        if all(abs(other - start) >= window for other in nearby):
            starts[name, start // window].append(start)
            fresh.append(each)
    return fresh


def _event(project_id: str, env: str, denial: Denial) -> Event:
    data = {
        "limit_id": denial.limit_id,
        "scope": denial.scope,
        "key_id": denial.key_id,
        "limit": denial.limit and denial.limit.limit,
        "window_ms": denial.limit and denial.limit.window_ms,
        "at": rfc_3339(moment(denial.at_ms), "seconds"),
    }
    return own_event("limit.exceeded", project_id, denial.tenant_id, env, data)


async def report_denied_usage(ledger: Ledger, connection: AsyncConnection, batch: Batch) -> None:
    """Reports the denials in a batch of usage.

    It is a hook on ingest, which verify, forward-auth and the SDK all feed.
    """
    denied = {
        Denial(
            milliseconds(each.at), each.tenant_id, each.key_id, each.denied_by, each.denied_limit
        ): None
        for each in batch.events
        if each.denied_by and each.count and not each.allowed and (each.tenant_id or each.key_id)
    }
    denials = [each for each in denied if each.limit]
    if unexplained := [each for each in denied if not each.limit]:
        denials += await _with_stored_limits(connection, batch, unexplained)
    await report_denials(
        ledger, connection, batch.workspace_id, batch.project_id, batch.env, denials
    )


async def _with_stored_limits(
    connection: AsyncConnection, batch: Batch, denials: Sequence[Denial]
) -> list[Denial]:
    """Looks up the limits of denials that were reported with only an id."""
    policy = await read_policy(connection, batch.project_id)
    callers = {(each.tenant_id, each.key_id) for each in denials}
    known_tenants = await _rows(connection, tenants, batch, {tenant for tenant, _ in callers})
    known_keys = await _rows(connection, api_keys, batch, {key for _, key in callers})
    of_routes = {limit.id: limit for route in policy.routes for limit in route.limits}
    of_callers = {
        (tenant_id, key_id): _limits(policy, known_tenants.get(tenant_id), known_keys.get(key_id))
        for tenant_id, key_id in callers
    }
    return [
        Denial(at, tenant, key, by, of_callers[tenant, key].get(by) or of_routes.get(by))
        for at, tenant, key, by, _ in denials
    ]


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

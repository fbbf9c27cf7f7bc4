"""Ranks a project's tenants by how near they are to their limits.

Recent usage picks a few candidates, and peeks at their counters put them in order.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit, counts_requests
from tidegate._core.periods import DEFAULT_ANCHOR_MS, period_around
from tidegate._core.policy import Policy, resolve, tenant_overrides
from tidegate._counters.clock import Clock
from tidegate._counters.store import Store
from tidegate._server.console.diagnosis import find_cause
from tidegate._server.console.meters import CounterRef, Meter, TenantCounters, read_meters
from tidegate._server.console.refusals import (
    Refused,
    latest_refusals,
    named_callers,
    refused_tenants,
)
from tidegate._server.db.database import Database
from tidegate._server.db.engines import STATEMENT_TIMEOUT_SECONDS
from tidegate._server.db.schema import moment
from tidegate._server.features.keys.service import active_keys_of
from tidegate._server.features.tenants.clients import clients_of
from tidegate._server.features.tenants.service import find_tenants
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.features.usage.busiest import busiest_tenants
from tidegate._server.time_sharing import off_loop
from tidegate._server.web.shared_calls import SharedCalls

_SHOWN = 8
_CANDIDATES_PER_MEASURE = 10
_SUBJECTS_READ = 500
_COUNTERS_PER_TENANT = 100
_REUSE_PER_SECOND_OF_WORK = 50
_REFRESH_WAIT_SECONDS = 0.02
_MAX_CANDIDATE_AGE_SECONDS = 60

_QuotasOf = Callable[[TenantCounters], Awaitable[list[Meter]]]
_Status = Literal["disabled", "limited", "refused", "near", "passing"]


class RankedTenant(NamedTuple):
    """Pairs a tenant with the meter that refuses it, or else its fullest, and its denials."""

    tenant: Tenant
    meter: Meter | None
    denied: int
    status: _Status


class Summary(NamedTuple):
    """Holds what a project's recent usage says, and when and how slowly that was found."""

    denied: dict[str, int]
    """The recent denials of each tenant that is worth ranking, by its id."""
    refused: list[Refused]
    shadowed: list[Refused]
    made_at: float
    took: float


class TenantRanking:
    """Ranks tenants for the overview, and caches the summary of each project and env."""

    def __init__(self, database: Database, store: Store, clock: Clock) -> None:
        self._database = database
        self._store = store
        self._clock = clock
        self._cache: dict[tuple[str, str], Summary] = {}
        self._refreshes = SharedCalls[None]()

    async def aclose(self) -> None:
        await self._refreshes.drain(STATEMENT_TIMEOUT_SECONDS)

    async def read(
        self, summary: Summary, env: str, namespace: str, policy: Policy, quotas_of: _QuotasOf
    ) -> list[RankedTenant] | None:
        """Returns the tenants that were refused most, and then those nearest their limits.

        Returns None while metering is off.
        """
        denied, now = summary.denied, self._clock()
        async with self._database.read() as connection:
            tenants = await find_tenants(connection, denied)
            keys = await active_keys_of(connection, tenants, env, moment(now), _SUBJECTS_READ)
            practices = {key.tenant_id for key in keys if key.kind == "partner"}
            clients = await clients_of(connection, practices, _SUBJECTS_READ) if practices else []
            most_denied = sorted(tenants.values(), key=lambda tenant: -denied[tenant.id])[:_SHOWN]
            refusals = {
                tenant.id: await latest_refusals(connection, tenant.project_id, env, tenant.id, now)
                for tenant in most_denied
                if denied[tenant.id]
            }
        counters: list[CounterRef] = []
        quotas: list[Meter] = []
        for tenant in most_denied if len(refusals) == _SHOWN else tenants.values():
            of_tenant = TenantCounters(policy, tenant.at(moment(now)))
            every = of_tenant.of_subjects(
                (key for key in keys if key.tenant_id == tenant.id),
                (client.client_id for client in clients if client.tenant_id == tenant.id),
                named_callers(refusals.get(tenant.id, ())),
            )
            own = list(islice(every, _COUNTERS_PER_TENANT))
            counters += of_tenant.shared() + own
            quotas += await quotas_of(of_tenant)
            if denied[tenant.id]:  # It may be a route's limit that refuses.
                counters += islice(of_tenant.on_routes(own), _COUNTERS_PER_TENANT)
        meters = await read_meters(self._store, namespace, counters)
        if meters is None:
            return None
        ranked, meters = [], meters + quotas
        for id, tenant in tenants.items():
            enforced = [
                m for m in meters if m.counter.tenant_id == id and not m.counter.limit.shadow
            ]
            refused = refusals.get(id, [])
            cause = await find_cause(self._store, namespace, policy, enforced, refused, now)
            meter = cause.meter if cause else max(enforced, key=attrgetter("share"), default=None)
            is_refused = bool(refused) and refused[0].is_recent(now)
            if denied[id] or (meter and meter.used):
                status = _status(tenant, meter, is_refused)
                ranked.append(RankedTenant(tenant, meter, denied[id], status))
        ranked.sort(key=lambda e: (e.denied, e.meter.urgency if e.meter else (0, 0)), reverse=True)
        return ranked[:_SHOWN]

    async def summary(self, project_id: str, env: str, policy: Policy) -> Summary | None:
        """Returns the project's summary, or None until a large project's first one is made.

        Making one reads a row for each active tenant. A slow refresh therefore finishes in the
        background, and the page uses the previous summary.
        """
        now, cache_key = time.monotonic(), (project_id, env)
        self._cache = {
            other: cached
            for other, cached in self._cache.items()
            if now - cached.made_at < _MAX_CANDIDATE_AGE_SECONDS
        }
        refresh, cached = (
            partial(self._refresh_candidates, project_id, env, policy),
            self._cache.get(cache_key),
        )
        if cached is None or now - cached.made_at > cached.took * _REUSE_PER_SECOND_OF_WORK:
            refreshing = self._refreshes.start(cache_key, refresh)
            if cached is None or cached.took < _REFRESH_WAIT_SECONDS:
                await asyncio.wait([refreshing], timeout=_REFRESH_WAIT_SECONDS)
        return self._cache.get(cache_key, cached)

    async def _refresh_candidates(self, project_id: str, env: str, policy: Policy) -> None:
        started, project = time.monotonic(), (project_id, env, self._clock())
        async with self._database.read() as connection:
            rows = await busiest_tenants(connection, *project, _CANDIDATES_PER_MEASURE)
            # Each of these reads as many rows again, so it runs only if it can find something.
            refused, shadowed = [], []
            if any(row.denied for row in rows):
                refused = await refused_tenants(connection, *project, by_shadows=False)
            if rows:
                shadowed = await refused_tenants(connection, *project, by_shadows=True)
        by_share = await off_loop(lambda: sorted(rows, key=partial(_share, policy), reverse=True))
        denied = {row.id: int(row.denied) for row in by_share[:_CANDIDATES_PER_MEASURE]}
        denied |= {each.id: each.calls for each in refused[:_SHOWN]}
        now = time.monotonic()
        self._cache[project_id, env] = Summary(denied, refused, shadowed, now, now - started)


def _status(tenant: Tenant, meter: Meter | None, is_refused: bool) -> _Status:
    if tenant.disabled:
        return "disabled"
    if meter and meter.state == "full":
        return "limited"
    if is_refused:
        return "refused"
    return "near" if meter and meter.state == "near" else "passing"


def _share(policy: Policy, row: Any) -> float:
    """Scores a tenant's recent units against the slowest rate that its limits allow."""
    # The tenant may have moved to a plan that is newer than `policy`.
    with suppress(TidegateError):
        limits = resolve(policy, row.plan, tenant_overrides({"limits": row.limits})).limits
        on_requests = (limit for limit in limits if counts_requests(limit) and not limit.shadow)
        spans = ((e.window_ms or _period_ms(e)) / e.limit for e in on_requests)
        return int(row.units) * max(spans, default=0)
    return 0


def _period_ms(limit: Limit) -> int:
    start, end = period_around(limit.period or "day", DEFAULT_ANCHOR_MS, DEFAULT_ANCHOR_MS)
    return end - start

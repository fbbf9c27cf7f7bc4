"""Ranks a project's tenants by how near they are to their limits.

Recent usage picks a few candidates, and peeks at their counters put them in order.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from tidegate._core.errors import TidegateError
from tidegate._core.limits import counts_requests
from tidegate._core.policy import Policy, resolve, tenant_overrides
from tidegate._counters.clock import Clock
from tidegate._counters.store import Store
from tidegate._server.console.meters import CounterRef, Meter, TenantCounters, read_meters
from tidegate._server.db.database import Database
from tidegate._server.db.engines import STATEMENT_TIMEOUT_SECONDS
from tidegate._server.db.schema import moment
from tidegate._server.features.keys.service import active_keys_of
from tidegate._server.features.tenants.clients import clients_of
from tidegate._server.features.tenants.service import find_tenants
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.features.usage.service import busiest_tenants
from tidegate._server.time_sharing import off_loop
from tidegate._server.web.shared_calls import SharedCalls

_SHOWN = 8
_CANDIDATES_PER_MEASURE = 10
_SUBJECTS_READ = 500
_COUNTERS_PER_TENANT = 100
_REUSE_PER_SECOND_OF_WORK = 50
_REFRESH_WAIT_SECONDS = 0.02
_MAX_CANDIDATE_AGE_SECONDS = 60


class RankedTenant(NamedTuple):
    """Pairs a tenant with its fullest meter and its number of recent denials."""

    tenant: Tenant
    meter: Meter
    denied: int


class _Candidates(NamedTuple):
    """Holds the tenants that are worth ranking, and when and how slowly they were found."""

    denied: dict[str, int]
    """Recent denials, by tenant id."""
    made_at: float
    took: float


class TenantRanking:
    """Ranks tenants for the overview, and caches the candidates of each project and env."""

    def __init__(self, database: Database, store: Store, clock: Clock) -> None:
        self._database = database
        self._store = store
        self._clock = clock
        self._cache: dict[tuple[str, str], _Candidates] = {}
        self._refreshes = SharedCalls[None]()

    async def aclose(self) -> None:
        await self._refreshes.drain(STATEMENT_TIMEOUT_SECONDS)

    async def read(
        self, project_id: str, env: str, namespace: str, policy: Policy
    ) -> list[RankedTenant] | Literal["pending"] | None:
        """Returns the tenants that are nearest their limits, the most urgent first.

        Returns "pending" until a large project's first candidates are found, and None while
        metering is off.
        """
        denied = await self._candidates(project_id, env, policy)
        if denied is None:
            return "pending"
        async with self._database.read() as connection:
            tenants = await find_tenants(connection, denied)
            now = moment(self._clock())
            keys = await active_keys_of(connection, tenants, env, now, _SUBJECTS_READ)
            practices = {key.tenant_id for key in keys if key.kind == "partner"}
            clients = await clients_of(connection, practices, _SUBJECTS_READ) if practices else []
        counters: list[CounterRef] = []
        for tenant in tenants.values():
            of_tenant = TenantCounters(policy, tenant)
            every = of_tenant.of_subjects(
                (key for key in keys if key.tenant_id == tenant.id),
                (client.client_id for client in clients if client.tenant_id == tenant.id),
            )
            own = list(islice(every, _COUNTERS_PER_TENANT))
            counters += of_tenant.shared() + own
            if denied[tenant.id]:  # It may be a route's limit that refuses.
                counters += islice(of_tenant.on_routes(own), _COUNTERS_PER_TENANT)
        meters = await read_meters(self._store, namespace, counters)
        if meters is None:
            return None
        ranked: dict[str, RankedTenant] = {}
        for meter in sorted(meters, key=lambda meter: meter.urgency, reverse=True):
            tenant_id = meter.counter.tenant_id
            ranked.setdefault(tenant_id, RankedTenant(tenants[tenant_id], meter, denied[tenant_id]))
        return [each for each in ranked.values() if each.meter.used or each.denied][:_SHOWN]

    async def _candidates(self, project_id: str, env: str, policy: Policy) -> dict[str, int] | None:
        """Returns each candidate's recent denials, or None if there is no list yet.

        Finding candidates reads a row for each active tenant. A slow refresh therefore finishes in
        the background, and the page uses the previous list.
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
        latest = self._cache.get(cache_key, cached)
        return None if latest is None else latest.denied

    async def _refresh_candidates(self, project_id: str, env: str, policy: Policy) -> None:
        started = time.monotonic()
        async with self._database.read() as connection:
            rows = await busiest_tenants(
                connection, project_id, env, self._clock(), _CANDIDATES_PER_MEASURE
            )
        by_share = await off_loop(lambda: sorted(rows, key=partial(_share, policy), reverse=True))
        by_denied = sorted((row for row in rows if row.denied), key=lambda row: -row.denied)
        chosen = by_share[:_CANDIDATES_PER_MEASURE] + by_denied[:_CANDIDATES_PER_MEASURE]
        now = time.monotonic()
        denied = {row.id: int(row.denied) for row in chosen}
        self._cache[project_id, env] = _Candidates(denied, now, now - started)


def _share(policy: Policy, row: Any) -> float:
    """Scores a tenant's recent units against the slowest rate that its limits allow."""
    # The tenant may have moved to a plan that is newer than `policy`.
    with suppress(TidegateError):
        limits = resolve(policy, row.plan, tenant_overrides({"limits": row.limits})).limits
        on_requests = (limit for limit in limits if counts_requests(limit) and not limit.shadow)
        return int(row.units) * max((e.window_ms / e.limit for e in on_requests), default=0)
    return 0

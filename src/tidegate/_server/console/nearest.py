"""The tenants nearest their limits: usage picks a shortlist, and peeks put it in order."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from tidegate._core.errors import TidegateError
from tidegate._core.policy import Policy, resolve, tenant_overrides
from tidegate._counters.clock import Clock
from tidegate._counters.store import Store
from tidegate._server.console.meters import Gauge, Gauges, Meter, read_meters
from tidegate._server.db.database import Database
from tidegate._server.db.engines import STATEMENT_TIMEOUT_SECONDS
from tidegate._server.db.schema import moment
from tidegate._server.features.keys.service import active_keys_of
from tidegate._server.features.tenants.clients import clients_of
from tidegate._server.features.tenants.service import find_tenants
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.features.usage.busiest import busiest_tenants
from tidegate._server.web.shared_calls import SharedCalls

_SHOWN = 8
_SHORTLISTED_EACH_WAY = 10
_SUBJECTS_READ = 500
_GAUGES_PER_TENANT = 100
_REUSE_PER_SECOND_OF_WORK = 50
_PATIENCE_SECONDS = 0.02
_OLDEST_SHORTLIST_SECONDS = 60


class Standing(NamedTuple):
    tenant: Tenant
    meter: Meter
    denied: int


class _Shortlist(NamedTuple):
    denied: dict[str, int]
    """Recent denials, by tenant id."""
    made_at: float
    took: float


class Nearest:
    def __init__(self, database: Database, store: Store, clock: Clock) -> None:
        self._database = database
        self._store = store
        self._clock = clock
        self._shortlists: dict[tuple[str, str], _Shortlist] = {}
        self._listings = SharedCalls[None]()

    async def aclose(self) -> None:
        await self._listings.drain(STATEMENT_TIMEOUT_SECONDS)

    async def read(
        self, project_id: str, env: str, space: str, policy: Policy
    ) -> list[Standing] | Literal["ranking"] | None:
        """`ranking` until a large project's first shortlist is made. None while metering is off."""
        denied = await self._shortlist(project_id, env, policy)
        if denied is None:
            return "ranking"
        async with self._database.read() as connection:
            tenants = await find_tenants(connection, denied)
            now = moment(self._clock())
            keys = await active_keys_of(connection, tenants, env, now, _SUBJECTS_READ)
            practices = {key.tenant_id for key in keys if key.kind == "partner"}
            clients = await clients_of(connection, practices, _SUBJECTS_READ) if practices else []
        gauges: list[Gauge] = []
        for tenant in tenants.values():
            of = Gauges(policy, tenant)
            every = of.of_subjects(
                (key for key in keys if key.tenant_id == tenant.id),
                (client.client_id for client in clients if client.tenant_id == tenant.id),
            )
            own = list(islice(every, _GAUGES_PER_TENANT))
            gauges += of.shared() + own
            if denied[tenant.id]:  # It may be a route's limit that refuses.
                gauges += islice(of.on_routes(own), _GAUGES_PER_TENANT)
        meters = await read_meters(self._store, space, gauges)
        if meters is None:
            return None
        standings: dict[str, Standing] = {}
        for meter in sorted(meters, key=lambda meter: meter.urgency, reverse=True):
            tenant_id = meter.gauge.tenant_id
            standings.setdefault(tenant_id, Standing(tenants[tenant_id], meter, denied[tenant_id]))
        return [each for each in standings.values() if each.meter.used or each.denied][:_SHOWN]

    async def _shortlist(self, project_id: str, env: str, policy: Policy) -> dict[str, int] | None:
        """Making one reads a row for each active tenant, so a slow one is made off the page."""
        now, place = time.monotonic(), (project_id, env)
        self._shortlists = {
            other: kept
            for other, kept in self._shortlists.items()
            if now - kept.made_at < _OLDEST_SHORTLIST_SECONDS
        }
        renew, kept = partial(self._list, project_id, env, policy), self._shortlists.get(place)
        if kept is None or now - kept.made_at > kept.took * _REUSE_PER_SECOND_OF_WORK:
            renewal = self._listings.start(place, renew)
            if kept is None or kept.took < _PATIENCE_SECONDS:
                await asyncio.wait([renewal], timeout=_PATIENCE_SECONDS)
        latest = self._shortlists.get(place, kept)
        return None if latest is None else latest.denied

    async def _list(self, project_id: str, env: str, policy: Policy) -> None:
        started = time.monotonic()
        async with self._database.read() as connection:
            rows = await busiest_tenants(
                connection, project_id, env, self._clock(), _SHORTLISTED_EACH_WAY
            )
        by_share = await asyncio.to_thread(sorted, rows, key=partial(_share, policy), reverse=True)
        by_denied = sorted((row for row in rows if row.denied), key=lambda row: -row.denied)
        chosen = by_share[:_SHORTLISTED_EACH_WAY] + by_denied[:_SHORTLISTED_EACH_WAY]
        now = time.monotonic()
        denied = {row.id: int(row.denied) for row in chosen}
        self._shortlists[project_id, env] = _Shortlist(denied, now, now - started)


def _share(policy: Policy, row: Any) -> float:
    """Recent units against the slowest rate that the tenant's limits allow."""
    # The tenant may have moved to a plan that is newer than `policy`.
    with suppress(TidegateError):
        limits = resolve(policy, row.plan, tenant_overrides({"limits": row.limits})).limits
        return int(row.units) * max(limit.window_ms / limit.limit for limit in limits)
    return 0

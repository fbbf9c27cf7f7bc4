"""Reads all of one tenant's meters, and what refuses its calls."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from tidegate._server.console.bounds import METERED_ROUTE_LIMITS, METERED_SUBJECTS
from tidegate._server.console.diagnosis import Cause, find_cause
from tidegate._server.console.meters import Meter, TenantCounters, quota_meter, read_meters
from tidegate._server.console.page_context import PageContext
from tidegate._server.console.refusals import Refusal, latest_refusals, named_callers
from tidegate._server.db.schema import moment
from tidegate._server.features.keys.service import active_keys_of
from tidegate._server.features.tenants.clients import clients_of

_KEY_METERS_SHOWN = 25


class Readings(NamedTuple):
    of_tenant: list[Meter]
    of_keys: list[Meter]
    """Those of its keys, clients and routes, the fullest first."""
    is_partial: bool
    """Whether there are counters that were not read."""
    cause: Cause | None
    last_refusal: Refusal | None

    @property
    def every(self) -> list[Meter]:
        return self.of_tenant + self.of_keys

    @property
    def shown(self) -> list[Meter]:
        """Refusing meters first, then quotas. The rest keep their places as they move."""
        fullest = self.of_keys[:_KEY_METERS_SHOWN]
        named = sorted(fullest, key=lambda meter: (meter.counter.label, meter.counter.limit.id))
        return sorted(named + self.of_tenant, key=lambda m: (-m.urgency[0], m.quota is None))

    @property
    def hidden(self) -> int:
        return max(len(self.of_keys) - _KEY_METERS_SHOWN, 0)


async def read_quotas(ctx: PageContext, counters: TenantCounters) -> list[Meter]:
    if not (quotas := counters.quotas()):
        return []
    statuses, now = ctx.services.quotas.statuses, ctx.services.clock()
    status = await statuses.of_tenant(ctx.workspace_id, counters.tenant.id, ctx.env)
    by_id = {each.id: each for each in status.quotas}
    return [
        quota_meter(each, by_id[each.limit.id], now) for each in quotas if each.limit.id in by_id
    ]


async def read_tenant(
    ctx: PageContext,
    counters: TenantCounters,
    most_subjects: int = METERED_SUBJECTS,
    most_on_routes: int = METERED_ROUTE_LIMITS,
) -> Readings | None:
    """Returns the readings in the page's env, or None while metering is off."""
    services, tenant, now = ctx.services, counters.tenant, ctx.services.clock()
    most, store = most_subjects, services.store
    async with services.database.read() as connection:
        keys = await active_keys_of(connection, [tenant.id], ctx.env, moment(now), most + 1)
        clients = await clients_of(connection, [tenant.id], most + 1)
        refusals = await latest_refusals(connection, tenant.project_id, ctx.env, tenant.id, now)
    client_ids = [client.client_id for client in clients[:most]]
    own = list(counters.of_subjects(keys[:most], client_ids, named_callers(refusals)))
    shared = counters.shared() + counters.budgets()
    meters = await read_meters(store, ctx.namespace, shared + own)
    if meters is None:
        return None
    of_tenant = await read_quotas(ctx, counters) + meters[: len(shared)]
    of_keys = _fullest_first(meters[len(shared) :])
    # The busiest keys go first, in case there are more route limits than are read.
    every = counters.on_routes(meter.counter for meter in of_keys)
    on_routes = list(islice(every, most_on_routes + 1))
    of_routes = await read_meters(store, ctx.namespace, on_routes[:most_on_routes]) or []
    cause = await find_cause(
        store, ctx.namespace, counters.policy, of_tenant + of_keys + of_routes, refusals, now
    )

    def as_calls_meet_it(meter: Meter) -> Meter:
        is_cause = cause and meter.counter._replace(need=0) == cause.meter.counter._replace(need=0)
        return cause.meter if cause and is_cause else meter

    return Readings(
        list(map(as_calls_meet_it, of_tenant)),
        _fullest_first(map(as_calls_meet_it, of_keys + [each for each in of_routes if each.used])),
        max(len(keys), len(clients)) > most or len(on_routes) > most_on_routes,
        cause,
        next(iter(refusals), None),
    )


def _fullest_first(meters: Iterable[Meter]) -> list[Meter]:
    return sorted(meters, key=lambda meter: meter.urgency, reverse=True)

"""The meters of a tenant's page."""

from itertools import islice
from typing import NamedTuple

from tidegate._server.console.bounds import METERED_ROUTE_LIMITS, METERED_SUBJECTS
from tidegate._server.console.meters import Gauges, Meter, read_meters
from tidegate._server.console.visit import Visit
from tidegate._server.db.schema import moment
from tidegate._server.features.keys.service import active_keys_of
from tidegate._server.features.tenants.clients import clients_of
from tidegate._server.features.tenants.shapes import Tenant

_KEY_METERS_SHOWN = 25


class Readings(NamedTuple):
    meters: list[Meter]
    hidden: int
    """Meters that were read, and are emptier than those shown."""
    is_partial: bool
    """Whether there are counters that were not read."""


async def read_tenant(visit: Visit, tenant: Tenant, gauges: Gauges) -> Readings | None:
    """The tenant's own meters, and the fullest of its keys', clients' and routes'."""
    services, now = visit.services, moment(visit.services.clock())
    async with services.database.read() as connection:
        keys = await active_keys_of(connection, [tenant.id], visit.env, now, METERED_SUBJECTS + 1)
        clients = await clients_of(connection, [tenant.id], METERED_SUBJECTS + 1)
    client_ids = [client.client_id for client in clients[:METERED_SUBJECTS]]
    own = list(gauges.of_subjects(keys[:METERED_SUBJECTS], client_ids))
    shared = gauges.shared() + gauges.budgets()
    meters = await read_meters(services.store, visit.space, shared + own)
    if meters is None:
        return None
    of_tenant, of_keys = meters[: len(shared)], _fullest_first(meters[len(shared) :])
    # The busiest keys go first, in case there are more route limits than are read.
    every = gauges.on_routes(meter.gauge for meter in of_keys)
    on_routes = list(islice(every, METERED_ROUTE_LIMITS + 1))
    of_routes = await read_meters(services.store, visit.space, on_routes[:METERED_ROUTE_LIMITS])
    of_keys = _fullest_first(of_keys + [meter for meter in of_routes or () if meter.used])
    # By name, so that meters don't trade places as they move. Only a refusing one goes first.
    shown = sorted(of_keys[:_KEY_METERS_SHOWN], key=lambda m: (m.gauge.label, m.gauge.limit.id))
    return Readings(
        sorted(shown + of_tenant, key=lambda meter: -(meter.wait_ms or 0)),
        max(len(of_keys) - _KEY_METERS_SHOWN, 0),
        max(len(keys), len(clients)) > METERED_SUBJECTS or len(on_routes) > METERED_ROUTE_LIMITS,
    )


def _fullest_first(meters: list[Meter]) -> list[Meter]:
    return sorted(meters, key=lambda meter: meter.urgency, reverse=True)

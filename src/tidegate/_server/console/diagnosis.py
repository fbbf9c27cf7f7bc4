"""Finds the one limit that a tenant's calls meet.

Usage says which calls the enforcer refused, and what they cost. The store is then asked whether
such a call would pass now, so the answer is its verdict and no guess from the meters.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tidegate._core.limits import counts_requests
from tidegate._core.policy import Policy
from tidegate._counters.store import Store
from tidegate._server.console.meters import CounterRef, Meter, quota_meter, read_meters
from tidegate._server.console.refusals import Refusal

_CALLS_TRIED = 5


class Cause(NamedTuple):
    """A limit that refuses. With no `wait_ms`, it has just refused calls of unknown size."""

    meter: Meter
    refusal: Refusal | None
    """The calls that met it, if any has lately."""


async def find_cause(
    store: Store,
    namespace: str,
    policy: Policy,
    meters: Sequence[Meter],
    refusals: Sequence[Refusal],
    now_ms: int,
) -> Cause | None:
    """Returns what refuses the latest refused calls or, failing that, would refuse the next."""
    enforced = [
        each for each in meters if not (each.counter.is_budget or each.counter.limit.shadow)
    ]
    quotas = {each.quota.id: each.quota for each in meters if each.quota}
    calls: dict[tuple[str, str], Refusal] = {}
    for refusal in refusals:
        calls.setdefault((refusal.key_id, refusal.route), refusal)
    for refusal in list(calls.values())[:_CALLS_TRIED]:
        counters = list(_met_by(refusal, policy, enforced))
        limits = [each for each in counters if each.limit.id not in quotas]
        met = await read_meters(store, namespace, limits) or []
        met += [
            quota_meter(e, quotas[e.limit.id], now_ms) for e in counters if e.limit.id in quotas
        ]
        if (worst := _fullest(met)) and worst.wait_ms is not None:
            return Cause(worst, refusal)
        named = _fullest([each for each in met if each.counter.limit.id == refusal.limit_id])
        # Usage doesn't keep a refused call's amounts, but they were more than was left.
        if named and named.counter.limit.unit and refusal.is_recent(now_ms):
            return Cause(named, refusal)
    worst = _fullest(enforced)
    return Cause(worst, None) if worst and worst.wait_ms is not None else None


def _fullest(meters: Sequence[Meter]) -> Meter | None:
    return max(meters, key=lambda meter: meter.urgency, default=None)


def _met_by(refusal: Refusal, policy: Policy, meters: Sequence[Meter]) -> Iterator[CounterRef]:
    """Yields the counters that such a call is checked against, each with what it needs of it."""
    route = next((each for each in policy.routes if each.key == refusal.route), None)
    amounts = dict(route.amounts) if route else {}
    counters = [meter.counter for meter in meters]
    # A partner key has no counters, and usage doesn't say which client it acted for.
    has_counters = any(counter.subject == refusal.key_id for counter in counters)
    for counter in counters:
        limit, is_named = counter.limit, counter.limit.id == refusal.limit_id
        is_clients = not has_counters and counter.label.startswith("Client ")
        if not (counter.subject in (None, refusal.key_id) or is_clients):
            continue
        if counter.route and not (is_named or counter.route == refusal.route):
            continue
        if not counts_requests(limit):
            if is_named or limit.unit in amounts:
                yield counter._replace(need=amounts.get(limit.unit or "") or 1)
        elif counter.route:
            yield counter
        elif route is None or route.cost:
            yield counter._replace(need=limit.cost or refusal.cost)

"""Reads how much of each limit is in use right now. It only peeks, so it spends nothing."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from tidegate._core.limits import Limit, Limits, Quota, counts_requests, encode_limit
from tidegate._core.operations import NEVER, Operation, Result, compile_limits
from tidegate._core.policy import (
    Allowance,
    Policy,
    Route,
    key_overrides,
    partner_subject,
    resolve,
    tenant_overrides,
)
from tidegate._core.policy.layers import TENANT_FIELDS
from tidegate._core.quotas import encode_quota
from tidegate._core.rates import rate_text
from tidegate._counters.store import Store, run_soon
from tidegate._server.db.schema import milliseconds
from tidegate._server.features.keys.shapes import Key
from tidegate._server.features.quotas.shapes import QuotaStatus
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.time_sharing import ITEMS_PER_STEP, take_turn

_ALL_KEYS = "All keys together"
_NEAR = 0.8

_Source = Literal["plan", "tenant", "key", "route"]


class CounterRef(NamedTuple):
    """Identifies one counter: a limit, and the key or client that it counts, if any."""

    tenant_id: str
    limit: Limit
    label: str
    subject: str | None
    set_by: _Source
    """Where the limit is changed."""
    route: str | None = None
    is_budget: bool = False
    """Whether it counts workflow runs, and so refuses no call to the API."""
    need: int = 1
    """How much one call takes of it."""


class Meter(NamedTuple):
    """Holds one reading of a counter."""

    counter: CounterRef
    used: int
    wait_ms: int | None
    """Until a call passes, or NEVER. None if one would now, as it always would for a shadow."""
    reset_after_ms: int
    quota: QuotaStatus | None = None
    """Set if the limit is a quota. `used` is then the part of it that is gone."""

    @property
    def takes_credits(self) -> bool:
        return isinstance(self.counter.limit, Quota) and self.counter.limit.takes_credits

    @property
    def capacity(self) -> int:
        return self.counter.limit.burst or self.counter.limit.limit

    @property
    def left(self) -> int:
        return self.capacity - self.used + (self.quota.credits if self.quota else 0)

    @property
    def share(self) -> float:
        return self.used / self.capacity if self.capacity else 1

    @property
    def rate(self) -> str:
        return limit_rate(self.counter.limit)

    @property
    def state(self) -> str:
        return "full" if self.wait_ms is not None else "near" if self.share >= _NEAR else "free"

    @property
    def urgency(self) -> tuple[float, float]:
        """Returns a sort key that is highest for the limit that `denied_by` would name."""
        return math.inf if self.wait_ms == NEVER else self.wait_ms or 0, self.share


def limit_rate(limit: Limit) -> str:
    return rate_text(encode_quota(limit) if isinstance(limit, Quota) else encode_limit(limit))


def quota_meter(counter: CounterRef, status: QuotaStatus, now_ms: int) -> Meter:
    """Makes a meter of a quota's status, since the store alone may not have all of its use."""
    quota, ends_in = counter.limit, milliseconds(status.period_end) - now_ms
    assert isinstance(quota, Quota)
    wait = None
    if quota.overage == "refuse" and counter.need > status.remaining + status.credits:
        wait = ends_in if counter.need <= status.limit + status.credits else NEVER
    return Meter(counter, status.limit - status.remaining, wait, ends_in, status)


class TenantCounters:
    """Lists the counters of one tenant, under the limits that enforcement resolves for it."""

    def __init__(self, policy: Policy, tenant: Tenant) -> None:
        self.policy = policy
        self.tenant = tenant
        own = tenant_overrides({name: getattr(tenant, name) for name in TENANT_FIELDS})
        self._overrides = replace(own, boost=tenant.boost.factor if tenant.boost else 1)
        self.allowance: Allowance = resolve(policy, tenant.plan, self._overrides)
        self._set_by: _Source = "tenant" if tenant.limits else "plan"

    def of_key(self, key: Key) -> Allowance:
        own = key_overrides({"limits": key.limits})
        return resolve(self.policy, self.tenant.plan, self._overrides, own)

    def shared(self) -> list[CounterRef]:
        return self._of(self.allowance.limits, _ALL_KEYS, None, self._set_by)

    def quotas(self) -> list[CounterRef]:
        set_by: _Source = "plan" if self.tenant.quotas is None else "tenant"
        return [
            CounterRef(self.tenant.id, each, f"Quota of {each.unit or 'requests'}", None, set_by)
            for each in self.allowance.quotas
        ]

    def budgets(self) -> list[CounterRef]:
        counters = []
        for mode, limits in self.allowance.workflows.items():
            set_by: _Source = "tenant" if mode in (self.tenant.workflows or ()) else "plan"
            counters += self._of(limits, f"{mode.title()} workflow runs", None, set_by)
        return [counter._replace(is_budget=True) for counter in counters]

    def of_subjects(
        self, keys: Iterable[Key], client_ids: Iterable[str], callers: Iterable[str] = ()
    ) -> Iterator[CounterRef]:
        """Yields the counters of these keys, clients, and callers that an application has named.

        A partner key has none of its own, because it spends its client's.
        """
        keys, limits = list(keys), self.allowance.limits
        names = Counter(key.name for key in keys)
        for key in keys:
            label = f"Key {key.name or key.hint}"
            label += f" ({key.hint})" if key.name and names[key.name] > 1 else ""
            if key.limits is not None:
                yield from self._of(self.of_key(key).limits, label, key.id, "key")
            elif key.kind == "standard":
                yield from self._of(limits, label, key.id, self._set_by)
        for client_id in client_ids:
            subject = partner_subject(self.tenant.id, client_id)
            yield from self._of(limits, f"Client {client_id}", subject, self._set_by)
        for caller in callers:
            yield from self._of(limits, f"Caller {caller}", caller, self._set_by)

    def on_routes(self, of_subjects: Iterable[CounterRef]) -> Iterator[CounterRef]:
        """Yields the counters of route limits: the tenant's, then each given key's or client's."""
        labels = {None: _ALL_KEYS} | {counter.subject: counter.label for counter in of_subjects}
        for subject, label in labels.items():
            for route in (each for each in self.policy.routes if each.limits):
                limits, where = self._of_route(route), f"{label}, on {route.key}"
                for counter in self._of(limits, where, subject, "route"):
                    yield counter._replace(route=route.key)

    def _of_route(self, route: Route) -> Limits:
        if self._overrides.boost == 1:
            return route.limits
        plan, layer = self.tenant.plan, self._overrides
        every = resolve(self.policy, plan, layer, route=route, in_one_check=False).limits
        return every[-len(route.limits) :]

    def _of(self, limits: Limits, label: str, subject: str | None, by: _Source) -> list[CounterRef]:
        scope = "key" if subject else "tenant"
        return [
            CounterRef(self.tenant.id, limit, label, subject, by, need=limit.cost or 1)
            for limit in limits
            if limit.scope == scope
        ]


async def read_meters(
    store: Store, namespace: str, counters: Sequence[CounterRef]
) -> list[Meter] | None:
    """Reads each counter, in order. Returns None while metering is off."""
    if store.health().metering != "metered":
        return None
    results: list[Result] = []
    # A peek that fails is an uncounted call, so one goes ahead to find out.
    steps = range(1, len(counters), ITEMS_PER_STEP)
    for some in (counters[:1], *(counters[start : start + ITEMS_PER_STEP] for start in steps)):
        results += await asyncio.gather(*(_peek(store, namespace, counter) for counter in some))
        if not all(result.metered for result in results[len(results) - len(some) :]):
            return None
        await take_turn()
    return [_meter(counter, result) for counter, result in zip(counters, results, strict=True)]


def _meter(counter: CounterRef, result: Result) -> Meter:
    (reading,), limit = result.readings, counter.limit
    capacity, wait = limit.burst or limit.limit, None if result.allowed else result.waits[0]
    if counter.need > capacity and not limit.shadow:
        wait = NEVER
    return Meter(counter, min(reading.used, capacity), wait, reading.reset_at_ms - result.now_ms)


def _peek(store: Store, namespace: str, counter: CounterRef) -> asyncio.Future[Result]:
    limit, spare = counter.limit, counter.need - 1
    # A peek asks for room for 1. A size is no part of a counter's name, so a limit that is smaller
    # by the rest of the cost gives the wait for the whole cost.
    if counts_requests(limit) and 0 < spare < (limit.burst or limit.limit):
        smaller = {"burst": limit.burst - spare} if limit.burst else {"limit": limit.limit - spare}
        limit = replace(limit, **smaller)
    # Each limit is asked alone, because a verdict tells only the longest wait.
    limits = compile_limits((limit,), counter.subject is not None, True, None)
    tenant, amounts = counter.tenant_id, dict.fromkeys(limits.units, counter.need)
    peek = Operation("peek", limits, namespace, tenant, counter.subject, 0, amounts=amounts)
    return run_soon(store, peek)

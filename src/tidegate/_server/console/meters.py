"""Reads how much of each limit is in use right now. It only peeks, so it spends nothing."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from tidegate._core.limits import Limit, Limits, encode_limit
from tidegate._core.operations import Operation, Result, compile_limits
from tidegate._core.policy import (
    Allowance,
    Policy,
    key_overrides,
    partner_subject,
    resolve,
    tenant_overrides,
)
from tidegate._core.policy.layers import TENANT_FIELDS
from tidegate._core.rates import rate_text
from tidegate._core.verdict import Verdict, verdict_of
from tidegate._counters.store import Store, run_soon
from tidegate._server.features.keys.shapes import Key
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


class Meter(NamedTuple):
    """Holds one reading of a counter."""

    counter: CounterRef
    used: int
    wait_ms: int | None
    """Until a call passes. None if one would now, as it always would for a shadow."""
    reset_after_ms: int

    @property
    def capacity(self) -> int:
        return self.counter.limit.burst or self.counter.limit.limit

    @property
    def share(self) -> float:
        return self.used / self.capacity

    @property
    def rate(self) -> str:
        return rate_text(encode_limit(self.counter.limit))

    @property
    def state(self) -> str:
        return "full" if self.wait_ms is not None else "near" if self.share >= _NEAR else "free"

    @property
    def urgency(self) -> tuple[int, float]:
        """Returns a sort key that is highest for the limit that `denied_by` would name."""
        return self.wait_ms or 0, self.share


class TenantCounters:
    """Lists the counters of one tenant, under the limits that enforcement resolves for it."""

    def __init__(self, policy: Policy, tenant: Tenant) -> None:
        self._policy = policy
        self._tenant = tenant
        overrides = tenant_overrides(tenant.model_dump(include=set(TENANT_FIELDS)))
        self.allowance: Allowance = resolve(policy, tenant.plan, overrides)
        self._set_by: _Source = "tenant" if tenant.limits else "plan"

    def shared(self) -> list[CounterRef]:
        return self._of(self.allowance.limits, _ALL_KEYS, None, self._set_by)

    def budgets(self) -> list[CounterRef]:
        counters = []
        for mode, limits in self.allowance.workflows.items():
            set_by: _Source = "tenant" if mode in (self._tenant.workflows or ()) else "plan"
            counters += self._of(limits, f"{mode.title()} workflow runs", None, set_by)
        return counters

    def of_subjects(self, keys: Iterable[Key], client_ids: Iterable[str]) -> Iterator[CounterRef]:
        """Yields the counters of these keys and clients.

        A partner key has none of its own, because it spends its client's.
        """
        for key in keys:
            label = f"Key {key.name or key.hint}"
            if (own := key_overrides({"limits": key.limits}).limits) is not None:
                yield from self._of(own, label, key.id, "key")
            elif key.kind == "standard":
                yield from self._of(self.allowance.limits, label, key.id, self._set_by)
        for client_id in client_ids:
            subject = partner_subject(self._tenant.id, client_id)
            yield from self._of(self.allowance.limits, f"Client {client_id}", subject, self._set_by)

    def on_routes(self, of_subjects: Iterable[CounterRef]) -> Iterator[CounterRef]:
        """Yields the counters of route limits: the tenant's, then each given key's or client's."""
        labels = {None: _ALL_KEYS} | {counter.subject: counter.label for counter in of_subjects}
        for subject, label in labels.items():
            for route in self._policy.routes:
                yield from self._of(route.limits, f"{label}, on {route.key}", subject, "route")

    def _of(self, limits: Limits, label: str, subject: str | None, by: _Source) -> list[CounterRef]:
        scope = "key" if subject else "tenant"
        return [
            CounterRef(self._tenant.id, e, label, subject, by) for e in limits if e.scope == scope
        ]


async def read_meters(
    store: Store, namespace: str, counters: Sequence[CounterRef]
) -> list[Meter] | None:
    """Reads each counter, in order. Returns None while metering is off."""
    if store.health().metering != "metered":
        return None
    verdicts: list[Verdict] = []
    # A peek that fails is an uncounted call, so one goes ahead to find out.
    steps = range(1, len(counters), ITEMS_PER_STEP)
    for some in (counters[:1], *(counters[start : start + ITEMS_PER_STEP] for start in steps)):
        results = await asyncio.gather(*(_peek(store, namespace, counter) for counter in some))
        verdicts += map(verdict_of, results)
        if not all(result.metered for result in results):
            return None
        await take_turn()
    return [
        Meter(
            counter,
            (state.burst or state.limit) - state.remaining,
            verdict.retry_after_ms,
            state.reset_after_ms,
        )
        for counter, verdict in zip(counters, verdicts, strict=True)
        for state in verdict.limits
    ]


def _peek(store: Store, namespace: str, counter: CounterRef) -> asyncio.Future[Result]:
    # Each limit is asked alone, because a verdict tells only the longest wait.
    limits = compile_limits((counter.limit,), counter.subject is not None, True, None)
    tenant, nothing = counter.tenant_id, dict.fromkeys(limits.units, 0)
    peek = Operation("peek", limits, namespace, tenant, counter.subject, 0, amounts=nothing)
    return run_soon(store, peek)

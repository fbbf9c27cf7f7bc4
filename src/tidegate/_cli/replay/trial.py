"""Puts logged requests through the middleware's enforcer, and keeps count of what it decides."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import cast

import msgspec

from tidegate._cli.replay.formats import Entry
from tidegate._core.addresses import UNKNOWN_CLIENT, Network
from tidegate._core.limits import Limit
from tidegate._core.operations import LimitSet, Operation, Result
from tidegate._core.policy import Caller, Policy
from tidegate._core.subjects import address_namespace
from tidegate._counters.store import DirectStore, Waiter
from tidegate._sdk.enforcement.enforcer import Enforcer
from tidegate._sdk.enforcement.request import AsgiHeaders, Request
from tidegate._sdk.enforcement.steps import run_blocking
from tidegate._sdk.gates import Gate
from tidegate._sdk.stand_ins import StandIn

_NO_HEADERS = AsgiHeaders([])
_PREFLIGHT = AsgiHeaders([(b"origin", b"null"), (b"access-control-request-method", b"GET")])
_CLIENT_HUNG_UP = 499  # nginx's status for that.


class Client(msgspec.Struct, frozen=True, gc=False):
    """Whom a request is listed under. The address is set only if the request has no caller."""

    tenant: str | None
    key: str | None
    plan: str | None
    address: str | None


@dataclass(slots=True)
class LimitUse:
    scope: str
    """`address`, `key` or `tenant`."""
    refused: int = 0
    """For a shadow limit, the requests that it would have refused."""
    overage: int = 0
    peak: int = 0
    peak_at_ms: int | None = None
    peak_by: str | None = None


class Trial:
    """One policy, with counters of its own that run on the log's clock."""

    def __init__(self, policy: Policy, trusted_proxies: tuple[Network, ...]) -> None:
        self.policy = policy
        self.limits: dict[Limit, LimitUse] = {}
        self.requests, self.refusals = Counter[str | None](), Counter[str | None]()
        """These two are by route."""
        self.without_address = self.without_status = 0
        backend = Gate()._backend
        backend.use(stand_in := StandIn(0))
        # Refunds go to the backend's store, and must be seen here too.
        backend.store, self.failover = cast(DirectStore, self), stand_in.store.failover
        self._stand_in, self._addresses = stand_in, address_namespace(backend.namespace)
        self._uses_of = lru_cache(8_192)(self._find_uses)
        # A log does not say what a key may do, so every request has the permissions that it needs.
        routes = tuple(msgspec.structs.replace(route, requires=()) for route in policy.routes)
        unrestricted = replace(policy, routes=routes)
        self._enforcer = Enforcer(
            namespace=backend.namespace,
            policy=lambda: unrestricted,
            identify=lambda request: request.raw,
            trusted_proxies=trusted_proxies,
            max_json_bytes=None,
            backend=backend,
        )

    def decide(self, entry: Entry) -> str | None:
        """Returns the id of the limit that refuses the request, if one does."""
        self._stand_in.now_ms, self._entry = entry.at_ms, entry
        request = self._request = _request_of(entry)
        outcome = run_blocking(self._enforcer.steps(request), self, _body_is_unseen)
        self.requests[outcome.route] += 1
        if outcome.refusal is None:
            if (settlement := outcome.settlement) is not None:
                self.without_status += entry.status is None
                settlement.status, settlement.always_blocks = entry.status, True
                settlement.is_disconnected = entry.status == _CLIENT_HUNG_UP
                settlement.end(outcome)
            return None
        limit = None if outcome.result is None else outcome.result.denied_limit
        assert limit is not None, "With a memory store and no key checks, only a limit refuses"
        self.limits[limit].refused += 1
        self.refusals[outcome.route] += 1
        return limit.id

    def client(self) -> Client:
        """Names who made the last request."""
        entry, request = self._entry, self._request
        if request.raw is None:
            return Client(None, None, None, request.client_ip)
        return Client(entry.tenant, entry.key, entry.plan, None)

    def run(self, operation: Operation) -> Result:
        """Runs one of the enforcer's operations, and notes how full it leaves each limit."""
        is_address = operation.namespace == self._addresses
        if is_address and operation.key == UNKNOWN_CLIENT:  # These are not all one client.
            self.without_address += 1
            return Result(operation, True, True, self._entry.at_ms)
        result = self._stand_in.store.run(operation)
        uses = self._uses_of(operation.limits, is_address)
        for use, reading in zip(uses, result.readings):  # noqa: B905
            if reading.used > use.peak:
                entry = self._entry
                subject = entry.key if use.scope == "key" else entry.tenant
                use.peak, use.peak_at_ms = reading.used, entry.at_ms
                use.peak_by = self._request.client_ip if is_address else subject
        for index, charged in result.quota_uses:
            uses[index].overage += charged.overage
        if result.waits and operation.kind != "peek":
            for index in operation.limits.shadows:
                uses[index].refused += result.waits[index] != 0
        return result

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        waiter.set_result(self.run(operation))

    def _find_uses(self, limits: LimitSet, is_address: bool) -> list[LimitUse]:
        return [
            self.limits.setdefault(limit, LimitUse("address" if is_address else limit.scope))
            for limit in (each.source for each in limits.counted)
        ]


def _request_of(entry: Entry) -> Request:
    peer, headers = entry.ip, _NO_HEADERS
    if entry.is_preflight:
        headers = _PREFLIGHT
    elif peer is not None and "," in peer:
        hops, _, peer = peer.rpartition(",")
        peer, headers = peer.strip(), AsgiHeaders([(b"x-forwarded-for", hops.encode())])
    has_caller = entry.key is not None or entry.tenant is not None
    caller = Caller(key=entry.key, tenant=entry.tenant, plan=entry.plan) if has_caller else None
    return Request(entry.method, entry.path, headers, peer, caller)


def _body_is_unseen(_: int) -> bool:
    return False

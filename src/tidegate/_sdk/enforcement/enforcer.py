"""Decides a request, in this order: its address, its caller, its body's size, the caller's limits.

The enforcer does no I/O. It yields steps, which `run_blocking` or `run_async` carries out, so
ASGI, WSGI and forward-auth all share one decision.
"""

import logging
from collections.abc import Callable, Generator
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from tidegate._core.addresses import Network
from tidegate._core.bounds import MAX_JSON_BYTES
from tidegate._core.errors import TidegateError
from tidegate._core.operations import Operation, Result
from tidegate._core.permissions import permission_refusal
from tidegate._core.policy import Caller, Policy
from tidegate._core.policy.callers import billing_from
from tidegate._core.policy.matching import MatcherOf, RouteMatcher
from tidegate._core.quotas import DEFAULT_BILLING
from tidegate._core.subjects import address_namespace
from tidegate._sdk.backend import Backend
from tidegate._sdk.enforcement.checks import (
    check_address,
    check_body,
    check_in_parts,
    choose_headers,
)
from tidegate._sdk.enforcement.compiled_policy import (
    CompiledPolicy,
    CompiledRoute,
    built_in_with_any_units,
)
from tidegate._sdk.enforcement.computed import ComputedThrottle, as_one_route, check_apart, work_out
from tidegate._sdk.enforcement.functions import Function
from tidegate._sdk.enforcement.identity import Identify, Identity, subjects_of
from tidegate._sdk.enforcement.outcome import Denial, Outcome, Settlement
from tidegate._sdk.enforcement.request import ClientFinder, Request, is_preflight
from tidegate._sdk.enforcement.steps import Await, Step, Steps

if TYPE_CHECKING:
    from tidegate._sdk.enforcement.throttles import Declared

UNKNOWN_POLICY = built_in_with_any_units()
"""Stands in for a server's policy until that has loaded."""

_NO_CALLER = "This route needs a caller with permissions, so send your API key."
_NO_POLICY = "Permissions can't be checked yet. Try again shortly."

logger = logging.getLogger("tidegate")


_BY_ADDRESS, _BY_CALLER = Denial("ip"), Denial()
_IDENTIFIED = (Caller, Identity)
_UNDECLARED = None, (), ()


class Enforcer:
    """Applies a policy to requests.

    `policy` is called for each request, and may raise a TidegateError to refuse it. `on_outcome`
    is called with every outcome that `counts`, once it is final. Reservations are kept with the
    `backend`. Without one, whatever depends on the end of the response is skipped.
    """

    def __init__(
        self,
        *,
        namespace: str,
        policy: Callable[[], Policy],
        identify: Identify | None = None,
        exempt_when: Function[bool] | None = None,
        trusted_proxies: tuple[Network, ...] = (),
        max_json_bytes: int | None = MAX_JSON_BYTES,
        on_outcome: Callable[[Outcome], None] | None = None,
        matcher: MatcherOf = RouteMatcher,
        backend: Backend | None = None,
    ) -> None:
        self._backend = backend
        self._takes_slots = backend is not None
        self._namespace = namespace
        self._address_namespace = address_namespace(namespace)
        self._policy = policy
        self._identify = identify
        self._exempt_when = exempt_when
        self._clients = ClientFinder(trusted_proxies)
        self._max_json_bytes = max_json_bytes
        self._on_outcome = on_outcome
        self._matcher = matcher
        self._compiled: CompiledPolicy | None = None
        self._may_warn_of_anonymity = identify is None

    def steps(self, request: Request, declared: "Declared | None" = None) -> Steps:
        """Decides a request, as a rule with two operations. `declared` comes from `@throttle`."""
        outcome = Outcome()
        if request.method == "OPTIONS" and is_preflight(request.headers):
            return outcome
        try:
            policy, compiled = self._policy(), self._compiled
            if compiled is None or compiled.policy is not policy:
                compiled = self._compiled = CompiledPolicy(policy, self._matcher, self._takes_slots)
            outcome.policy = policy
            own, _, computed = declared or _UNDECLARED
            route = compiled.route_for(request.method, request.path, own)
            if request.alias is not None:
                route = compiled.with_alias(route, request.method, request.alias, own)
            if route.exempt:
                outcome.refusal = yield from check_body(request, self._max_json_bytes)
                return outcome
            outcome.route, outcome.cost, outcome.amounts = route.name, route.cost, route.amounts
            outcome.refusal = yield from self._decide(request, compiled, route, computed, outcome)
        except TidegateError as error:
            outcome.refusal = error.with_traceback(None)
        except BaseException:  # `identify` has failed, or the request's task was cancelled.
            if outcome.settlement is not None:
                outcome.settlement.end(outcome)
            raise
        if outcome.is_exempt:
            return outcome
        outcome.counts = True
        if outcome.settlement is None:
            if self._on_outcome is not None:
                self._on_outcome(outcome)
        elif outcome.refusal is not None:
            outcome.settlement.end(outcome)
        return outcome

    def _decide(
        self,
        request: Request,
        compiled: CompiledPolicy,
        route: CompiledRoute,
        computed: tuple[ComputedThrottle, ...],
        outcome: Outcome,
    ) -> Generator[Step, Any, TidegateError | Denial | None]:
        result: Result
        request.client_ip, address = self._clients.find(request.peer, request.headers.forwarded_for)
        by_address, space = route.address_limits, self._address_namespace
        if self._exempt_when is not None and (yield from self._exempt_when.steps(request)):
            outcome.is_exempt, by_address, computed = True, None, ()
        elif route.needs_response or (compiled.policy.units and self._on_outcome is not None):
            self._expect_response(outcome, route, route.needs_response)
        if compiled.exempts_addresses and compiled.is_exempt_address(request.client_ip):
            by_address = None
        # As a rule the address comes first, so that a flood never reaches `identify`.
        if by_address is not None and compiled.counts_callers_addresses:
            limits, overflow = by_address
            if overflow or route.needs_response or limits.shadows:
                allowed = yield from check_address(by_address, space, address, route, outcome)
            else:  # This is the usual case of `check_address`, written out to save a generator.
                result = yield Operation("check", limits, space, None, address, 1, route.on_failure)
                outcome.result, allowed = result, result.allowed
            if not allowed:
                return _BY_ADDRESS
            by_address = None

        found: Any = None
        if self._identify is not None:
            request.public = route.public
            try:
                found = self._identify(request)
            except TidegateError as refusal:
                found = refusal
            if found is not None and type(found) not in _IDENTIFIED and isawaitable(found):
                found = yield Await(found)
        elif self._may_warn_of_anonymity and route.source and route.source.limits:
            self._may_warn_of_anonymity = False
            logger.warning("With no identify=, the caller limits of %s are idle.", route.name)
        if by_address is not None:
            if isinstance(found, Caller) or (isinstance(found, Identity) and not found.refusal):
                by_address = route.address_limits_of_callers
            if by_address and not (
                yield from check_address(by_address, space, address, route, outcome)
            ):
                return _BY_ADDRESS
        if computed:
            route, denial = yield from self._apply(
                computed, request, found, compiled, route, address, outcome
            )
            if denial is not None:
                return denial
        if found is None:
            if route.requires:
                return TidegateError("API_KEY_MISSING", _NO_CALLER)
            return (yield from check_body(request, self._max_json_bytes))
        if isinstance(found, Caller):
            caller, of_tenant, of_key, error = found, None, None, None
            billing = billing_from(anchor) if (anchor := found.billing_anchor) else DEFAULT_BILLING
        elif isinstance(found, Identity):
            caller, of_tenant, of_key, error = found.caller, found.tenant, found.key, found.refusal
            billing = found.billing
        elif isinstance(found, TidegateError):
            return found.with_traceback(None)
        else:
            raise TypeError(f"identify must return a Caller or None, not {type(found).__name__}")
        if route.requires and error is None and not getattr(found, "is_unrestricted", False):
            error = permission_refusal(route.requires, caller.permissions or ())
        elif caller.permissions is not None and compiled.policy is UNKNOWN_POLICY:
            return TidegateError("LIMITER_UNAVAILABLE", _NO_POLICY, headers={"Retry-After": "1"})

        outcome.caller = request.caller = caller
        if outcome.is_exempt:
            return error or (yield from check_body(request, self._max_json_bytes))
        tenant, key = subjects_of(caller)
        has_key, has_tenant = key is not None, tenant is not None
        limits, cost, overflow, slot_ids, has_units = compiled.caller_limits(
            route, caller.plan, of_tenant, of_key, has_key, has_tenant
        )
        if error is None and request.headers.has_content_type:
            error = yield from check_body(request, self._max_json_bytes)
        if error is None:
            outcome.has_quotas = limits.has_quotas
            if slot_ids or has_units:
                self._expect_response(outcome, route, slot_ids)
            check = Operation(
                "check",
                limits,
                self._namespace,
                tenant,
                key,
                cost,
                route.on_failure,
                route.amounts,
                None,
                billing,
            )
            if not (cost and (limits.counted or overflow)):
                if outcome.settlement is not None:  # The handler may still reserve something.
                    outcome.settlement.note_check(check, None)
                if route.cost:
                    return None
            else:
                if overflow or limits.has_slots:
                    result = yield from check_in_parts(check, overflow, outcome, of_address=False)
                    limits = result.operation.limits
                else:
                    result = yield check
                    if limits.shadows:
                        outcome.shadow_denied_by += result.shadow_denied_by
                    if outcome.settlement is not None:
                        outcome.settlement.note_check(check, result)
                if not result.metered:
                    outcome.quotas_charged = result.is_in_doubt
                if not result.allowed:
                    outcome.result = result
                    return _BY_CALLER
                if limits.enforced or route.cost:
                    choose_headers(outcome, result, route)
                    return None

        # What is left is a refusal, or a free route that no enforced limit has counted.
        if error is None:
            who = caller.plan, of_tenant, of_key, has_key, has_tenant
            limits = compiled.caller_limits(compiled.no_route(), *who).limits
        if limits.counted:  # The peek only supplies headers, so its failure refuses nobody.
            limits = limits.variant((), "slots")
            result = yield Operation(
                "peek", limits, self._namespace, tenant, key, 0, "open", billing=billing
            )
            choose_headers(outcome, result, None if error else route)
        return error

    def _apply(
        self,
        computed: tuple[ComputedThrottle, ...],
        request: Request,
        found: object,
        compiled: CompiledPolicy,
        route: CompiledRoute,
        address: str,
        outcome: Outcome,
    ) -> Generator[Step, Any, tuple[CompiledRoute, Denial | None]]:
        """Returns the route with what these throttles add, and charges those that count apart."""
        identity = Identity(found) if isinstance(found, Caller) else found
        if isinstance(identity, Identity):
            outcome.caller = request.caller = identity.caller
            lacking = permission_refusal(route.requires, identity.caller.permissions or ())
            is_refused = bool(identity.refusal or (lacking and not identity.is_unrestricted))
        else:
            is_refused = found is not None or bool(route.requires)
        applied = yield from work_out(computed, request, compiled.policy, is_refused)
        if not applied:
            return route, None
        route = compiled.with_throttle(route, as_one_route(applied))
        outcome.cost = route.cost
        if route.needs_response or any(each.route.ip for each in applied):
            self._expect_response(outcome, route, ())
        if outcome.settlement is None:
            return route, None
        outcome.settlement.follow(route)
        counted = None if compiled.is_exempt_address(request.client_ip) else address
        return route, (yield from check_apart(applied, route, self._namespace, counted, outcome))

    def _expect_response(
        self, outcome: Outcome, route: CompiledRoute, needed_by: tuple[str, ...]
    ) -> None:
        """Leaves the outcome open until the response ends, or notes what is skipped instead."""
        if self._backend is None:
            outcome.not_enforced += needed_by
        elif outcome.settlement is None:
            outcome.settlement = Settlement(self._backend, route, self._on_outcome)
            if route.refund_on:  # Most routes have none, and are spared the call.
                outcome.settlement.follow(route)

"""Compiles a policy into the limit sets that requests are checked against, and caches them."""

import logging
from collections.abc import Iterable
from functools import lru_cache
from ipaddress import ip_address
from types import MappingProxyType
from typing import NamedTuple

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.limits import Limit, Limits, set_problem
from tidegate._core.operations import LeftOut, LimitSet, compile_limits
from tidegate._core.policy import BUILT_IN_POLICY, Layer, Policy, Route, resolve
from tidegate._core.policy.matching import MatcherOf, strictest
from tidegate._core.policy.refunds import statuses_in
from tidegate._core.policy.requirements import RequiredPermissions
from tidegate._core.policy.routes import combine
from tidegate._core.policy.templates import ANY_METHOD, METHODS, shape

_NO_ROUTE = Route(method="*", template="/")
_LONGEST_CACHED_PATH = 256
_MOST_PLAN_WARNINGS = 100

_statuses = lru_cache(256)(statuses_in)

logger = logging.getLogger("tidegate")


class AddressLimits(NamedTuple):
    limits: LimitSet
    overflow: list[LimitSet]
    """The limits that do not fit in that check, as checks of their own."""


class CompiledRoute:
    """What applies to a request before its caller is known. It is hashed by identity.

    `source` and `name` are None for a request that has no entry in the policy and no throttle.
    """

    def __init__(
        self,
        policy: Policy,
        source: Route | None,
        left_out: LeftOut,
        requires: tuple[str, ...] = (),
    ) -> None:
        route = source or _NO_ROUTE
        self.source = source
        self.name = None if source is None else source.key
        self.cost = route.cost
        self.amounts = MappingProxyType(dict(route.amounts))
        self.requires = requires
        self.exempt = route.exempt and not requires
        self.public = route.public and not requires
        self.on_failure = route.on_failure
        self.has_own_address_limits = any(not limit.shadow for limit in route.ip)
        limits = policy.ip + route.ip
        self.address_limits = _address_limits(limits, left_out)
        self.address_limits_of_callers = _address_limits(route.ip, left_out)
        """Those that count a valid caller, if the default ones count only anonymous requests."""
        self.refund_on_as_written = policy.refund_on if route.refund_on is None else route.refund_on
        self.refund_on = _statuses(self.refund_on_as_written)
        self.own_address_limits = route.ip
        self.own_units = frozenset(limit.unit for limit in route.limits if limit.unit)
        self.needs_response = (*_slot_ids(limits), *["refund_on"] * bool(self.refund_on))
        """Names what only a middleware that sees the response end can enforce."""
        self.warnings: set[tuple[str, str]] = set()
        """Those that have been logged about its handler's use of `reserve` and `settle`."""


class CallerLimits(NamedTuple):
    limits: LimitSet
    cost: int
    """At 0 the route is free, and the limits only supply headers."""
    overflow: list[LimitSet]
    """The limits that do not fit in that check, as checks of their own."""
    slot_ids: tuple[str, ...]
    has_units: bool


class CompiledPolicy:
    """Caches what has been worked out from one policy. A new policy gets a new one.

    Without `takes_slots`, its concurrent limits are skipped.
    """

    def __init__(self, policy: Policy, matcher: MatcherOf, takes_slots: bool) -> None:
        self.policy = policy
        self._left_out: LeftOut = None if takes_slots else "slots"
        self.caller_limits = lru_cache(16_384)(self._caller_limits)
        self._matcher = matcher(policy.routes)
        self._required = RequiredPermissions(policy.routes)
        self.counts_callers_addresses = policy.address_rules.counts_callers
        self.exempts_addresses = bool(policy.address_rules.exempt)
        self.is_exempt_address = lru_cache(16_384)(self._is_exempt_address)
        self._compiled = lru_cache(8_192)(self._compile)
        self._recent = lru_cache(8_192)(self._find)
        self._unknown_plans: set[str | None] = set()
        self._overflowing: set[str | None] = set()

    def route_for(self, method: str, path: str, declared: Route | None) -> CompiledRoute:
        """Finds a request's route. `declared` is what `@throttle` says about its handler."""
        if not self.policy.routes:
            return self._compiled(None, declared)
        if len(method) + len(path) > _LONGEST_CACHED_PATH:
            return self._find(method, path, declared)
        return self._recent(method, path, declared)

    def no_route(self) -> CompiledRoute:
        return self._compiled(None, None)

    def with_alias(
        self, route: CompiledRoute, method: str, alias: str, declared: Route | None
    ) -> CompiledRoute:
        """Adds to `route` the limits of another path to the same handler."""
        other = self.route_for(method, alias, declared)
        requires = tuple(sorted({*route.requires, *other.requires}))
        if other.source is None or other.source == route.source:
            is_same = requires == route.requires
            return route if is_same else self._compiled(route.source, None, requires)
        return self._compiled(strictest(route.source, other.source), None, requires)

    def with_throttle(self, route: CompiledRoute, declared: Route) -> CompiledRoute:
        """Adds to `route` what a throttle's functions have given for one request."""
        return self._compiled(route.source, declared, route.requires)

    def _is_exempt_address(self, client_ip: str | None) -> bool:
        if client_ip is None:
            return False
        address = ip_address(client_ip)
        return any(address in network for network in self.policy.address_rules.exempt)

    def _find(self, method: str, path: str, declared: Route | None) -> CompiledRoute:
        return self._compiled(
            self._matcher.match(method, path), declared, self._required.of(method, path)
        )

    def _compile(
        self, route: Route | None, declared: Route | None, requires: tuple[str, ...] = ()
    ) -> CompiledRoute:
        route = combine(route, declared) if route and declared else route or declared
        compiled = CompiledRoute(self.policy, route, self._left_out, requires)
        if compiled.address_limits and compiled.address_limits.overflow:
            self._warn_of_overflow(compiled)
        return compiled

    def _caller_limits(
        self,
        route: CompiledRoute,
        plan: str | None,
        tenant: Layer | None,
        key: Layer | None,
        has_key: bool,
        has_tenant: bool,
    ) -> CallerLimits:
        try:
            # Without a route, `resolve` would try the limits beside those of every route.
            allowance = resolve(
                self.policy,
                self._known(plan),
                tenant,
                key,
                route.source or _NO_ROUTE,
                in_one_check=False,
            )
        except TidegateError as error:
            if tenant is None and key is None:
                raise _cannot_enforce(route.source, error) from None
            # Overrides can arrive a moment before or after the policy that they fit.
            logger.warning("Using the plan's limits in place of a caller's own: %s", error.message)
            return self._caller_limits(route, plan, None, None, has_key, has_tenant)
        units = tuple(route.amounts)
        limits, *overflow = _compile_in_parts(
            allowance.limits, has_key, has_tenant, units, self._left_out, allowance.quotas
        )
        if overflow:
            self._warn_of_overflow(route)
        has_subject = {"key": has_key, "tenant": has_tenant}
        given = [each for each in allowance.limits + allowance.quotas if has_subject[each.scope]]
        has_units = any(limit.unit for limit in given)
        return CallerLimits(limits, allowance.cost, overflow, _slot_ids(given), has_units)

    def _warn_of_overflow(self, route: CompiledRoute) -> None:
        if route.name not in self._overflowing:
            self._overflowing.add(route.name)
            logger.warning(
                "The limits of %s don't fit in one check, so they are checked in parts. A request "
                "that one part refuses has spent the parts before it.",
                route.name,
            )

    def _known(self, plan: str | None) -> str | None:
        try:
            return self.policy._plan_name(plan)
        except TidegateError as error:
            if plan not in self._unknown_plans and len(self._unknown_plans) < _MOST_PLAN_WARNINGS:
                self._unknown_plans.add(plan)
                logger.warning("Using the default limits for an unknown %s", error.message)
            return None


class _AnyUnits(Policy):
    def _unit_problem(self, units: Iterable[str | None]) -> None:
        return None


def built_in_with_any_units() -> Policy:
    """Returns a stand-in for a server's policy, whose units a throttle or a handler may use."""
    return _AnyUnits.from_dict(BUILT_IN_POLICY.document())


def refuse_unfit(policy: Policy, declared: Iterable[Route]) -> None:
    """Raises if a throttle takes a check past its bounds, on any plan."""
    if not (declared := list(declared)):
        return
    entries = {(route.method, shape(route.template)): route for route in policy.routes}
    for route in declared:
        template = shape(route.template)
        for_any = entries.get((ANY_METHOD, template))
        methods = METHODS if route.method == ANY_METHOD else [route.method]
        try:
            for entry in dict.fromkeys(entries.get((each, template), for_any) for each in methods):
                both = combine(entry, route) if entry else route
                if problem := set_problem(policy.ip + both.ip):
                    raise invalid("limits", problem)
                for plan in (None, *policy.plans):
                    resolve(policy, plan, route=both)
        except TidegateError as error:
            raise invalid("throttle", f"on {route.key}, {error.message}") from None


def _compile_in_parts(
    limits: Limits,
    has_key: bool,
    has_tenant: bool,
    units: tuple[str, ...],
    left_out: LeftOut,
    quotas: Limits = (),
) -> list[LimitSet]:
    """Returns one set, or several if a throttle or an override takes it past a check's bounds.

    The quotas are in the first set, with the plan's limits.
    """
    parts: list[Limits] = [()]
    for limit in limits:
        if set_problem((*parts[-1], limit, *(quotas if len(parts) == 1 else ()))):
            parts.append(())
        parts[-1] += (limit,)
    parts[0] += quotas
    sets = [compile_limits(part, has_key, has_tenant, units, left_out) for part in parts]
    return [each for each in sets if each.counted or each.missing_units] or sets[:1]


def _address_limits(limits: Limits, left_out: LeftOut) -> AddressLimits | None:
    if not limits:
        return None
    first, *overflow = _compile_in_parts(limits, True, False, (), left_out)
    return AddressLimits(first, overflow)


def _slot_ids(limits: Iterable[Limit]) -> tuple[str, ...]:
    return tuple(limit.id for limit in limits if limit.algorithm == "concurrent")


def _cannot_enforce(route: Route | None, error: TidegateError) -> TidegateError:
    """Logs the cause and returns a 500, since the error is the vendor's and not the caller's."""
    logger.error("Can't enforce %s: %s", route.key if route else "the plan", error.message)
    return TidegateError("INTERNAL")

"""A policy, worked out into the terms that requests are checked on."""

import logging
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.policy import Layer, LimitSet, Policy, Route, resolve
from tidegate._core.policy.matching import MatcherOf, strictest
from tidegate._core.policy.routes import combine
from tidegate._core.policy.templates import ANY_METHOD, METHODS, shape
from tidegate._core.terms import OnFailure, Terms

_LONGEST_CACHED_PATH = 256
_MOST_PLAN_WARNINGS = 100

logger = logging.getLogger("tidegate")


class RouteRules:
    """A route, or the lack of one, and its address check. Hashed by identity, which is quick."""

    __slots__ = ("address", "exempt", "narrowed", "public", "route")

    def __init__(self, policy: Policy, route: Route | None) -> None:
        self.route = route
        self.exempt = route is not None and route.exempt
        self.public = route is not None and route.public
        self.narrowed = route is not None and bool(route.ip)
        limits = policy.ip + (route.ip if route else ())
        on_failure = route.on_failure if route else None
        self.address = _terms(limits, 1, True, False, on_failure) if limits else None


class CallerTerms(NamedTuple):
    charge: Terms | None
    """None on a route that costs nothing."""
    peek: Terms | None
    """None if no limit has its subject."""


class Rulebook:
    """Everything is cached, and goes when the policy is replaced."""

    def __init__(self, policy: Policy, matcher: MatcherOf) -> None:
        self.policy = policy
        self.caller_terms = lru_cache(16_384)(self._caller_terms)
        self._matcher = matcher(policy.routes)
        self._rules = lru_cache(8_192)(self._rules_of)
        self._recent = lru_cache(8_192)(self._find)
        self._unknown_plans: set[str | None] = set()

    def rules_for(self, method: str, path: str, declared: Route | None) -> RouteRules:
        """`declared` is what `@throttle` says about the request's handler."""
        if not self.policy.routes:
            return self._rules(None, declared)
        if len(method) + len(path) > _LONGEST_CACHED_PATH:
            return self._find(method, path, declared)
        return self._recent(method, path, declared)

    def joined(
        self, rules: RouteRules, method: str, alias: str, declared: Route | None
    ) -> RouteRules:
        """`rules`, with the limits of another path to the same handler."""
        other = self.rules_for(method, alias, declared)
        if other.route is None or other.route == rules.route:
            return rules
        return self._rules(strictest(rules.route, other.route), None)

    def _find(self, method: str, path: str, declared: Route | None) -> RouteRules:
        return self._rules(self._matcher.match(method, path), declared)

    def _rules_of(self, route: Route | None, declared: Route | None) -> RouteRules:
        route = combine(route, declared) if route and declared else route or declared
        try:
            return RouteRules(self.policy, route)
        except TidegateError as error:
            raise _cannot_enforce(route, error) from None

    def _caller_terms(
        self,
        rules: RouteRules,
        plan: str | None,
        tenant: Layer | None,
        key: Layer | None,
        has_key: bool,
        has_tenant: bool,
    ) -> CallerTerms:
        # Without a route, `resolve` would judge the limits beside those of every route.
        route = rules.route or _NO_ROUTE
        try:
            allowance = resolve(self.policy, self._known(plan), tenant, key, route)
        except TidegateError as error:
            if tenant is None and key is None:
                raise _cannot_enforce(rules.route, error) from None
            # Overrides can arrive a moment before or after the policy that they fit.
            logger.warning("Using the plan's limits in place of a caller's own: %s", error.message)
            return self._caller_terms(rules, plan, None, None, has_key, has_tenant)
        peek = _terms(allowance.limits, 0, has_key, has_tenant, "open")
        if not peek.rules:
            return CallerTerms(None, None)
        if allowance.cost == 0:
            return CallerTerms(None, peek)
        charge = _terms(allowance.limits, allowance.cost, has_key, has_tenant, route.on_failure)
        return CallerTerms(charge, peek)

    def _known(self, plan: str | None) -> str | None:
        try:
            return self.policy._plan_name(plan)
        except TidegateError as error:
            if plan not in self._unknown_plans and len(self._unknown_plans) < _MOST_PLAN_WARNINGS:
                self._unknown_plans.add(plan)
                logger.warning("Using the default limits for an unknown %s", error.message)
            return None


def refuse_unfit(policy: Policy, declared: Iterable[Route]) -> None:
    """Raise if a throttle takes a check past its bounds, on any plan."""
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
                RouteRules(policy, both)
                for plan in (None, *policy.plans):
                    resolve(policy, plan, route=both)
        except TidegateError as error:
            raise invalid("throttle", f"on {route.key}, {error.message}") from None


_NO_ROUTE = Route(method="*", template="/")


@lru_cache(maxsize=8_192)
def _terms(
    limits: LimitSet, cost: int, has_key: bool, has_tenant: bool, on_failure: OnFailure | None
) -> Terms:
    return Terms(limits, cost, has_key=has_key, has_tenant=has_tenant, on_failure=on_failure)


def _cannot_enforce(route: Route | None, error: TidegateError) -> TidegateError:
    """The vendor's mistake, not the caller's: a 500, with the cause in the log."""
    logger.error("Can't enforce %s: %s", route.key if route else "the plan", error.message)
    return TidegateError("INTERNAL")

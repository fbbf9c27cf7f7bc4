"""Works out and checks, for each request, a throttle that was given functions.

Such a throttle has counters of its own. Its limits per key or tenant join the caller's check.
Those per address, or per a function's subject, are checked just before that.
"""

import hashlib
import math
from collections.abc import Generator, Iterable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from msgspec.structs import replace

from tidegate._core.bounds import CHECK_COST
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.operations import Kind, Operation, Result, compile_limits
from tidegate._core.policy import Policy, Route
from tidegate._core.policy.fields import Problems
from tidegate._core.policy.routes import combine, read_route
from tidegate._core.policy.templates import ANY_METHOD
from tidegate._core.rates import UNLIMITED
from tidegate._core.subjects import address_namespace, canonical
from tidegate._sdk.enforcement.compiled_policy import CompiledRoute
from tidegate._sdk.enforcement.functions import (
    Condition,
    Function,
    WrongResult,
    read_text,
    wrong_type,
)
from tidegate._sdk.enforcement.outcome import Denial, Outcome
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.steps import Step
from tidegate._sdk.enforcement.throttle_entries import throttle_entry
from tidegate._sdk.leases import DEFAULT_LEASE_SECONDS, new_hold


class Arguments:
    """The arguments of a throttle, of which at least one is a function."""

    def __init__(self, rate: Any, per: Any, cost: Any, when: Any, refund_on: Any) -> None:
        self.rate = Function("rate", rate, _read_rate) if callable(rate) else None
        self.per = Function("per", per, read_text) if callable(per) else None
        self.cost = Function("cost", cost, _read_cost) if callable(cost) else None
        self.when = None if when is None else Condition("when", when)
        self.fixed_rate = None if self.rate else rate
        self.fixed_cost: int = 1 if self.cost else cost
        per = per.strip().lower() if isinstance(per, str) else per
        self.scope, self.refund_on = "key" if self.per else per, refund_on
        self.needs_caller = per in ("key", "tenant") or (rate is None and refund_on is None)
        self.counts_addresses = per == "ip" and rate is not None
        self.route(ANY_METHOD, "/", None, self.fixed_cost)  # What is fixed is checked at import.

    def route(self, method: str, template: str, rate: str | None, cost: int) -> Route:
        """Returns the entry for a rate from the function, or with None for the fixed one."""
        rates = self.fixed_rate if rate is None else None if rate == UNLIMITED else rate
        entry = throttle_entry(rates, self.scope, cost, self.refund_on)
        with Problems() as problems:
            route = read_route(method, template, entry, "throttle", problems)
        return replace(route, ip=route.limits, limits=()) if self.per else route


class Applied(NamedTuple):
    """What a throttle comes to for one request. `route.ip` holds the limits that count apart."""

    route: Route
    subject: str | None
    """What those count by. None is the client's address."""


class ComputedThrottle:
    """A throttle with functions, on one route, where it is the `number`th such throttle."""

    def __init__(self, arguments: Arguments, method: str, template: str, number: int) -> None:
        self._arguments, self._method, self._template = arguments, method, template
        self._label = f"{method} fn{number}"
        self._route = lru_cache(1_024)(self._make_route)

    def applies_to(self, request: Request, is_refused: bool) -> bool:
        """A request whose key is refused still counts towards the limits of its address."""
        if is_refused:
            return self._arguments.counts_addresses
        return request.caller is not None or not self._arguments.needs_caller

    def steps(self, request: Request, policy: Policy) -> Generator[Step, Any, Applied | None]:
        given, subject = self._arguments, None
        if given.when and not (yield from given.when.steps(request)):
            return None
        if given.per and (subject := (yield from given.per.steps(request))) is None:
            return None
        rate = (yield from given.rate.steps(request)) if given.rate else None
        cost = (yield from given.cost.steps(request)) if given.cost else given.fixed_cost
        try:
            route = self._route(rate, cost)
            if problem := policy._unit_problem(each.unit for each in route.ip + route.limits):
                raise invalid("rate", problem)
        except TidegateError as error:
            culprit = given.rate or given.per or given.when or given.cost
            assert culprit is not None
            cause = WrongResult(f"belongs to a throttle that can't be enforced: {error.message}")
            raise culprit.failure(cause) from None
        return Applied(route, subject)

    def _make_route(self, rate: str | None, cost: int) -> Route:
        # Ids are made from the method, so the label gives its limits some that no other has.
        route = self._arguments.route(self._label, self._template, rate, cost)
        return replace(route, method=self._method)


def work_out(
    throttles: Iterable[ComputedThrottle], request: Request, policy: Policy, is_refused: bool
) -> Generator[Step, Any, list[Applied]]:
    """Calls the throttles' functions, and returns what applies to the request."""
    found = []
    for throttle in throttles:
        if throttle.applies_to(request, is_refused) and (
            applied := (yield from throttle.steps(request, policy))
        ):
            found.append(applied)
    return found


def as_one_route(applied: list[Applied]) -> Route:
    return _combined(tuple(each.route for each in applied))


@lru_cache(maxsize=4_096)
def _combined(routes: tuple[Route, ...]) -> Route:
    return reduce(combine, routes)


def check_apart(
    applied: list[Applied],
    route: CompiledRoute,
    namespace: str,
    address: str | None,
    outcome: Outcome,
) -> Generator[Step, Any, Denial | None]:
    """Charges the limits that count apart from the caller. An exempt address is given as None."""
    settlement, units = outcome.settlement, tuple(route.amounts)
    assert settlement is not None
    # Addresses come first, because they stay spent whatever refuses the request later.
    for own, subject in sorted(applied, key=lambda each: each.subject is not None):
        of_address = subject is None
        key = address if subject is None else _counted_as(subject)
        if not own.ip or key is None:
            continue
        limits = compile_limits(own.ip, True, False, units)
        kind: Kind = "reserve" if limits.has_slots else "check"
        hold = new_hold(DEFAULT_LEASE_SECONDS * 1000) if limits.has_slots else None
        space = address_namespace(namespace) if of_address else namespace
        check = Operation(kind, limits, space, None, key, 1, route.on_failure, route.amounts, hold)
        reservation = settlement.open(check, of_address=of_address)
        settlement.refunds_refusal |= not of_address
        if not limits.counted:  # The handler may still reserve an amount of its unit.
            continue
        result: Result = yield check
        reservation.start(result)
        outcome.shadow_denied_by += result.shadow_denied_by
        if not result.allowed:
            outcome.result = result
            return Denial("ip" if of_address else None)
        if _left(result) <= _left(outcome.result):
            outcome.result = result
    return None


def _counted_as(subject: str) -> str:
    """A subject may be a secret, such as a token, so only its digest names a counter."""
    return hashlib.sha256(canonical(subject).encode(errors="surrogatepass")).hexdigest()[:40]


def _left(result: Result | None) -> float:
    headline = None if result is None else result.headline()
    return math.inf if headline is None else headline.remaining


def _read_rate(value: Any) -> str:
    parts = value if isinstance(value, list | tuple) else [value]
    if not (parts and all(isinstance(part, str) for part in parts)):
        raise wrong_type(value, f"a rate such as '5/minute', or {UNLIMITED!r}")
    text = "; ".join(parts)
    return UNLIMITED if text.strip().lower() == UNLIMITED else text


def _read_cost(value: Any) -> int:
    if not CHECK_COST.holds(value):
        wanted = CHECK_COST.rule.removeprefix("must be ")
        if type(value) is int:
            raise WrongResult(f"must return {wanted}")
        raise wrong_type(value, wanted)
    return int(value)

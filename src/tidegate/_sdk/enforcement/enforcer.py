"""The order in which a request is judged: address, caller, body size, then the caller's limits."""

import logging
from collections.abc import Awaitable, Callable, Generator
from inspect import isawaitable
from typing import Any

import msgspec

from tidegate._core.addresses import Network
from tidegate._core.bounds import MAX_JSON_BYTES
from tidegate._core.errors import TidegateError
from tidegate._core.policy import Caller, Layer, Policy, Route, partner_subject
from tidegate._core.policy.matching import MatcherOf, RouteMatcher
from tidegate._core.refusals import body_too_large, refusal
from tidegate._core.subjects import address_space, canonical
from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._sdk.enforcement.clients import Clients
from tidegate._sdk.enforcement.request import Request, is_preflight, json_length
from tidegate._sdk.enforcement.rulebook import RouteRules, Rulebook

logger = logging.getLogger("tidegate")


class Identity(msgspec.Struct, frozen=True, gc=False):
    """A caller with its stored overrides. With a `refusal`, its limits are only peeked at."""

    caller: Caller
    tenant: Layer | None = None
    key: Layer | None = None
    refusal: TidegateError | None = None


class Outcome(msgspec.Struct):
    """What was decided. A handler finds it in `scope["state"]` or `environ`, as `tidegate`."""

    caller: Caller | None = None
    verdict: Verdict | None = None
    """What the response's headers describe. None if no limit applied."""
    refusal: TidegateError | None = None
    route: str | None = None
    """Such as `POST /exports/{id}`, if the policy or `@throttle` has an entry for the request."""
    cost: int = 1
    counts: bool = False
    """False for a preflight, and on an exempt route."""


Identified = Identity | Caller | None
Identify = Callable[[Request], Identified | Awaitable[Identified]]
"""May raise a TidegateError, which becomes the response."""

Check = tuple[Terms, str, str | None, str | None]
Step = Check | int | Awaitable[Identified]
"""What a driver is asked to do, and what it sends back.

- The arguments of `Store.check`: the verdict.
- A number of bytes: whether the body is longer than that. The handler must still get the body.
- An awaitable: its result, or else the TidegateError that it raised, thrown in.
"""
Steps = Generator[Step, Any, Outcome]


class Enforcer:
    """`policy` is called for each request, and may raise a TidegateError to refuse it.

    `on_outcome` hears of every outcome that `counts`.
    """

    def __init__(
        self,
        *,
        space: str,
        policy: Callable[[], Policy],
        identify: Identify | None = None,
        trusted_proxies: tuple[Network, ...] = (),
        max_json_bytes: int | None = MAX_JSON_BYTES,
        on_outcome: Callable[[Outcome], None] | None = None,
        matcher: MatcherOf = RouteMatcher,
    ) -> None:
        self._space = space
        self._address_space = address_space(space)
        self._policy = policy
        self._identify = identify
        self._clients = Clients(trusted_proxies)
        self._max_json_bytes = max_json_bytes
        self._on_outcome = on_outcome
        self._matcher = matcher
        self._rulebook: Rulebook | None = None
        self._may_warn_of_anonymity = identify is None

    def steps(self, request: Request, declared: Route | None = None) -> Steps:
        """Judge a request, with at most two checks. `declared` comes from `@throttle`."""
        outcome = Outcome()
        if request.method == "OPTIONS" and is_preflight(request.headers):
            return outcome
        try:
            policy, rulebook = self._policy(), self._rulebook
            if rulebook is None or rulebook.policy is not policy:
                rulebook = self._rulebook = Rulebook(policy, self._matcher)
            rules = rulebook.rules_for(request.method, request.path, declared)
            if request.alias is not None:
                rules = rulebook.joined(rules, request.method, request.alias, declared)
            if rules.exempt:
                outcome.refusal = yield from self._judge_body(request)
                return outcome
            if rules.route is not None:
                outcome.route, outcome.cost = rules.route.key, rules.route.cost
            outcome.refusal = yield from self._judge(request, rulebook, rules, outcome)
        except TidegateError as error:
            outcome.refusal = error.with_traceback(None)
        outcome.counts = True
        if self._on_outcome is not None:
            self._on_outcome(outcome)
        return outcome

    def _judge(
        self, request: Request, rulebook: Rulebook, rules: RouteRules, outcome: Outcome
    ) -> Generator[Step, Any, TidegateError | None]:
        request.client_ip, address = self._clients.find(request.peer, request.headers.forwarded_for)
        if rules.address is not None:
            verdict = outcome.verdict = yield rules.address, self._address_space, None, address
            if not verdict.allowed:
                return refusal(verdict, "ip")

        found: Any = None
        if self._identify is not None:
            request.public = rules.public
            found = self._identify(request)
            if found is not None and type(found) is not Caller and isawaitable(found):
                found = yield found
        elif self._may_warn_of_anonymity and rules.route and rules.route.limits:
            self._may_warn_of_anonymity = False
            logger.warning("With no identify=, the caller limits of %s are idle.", outcome.route)
        if found is None:
            return (yield from self._judge_body(request))
        if isinstance(found, Caller):
            caller, of_tenant, of_key, error = found, None, None, None
        elif isinstance(found, Identity):
            caller, of_tenant, of_key, error = found.caller, found.tenant, found.key, found.refusal
        else:
            raise TypeError(f"identify must return a Caller or None, not {type(found).__name__}")

        outcome.caller = caller
        tenant, key = _subjects(caller)
        charge, peek = rulebook.caller_terms(
            rules, caller.plan, of_tenant, of_key, key is not None, tenant is not None
        )
        if error is None and request.headers.has_content_type:
            error = yield from self._judge_body(request)
        terms = peek if error or charge is None else charge
        if terms is None:
            return error
        verdict = yield terms, self._space, tenant, key
        if terms is charge and not verdict.allowed:
            outcome.verdict = verdict
            return refusal(verdict)
        # The plan is what a caller paces itself by, unless the route's address limit is nearer.
        if error or not rules.narrowed or _remaining(verdict) <= _remaining(outcome.verdict):
            outcome.verdict = verdict
        return error

    def _judge_body(self, request: Request) -> Generator[Step, Any, TidegateError | None]:
        most = self._max_json_bytes
        if most is None:
            return None
        length = json_length(request.headers)
        too_large = (yield most) if length is None else length > most
        return body_too_large(most) if too_large else None


def _subjects(caller: Caller) -> tuple[str | None, str | None]:
    # Plain copies, since a subclass such as an enum may print as something else.
    tenant = None if caller.tenant is None else canonical(str.__str__(caller.tenant))
    if tenant is not None and caller.client is not None:
        return tenant, partner_subject(tenant, caller.client)
    return tenant, None if caller.key is None else canonical(str.__str__(caller.key))


def _remaining(verdict: Verdict | None) -> int:
    return min((state.remaining for state in verdict.limits), default=0) if verdict else 0

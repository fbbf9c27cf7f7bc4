"""Adapts the enforcer to a client that sees the response itself, and ends its own reservations."""

from collections.abc import Generator
from copy import copy
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from tidegate._core.errors import TidegateError
from tidegate._core.operations import Operation, Result
from tidegate._core.policy import BUILT_IN_POLICY
from tidegate._core.policy.raw_paths import RawPathMatcher
from tidegate._core.project_view import Judgement
from tidegate._core.units import Amounts
from tidegate._sdk.enforcement.api_keys import identity_of
from tidegate._sdk.enforcement.compiled_policy import CompiledPolicy, CompiledRoute
from tidegate._sdk.enforcement.computed import ComputedThrottle
from tidegate._sdk.enforcement.enforcer import Enforcer
from tidegate._sdk.enforcement.outcome import Denial, Outcome, Settlement
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.steps import Step


class Exchange:
    """Goes into the enforcer as `Request.raw`, and is told what the enforcer has found so far."""

    judgement: Judgement
    amounts: Amounts | None
    """The client's estimates, which replace or add to the route's."""
    always_settles: bool
    route: CompiledRoute | None = None
    """This and `outcome` are set before the first step, unless the request is not counted."""
    outcome: Outcome


class LeftToClient(Settlement):
    """Marks a request that needs a reservation. It keeps none, since the client ends them."""

    _backend: Any = None
    _route: Any = None
    _on_end: None = None
    unsent_check: Operation | None = None
    """The caller's check, if it had nothing to charge. An amend may still add to it."""

    def open(self, first: Operation, *, of_address: bool) -> Any:
        return None

    def note_check(self, check: Operation, result: Result | None) -> None:
        self.unsent_check = check if result is None else None

    def end(self, outcome: Outcome) -> None:
        pass


class ClientEnforcer(Enforcer):
    """Enforces one project's policy in one env. Set `policy` before each request's first step."""

    def __init__(self, namespace: str, env: str) -> None:
        self.policy = BUILT_IN_POLICY
        super().__init__(
            namespace=namespace,
            policy=lambda: self.policy,
            identify=lambda request: identity_of(request, request.raw.judgement, env),
            max_json_bytes=None,
            matcher=RawPathMatcher,  # The client's router may read a path in any way.
        )
        self._takes_slots = True

    def _decide(
        self,
        request: Request,
        compiled: CompiledPolicy,
        route: CompiledRoute,
        computed: tuple[ComputedThrottle, ...],
        outcome: Outcome,
    ) -> Generator[Step, Any, TidegateError | Denial | None]:
        exchange: Exchange = request.raw
        if exchange.amounts:
            outcome.amounts = {**route.amounts, **exchange.amounts}
            route = _with_units(route, tuple(outcome.amounts))
        if exchange.always_settles and compiled.policy.units:
            # As in Python, usage then gets the settled amounts of a caller with no limit on them.
            self._expect_response(outcome, route, ())
        exchange.route, exchange.outcome = route, outcome
        return super()._decide(request, compiled, route, computed, outcome)

    def _expect_response(
        self, outcome: Outcome, route: CompiledRoute, needed_by: tuple[str, ...]
    ) -> None:
        outcome.settlement = outcome.settlement or LeftToClient()


@lru_cache(maxsize=4_096)
def _with_units(route: CompiledRoute, units: tuple[str, ...]) -> CompiledRoute:
    """Limits are compiled for a route's units. The amounts are put into each check later."""
    route = copy(route)
    route.amounts = MappingProxyType(dict.fromkeys(units, 0))
    return route

"""Decides requests inside an `isolated()` or a `disabled()` block."""

import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any

from tidegate._core.errors import TidegateError
from tidegate._core.policy import Caller, Policy
from tidegate._sdk.enforcement.compiled_policy import built_in_with_any_units
from tidegate._sdk.enforcement.enforcer import Enforcer
from tidegate._sdk.enforcement.outcome import Outcome
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.steps import Steps, run_async, run_blocking
from tidegate._sdk.stand_ins import StandIn

if TYPE_CHECKING:
    from tidegate._sdk.enforcement.throttles import Declared
    from tidegate._sdk.remote.feed import Feed

_NO_LIMITS = Policy.from_dict({"default": {"ip": [], "limits": "unlimited"}})
_NO_SERVER = built_in_with_any_units()
_NO_KEYS = "API keys can't be verified without the server. In a test, use isolated(caller=…)."


class EnforcementUnderTest:
    """Counts in a stand-in's store, and reports no usage.

    `make_enforcer` has the application's options. A server's `feed` is read only for what the
    test has not supplied: the policy, or API keys.
    """

    def __init__(
        self,
        stand_in: StandIn,
        make_enforcer: Callable[..., Enforcer],
        own_policy: Policy | None,
        feed: "Feed | None",
        api_keys: bool,
    ) -> None:
        self.stand_in = stand_in
        self._given_policy = _NO_LIMITS if stand_in.is_disabled else stand_in.policy or own_policy
        self._needs_keys = api_keys and stand_in.identify is None
        self._feed = feed if self._needs_keys or self._given_policy is None else None
        changes: dict[str, Any] = {"policy": self._policy, "on_outcome": None}
        if stand_in.identify is not None:
            changes["identify"] = stand_in.identify
        if stand_in.is_disabled:
            changes |= {"max_json_bytes": None, "exempt_when": None}
        self._enforcer = make_enforcer(**changes)

    def decide(
        self, request: Request, declared: "Declared | None", body_exceeds: Callable[[int], bool]
    ) -> Outcome:
        if self._feed is not None and not self._feed.is_current():
            self._feed.settle()
        return run_blocking(self._steps(request, declared), self.stand_in.store, body_exceeds)

    async def decide_async(
        self,
        request: Request,
        declared: "Declared | None",
        body_exceeds: Callable[[int], Awaitable[bool]],
    ) -> Outcome:
        if self._feed is not None and not self._feed.is_current():
            await self._feed.settle_async()
        return await run_async(self._steps(request, declared), self.stand_in.store, body_exceeds)

    def _steps(self, request: Request, declared: "Declared | None") -> Steps:
        if self.stand_in.is_disabled:
            return Outcome(caller=(yield from self._enforcer.steps(request)).caller)
        return (yield from self._enforcer.steps(request, declared))

    def _policy(self) -> Policy:
        view = None if self._feed is None else self._feed.replica.view
        if view is None and self._needs_keys:
            raise TidegateError("LIMITER_UNAVAILABLE", _NO_KEYS)
        return self._given_policy or (_NO_SERVER if view is None else view.policy)


def stand_in_for_middleware(stand_in: StandIn, arguments: Iterable[Any]) -> None:
    """Gives the request of a view that is called directly the outcome that it may read."""
    caller = stand_in.identify.caller if isinstance(stand_in.identify, FixedCaller) else None
    outcome = Outcome(caller=caller)
    if (flask := sys.modules.get("flask")) and flask.has_request_context():
        flask.request.environ.setdefault("tidegate", outcome)
    for argument in arguments:
        if _is_a(argument, "starlette.requests", "HTTPConnection"):
            argument.scope.setdefault("state", {}).setdefault("tidegate", outcome)
        elif _is_a(argument, "django.http", "HttpRequest") or _is_a(
            argument, "rest_framework.request", "Request"
        ):
            argument.tidegate = argument.META.setdefault("tidegate", outcome)


class FixedCaller:
    """An `identify` that names the same caller for every request."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller

    def __call__(self, _: Request) -> Caller:
        return self.caller


def _is_a(value: object, module: str, name: str) -> bool:
    """Does as `isinstance` does, without importing a framework that is not in use."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))

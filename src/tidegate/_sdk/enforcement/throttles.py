"""`@throttle` only marks a handler. The middleware finds the mark, and makes it a route entry."""

import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, Token
from dataclasses import dataclass
from functools import lru_cache, partial, reduce, update_wrapper
from types import FunctionType, MethodType
from typing import Any, ClassVar, NamedTuple, TypeVar

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.limits import set_problem
from tidegate._core.policy import Route
from tidegate._core.policy.fields import Problems
from tidegate._core.policy.routes import combine, read_route
from tidegate._core.policy.templates import ANY_METHOD, parse_route_key
from tidegate._sdk.backend import stand_ins
from tidegate._sdk.enforcement.computed import Arguments, ComputedThrottle
from tidegate._sdk.enforcement.functions import is_being_decorated
from tidegate._sdk.enforcement.throttle_entries import (
    GivenCost,
    GivenRate,
    GivenRefunds,
    Per,
    When,
    throttle_entry,
)
from tidegate._sdk.enforcement.under_test import stand_in_for_middleware

Handler = TypeVar("Handler")

# Each mark has an attribute of its own, since Django's method_decorator merges functions' dicts.
_MARK_PREFIX = "_tidegate_throttle_"
MARKS_FROM_ABOVE = "_tidegate_throttles_from_above"
IS_DECORATOR = "_tidegate_is_decorator"
RATE_IS_MISSING = "is missing; write @throttle('5/minute'), or give a function that takes (request)"
DISPATCHERS = ("dispatch", "dispatch_request")

_NO_MIDDLEWARE = (
    "Install Tidegate's middleware on this application. "
    "A test that calls the handler directly needs tidegate.testing.disabled()."
)
_NOT_SEEN = (
    "Tidegate's middleware ran, but did not find it on the handler that this request is routed to. "
    "Put @throttle on that handler, and not on a function that it calls. A mounted application of "
    "another framework needs middleware of its own."
)

logger = logging.getLogger("tidegate")


@dataclass(frozen=True, eq=False)
class Throttle:
    entry: dict[str, Any]
    """The table that a policy's `routes` would hold. It is empty if there are `arguments`."""
    arguments: Arguments | None = None
    """Set if any of them is a function, so that the entry depends on the request."""
    made: ClassVar[int] = 0
    """It grows with each new throttle. While it is 0, no request needs its handler looked up."""


class Declared(NamedTuple):
    route: Route
    throttles: tuple[Throttle, ...]
    computed: tuple[ComputedThrottle, ...]


enforced: ContextVar[tuple[Throttle, ...] | None] = ContextVar("tidegate_throttles", default=None)
"""The throttles that middleware has applied to the current request. None outside middleware."""


def note_enforced(throttles: tuple[Throttle, ...]) -> Token[tuple[Throttle, ...] | None]:
    """Lets the handlers of these throttles run, until the token is given to `enforced.reset`."""
    return enforced.set((enforced.get() or ()) + throttles)


def make_throttle(
    rate: GivenRate,
    per: Per,
    cost: GivenCost,
    when: When,
    refund_on: GivenRefunds,
    *,
    routed_by_decorator: bool,
    group: tuple[type, Callable[[Any, Callable[[], None]], None]] | None = None,
) -> Callable[[Handler], Handler]:
    """Returns the decorator. It bears the mark itself, for frameworks that apply it later.

    `group` is the framework's class for a group of routes, and what puts the decorator on one.
    """
    mark = _mark(rate, per, cost, when, refund_on)
    Throttle.made += 1

    def decorate(handler: Any = None) -> Any:
        if handler is None:  # It is called so as a dependency, and before a blueprint's views.
            return _insist(mark, "a dependency or a group of routes")
        if group is not None and isinstance(handler, group[0]):
            group[1](handler, decorate)
            Throttle.made += 1  # What was found out about its routes no longer holds.
            return handler
        if isinstance(handler, staticmethod | classmethod):
            return type(handler)(decorate(handler.__func__))
        if inspect.isclass(handler):
            name = next((name for name in DISPATCHERS if hasattr(handler, name)), None)
            if name is None:
                raise invalid("throttle", f"{handler.__name__} is not a view; decorate its methods")
            setattr(handler, name, _guarded(getattr(handler, name), mark))
            return handler
        if not callable(handler) or any(hasattr(handler, each) for each in ("routes", "wsgi_app")):
            problem = f"goes on a handler, not on this {type(handler).__name__}"
            raise invalid("throttle", f"{problem}; limit a group of routes in the policy")
        guarded = _guarded(handler, mark)
        # Written above @app.get, this runs too late: the router holds the function inside.
        inner: Any = handler
        is_routed = routed_by_decorator or hasattr(handler, "_ninja_operation")
        while is_routed and isinstance(inner, FunctionType | _GeneratorGuard):
            setattr(inner, MARKS_FROM_ABOVE, marks_on(guarded))
            inner = getattr(inner, "__wrapped__", None)
        return guarded

    vars(decorate).update({"__signature__": inspect.Signature(), f"{_MARK_PREFIX}{id(mark)}": mark})
    setattr(decorate, IS_DECORATOR, True)
    return decorate


def _mark(
    rate: GivenRate, per: Per, cost: GivenCost, when: When, refunds: GivenRefunds
) -> Throttle:
    is_bare = callable(rate) and (inspect.isbuiltin(rate) or is_being_decorated(rate))
    if is_bare or (rate is None and cost == 1 and refunds is None):
        raise invalid("rate", RATE_IS_MISSING)
    if callable(per) and rate is None:
        raise invalid("rate", "is missing, so there is nothing to count for each of per's subjects")
    if when is None and not any(map(callable, (rate, per, cost))):
        return Throttle(throttle_entry(rate, per, cost, refunds))
    try:
        return Throttle({}, Arguments(rate, per, cost, when, refunds))
    except TidegateError as error:
        if callable(rate) and "rate" in error.details["fieldErrors"]:  # It may be a bare @throttle.
            raise invalid("rate", RATE_IS_MISSING) from None
        raise


def marks_on(handler: Any) -> tuple[Throttle, ...]:
    attributes = getattr(handler, "__dict__", {})
    return tuple(mark for name, mark in attributes.items() if name.startswith(_MARK_PREFIX))


@lru_cache(maxsize=4_096)
def declare(marks: tuple[Throttle, ...], method: str, template: str) -> Declared:
    """Turns a handler's marks into the entry of one route."""
    with suppress(ValueError):  # One that no policy could spell still serves as a name.
        method, template = parse_route_key(f"{method} {template}")
    with Problems() as problems:
        routes = [read_route(method, template, mark.entry, "throttle", problems) for mark in marks]
    with_functions = enumerate((mark.arguments for mark in marks if mark.arguments), 1)
    computed = (ComputedThrottle(each, method, template, number) for number, each in with_functions)
    return Declared(reduce(combine, routes), marks, tuple(computed))


def _insist(mark: Throttle, name: str, *arguments: Any) -> None:
    """Raises unless the mark was enforced for the current request, or a test has disabled it."""
    applied = enforced.get()
    if applied is None or mark not in applied:
        if stand_ins and stand_ins[-1].is_disabled:
            stand_in_for_middleware(stand_ins[-1], arguments)
            return
        cause = _NO_MIDDLEWARE if applied is None else _NOT_SEEN
        message = f"@throttle on {name} was not enforced. {cause}"
        logger.error(message)
        raise TidegateError("INTERNAL", message)


class _GeneratorGuard(partial[Any]):
    """Guards a generator function as it is called, and to `inspect` still is one.

    A wrapper that yields would first run after the middleware has returned.
    """

    call: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def _wrapper(handler: Any, insist: Callable[..., None]) -> Any:
    """Returns a function that calls `insist` and then the handler, and otherwise looks the same."""

    def call(*args: Any, **kwargs: Any) -> Any:
        insist(*args, *kwargs.values())
        return handler(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        insist(*args, *kwargs.values())
        return await handler(*args, **kwargs)

    # Some frameworks read annotations that are strings in the function's own globals.
    namespace = getattr(handler, "__globals__", globals())
    if inspect.isasyncgenfunction(handler) or inspect.isgeneratorfunction(handler):
        guard = _GeneratorGuard(handler)
        vars(update_wrapper(guard, handler)).update(call=call, __globals__=namespace)
        return guard
    is_async = any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))
    model = call_async if is_async else call
    wrapper = FunctionType(model.__code__, namespace, closure=model.__closure__)
    return update_wrapper(wrapper, handler)


def _guarded(handler: Any, mark: Throttle) -> Any:
    """Returns the handler, marked, and refusing to run unless the mark was enforced."""
    name = getattr(handler, "__qualname__", "a view")
    guarded = _wrapper(handler, partial(_insist, mark, name))
    vars(guarded).pop(MARKS_FROM_ABOVE, None)
    route = declare((*marks_on(handler), mark), ANY_METHOD, "/").route
    for limits in filter(None, (route.ip, route.limits)):
        if problem := set_problem(limits):
            raise invalid("throttle", f"on {name}, one check {problem}")
    setattr(guarded, f"{_MARK_PREFIX}{id(mark)}", mark)
    return guarded

"""`@throttle` only marks a handler. The middleware finds the mark, and makes it a route entry."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar, Token
from dataclasses import dataclass
from functools import lru_cache, partial, reduce, update_wrapper
from types import FunctionType, MethodType
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args

from tidegate._core.bounds import CHECK_COST
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.limits import encode_limit, set_problem
from tidegate._core.policy import Route
from tidegate._core.policy.fields import Problems, read_choice, read_integer
from tidegate._core.policy.limit_lists import read_limits
from tidegate._core.policy.refunds import read_refund_on
from tidegate._core.policy.routes import combine, read_route
from tidegate._core.policy.templates import ANY_METHOD, parse_route_key
from tidegate._sdk.backend import stand_ins
from tidegate._sdk.enforcement.under_test import stand_in_for_middleware

Per = Literal["ip", "key", "tenant"]
GivenRefunds = Sequence[int | str] | int | None
Handler = TypeVar("Handler", bound=Callable[..., Any])

# Each mark has an attribute of its own, since Django's method_decorator merges functions' dicts.
_MARK_PREFIX = "_tidegate_throttle_"
MARKS_FROM_ABOVE = "_tidegate_throttles_from_above"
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
    """The table that a policy's `routes` would hold."""
    made: ClassVar[int] = 0
    """While it is 0, no request needs its handler looked up."""


class Declared(NamedTuple):
    route: Route
    throttles: tuple[Throttle, ...]


enforced: ContextVar[tuple[Throttle, ...] | None] = ContextVar("tidegate_throttles", default=None)
"""The throttles that middleware has applied to the current request. None outside middleware."""


def note_enforced(throttles: tuple[Throttle, ...]) -> Token[tuple[Throttle, ...] | None]:
    """Lets the handlers of these throttles run, until the token is given to `enforced.reset`."""
    return enforced.set((enforced.get() or ()) + throttles)


def make_throttle(
    rate: str | None, per: Per, cost: int, refund_on: GivenRefunds, *, routed_by_decorator: bool
) -> Callable[[Handler], Handler]:
    """Returns the decorator. It bears the mark itself, for frameworks that apply it later."""
    mark = Throttle(_entry(rate, per, cost, refund_on))
    Throttle.made += 1

    def decorate(handler: Any = None) -> Any:
        if handler is None:  # FastAPI calls it so, as a dependency.
            return _insist(mark, "a dependency")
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
    return decorate


def _entry(rate: str | None, per: Per, cost: int, refund_on: GivenRefunds) -> dict[str, Any]:
    if callable(rate) or (rate is None and cost == 1 and refund_on is None):
        raise invalid("rate", "is missing; write @throttle('5/minute')")
    with Problems() as problems:
        scope = read_choice(per, get_args(Per), "per", problems)
        entry: dict[str, Any] = {"cost": read_integer(cost, CHECK_COST, "cost", problems)}
        entry["refund_on"] = read_refund_on(refund_on, "refund_on", problems)
        limits = () if rate is None else read_limits(rate, "rate", problems)
    # With no id, each limit gets one from the name of the route that the handler turns out to have.
    own = {"id": None, "scope": "tenant" if scope == "tenant" else "key"}
    entry["ip" if scope == "ip" else "limits"] = [encode_limit(limit) | own for limit in limits]
    return entry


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
    return Declared(reduce(combine, routes), marks)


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

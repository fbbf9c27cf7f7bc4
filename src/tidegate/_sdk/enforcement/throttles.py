"""`@throttle` only marks a handler. The middleware finds the mark, and makes it a route entry."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, reduce, wraps
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, cast, get_args

from tidegate._core.bounds import CHECK_COST
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.limits import encode_limit, set_problem
from tidegate._core.policy import Route
from tidegate._core.policy.fields import Problems, read_choice, read_integer
from tidegate._core.policy.limit_lists import read_limits
from tidegate._core.policy.routes import combine, read_route
from tidegate._core.policy.templates import ANY_METHOD, METHODS, parse_route_key

Per = Literal["ip", "key", "tenant"]
Handler = TypeVar("Handler", bound=Callable[..., Any])

# Each mark has an attribute of its own, since Django's method_decorator merges functions' dicts.
_MARK_PREFIX = "_tidegate_throttle_"
_MARKS_FROM_ABOVE = "_tidegate_throttles_from_above"
_DISPATCHERS = ("dispatch", "dispatch_request")
_DELEGATING_MODULES = {f"rest_framework.{name}" for name in ("decorators", "generics", "mixins")}
_ACTIONS = {"list", "create", "retrieve", "update", "partial_update", "destroy"}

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


enforced: ContextVar[tuple[Throttle, ...]] = ContextVar("tidegate_throttles", default=())
"""The throttles that middleware has applied to the current request."""


def make_throttle(
    rate: str | None, per: Per, cost: int, *, routed_by_decorator: bool
) -> Callable[[Handler], Handler]:
    mark = Throttle(_entry(rate, per, cost))
    Throttle.made += 1

    def decorate(handler: Handler) -> Handler:
        if inspect.isclass(handler):
            name = next((name for name in _DISPATCHERS if hasattr(handler, name)), None)
            if name is None:
                raise invalid("throttle", f"{handler.__name__} is not a view; decorate its methods")
            setattr(handler, name, _guarded(getattr(handler, name), mark))
            return cast(Handler, handler)
        guarded = _guarded(handler, mark)
        # Written above @app.get, this runs too late: the router holds the function inside.
        inner: Any = handler
        while routed_by_decorator and inspect.isfunction(inner):
            setattr(inner, _MARKS_FROM_ABOVE, _marks(guarded))
            inner = getattr(inner, "__wrapped__", None)
        return cast(Handler, guarded)

    return decorate


def declared_for(handler: Any, method: str, template: str) -> Declared | None:
    """What the throttles on a function or a class-based view say about `method` requests."""
    marks = tuple(
        dict.fromkeys(
            mark
            for part in _parts(handler, method.lower())
            for mark in getattr(part, _MARKS_FROM_ABOVE, None) or _marks(part)
        )
    )
    if not marks:
        return None
    # A made-up method must not get a fresh counter.
    method = "GET" if method == "HEAD" else method if method in METHODS else ANY_METHOD
    return _declare(marks, method, template)


def view_class(handler: Any) -> Any:
    if inspect.isclass(handler):
        return handler
    return getattr(handler, "view_class", None) or getattr(handler, "cls", None)


def _entry(rate: str | None, per: Per, cost: int) -> dict[str, Any]:
    if callable(rate) or (rate is None and cost == 1):
        raise invalid("rate", "is missing; write @throttle('5/minute')")
    with Problems() as problems:
        scope = read_choice(per, get_args(Per), "per", problems)
        entry: dict[str, Any] = {"cost": read_integer(cost, CHECK_COST, "cost", problems)}
        limits = () if rate is None else read_limits(rate, "rate", problems)
    # With no id, each limit gets one from the name of the route that the handler turns out to have.
    own = {"id": None, "scope": "tenant" if scope == "tenant" else "key"}
    entry["ip" if scope == "ip" else "limits"] = [encode_limit(limit) | own for limit in limits]
    return entry


def _marks(handler: Any) -> tuple[Throttle, ...]:
    attributes = getattr(handler, "__dict__", {})
    return tuple(mark for name, mark in attributes.items() if name.startswith(_MARK_PREFIX))


def _parts(handler: Any, method: str) -> Iterator[Any]:
    yield handler
    if (view := view_class(handler)) is not None:
        actions = getattr(handler, "actions", None) or {}  # A REST framework viewset's.
        name = actions.get(method, method)
        if method == "head" and not hasattr(view, name):
            name = actions.get("get", "get")
        yield from _methods(view, (*_DISPATCHERS, name))


def _methods(view: type, names: Sequence[str]) -> Iterator[Any]:
    """Each definition of the names, and what Django REST framework's own would go on to call."""
    for base in inspect.getmro(view):
        for method in filter(None, map(vars(base).get, names)):
            yield method
            if inspect.isfunction(method) and method.__module__ in _DELEGATING_MODULES:
                # @api_view holds its function in a closure, and copies nothing from it.
                yield from (cell.cell_contents for cell in method.__closure__ or ())
                yield from _methods(view, [n for n in method.__code__.co_names if n in _ACTIONS])


@lru_cache(maxsize=4_096)
def _declare(marks: tuple[Throttle, ...], method: str, template: str) -> Declared:
    with suppress(ValueError):  # One that no policy could spell still serves as a name.
        method, template = parse_route_key(f"{method} {template}")
    with Problems() as problems:
        routes = [read_route(method, template, mark.entry, "throttle", problems) for mark in marks]
    return Declared(reduce(combine, routes), marks)


def _guarded(handler: Any, mark: Throttle) -> Callable[..., Any]:
    """The handler, marked, and refusing to run unless the mark was enforced."""

    def insist() -> None:
        if mark not in enforced.get():
            message = (
                f"@throttle on {getattr(handler, '__qualname__', 'a view')} was not enforced. "
                "Install Tidegate's middleware on this application, call the handler only through "
                "its route, and use functools.wraps in any decorator above @throttle."
            )
            logger.error(message)
            raise TidegateError("INTERNAL", message)

    def call(*args: Any, **kwargs: Any) -> Any:
        insist()
        return handler(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        insist()
        return await handler(*args, **kwargs)

    guarded = wraps(handler)(call_async if inspect.iscoroutinefunction(handler) else call)
    vars(guarded).pop(_MARKS_FROM_ABOVE, None)
    marks = (*_marks(handler), mark)
    route = _declare(marks, ANY_METHOD, "/").route
    for limits in filter(None, (route.ip, route.limits)):
        if problem := set_problem(limits):
            raise invalid("throttle", f"on {guarded.__name__}, one check {problem}")
    setattr(guarded, f"{_MARK_PREFIX}{id(mark)}", mark)
    return guarded

"""Finds the throttles on a handler, however a framework has wrapped it or put it in a class."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

from tidegate._core.errors import invalid
from tidegate._core.policy.templates import ANY_METHOD, METHODS
from tidegate._sdk.enforcement.throttles import (
    DISPATCHERS,
    IS_DECORATOR,
    MARKS_FROM_ABOVE,
    RATE_IS_MISSING,
    Declared,
    Throttle,
    declare,
    marks_on,
)

_FUNCTIONS = (FunctionType, MethodType, partial, staticmethod, classmethod)
_MOST_REMEMBERED = 8_192

# Each entry keeps its handler alive, so that no other gets the same id.
_remembered: dict[tuple[Any, ...], tuple[Any, Declared | None]] = {}


def declared_for(
    handler: Any, method: str, template: str, dependencies: Iterable[Any] = ()
) -> Declared | None:
    """Returns what the throttles on a function or a class-based view say about `method` requests.

    `dependencies` are other functions that the framework calls for the same requests.
    """
    if not Throttle.made:
        return None
    if getattr(handler, IS_DECORATOR, None) is True:  # A bare @throttle took the view for its rate.
        raise invalid("rate", f"on {template}, {RATE_IS_MISSING}")
    parts = [*_parts(handler, method), *dependencies]
    marks = tuple(dict.fromkeys(mark for part in parts for mark in _marks_within(part)))
    if not marks:
        return None
    # A made-up method must not get a fresh counter.
    method = "GET" if method == "HEAD" else method if method in METHODS else ANY_METHOD
    return declare(marks, method, template)


def declared_for_request(
    handler: Any, method: str, template: str, dependencies: tuple[Any, ...] = ()
) -> Declared | None:
    """Returns `declared_for` from a cache. By the first request, every decorator has run."""
    method = method if method in METHODS else ANY_METHOD
    key = (
        id(handler),
        method,
        template,
        dependencies,
        Throttle.made,
    )  # A handler need not be hashable.
    if (found := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        found = _remembered[key] = handler, declared_for(handler, method, template, dependencies)
    return found[1]


def dispatches_by_method(handler: Any) -> bool:
    """Says whether a view hands each HTTP method to a function of its own."""
    return bool(_view_class(handler) or _ninja_operations(handler))


def ninja_operation(handler: Any, method: str) -> Any:
    """Returns the operation that a view of Django Ninja runs for `method`, if there is one."""
    return next((each for each in _ninja_operations(handler) if method in each.methods), None)


def _ninja_operations(handler: Any) -> list[Any]:
    # The view is a method of the path's object, or in later releases a closure over it.
    view = inspect.unwrap(handler)
    if not (getattr(view, "__module__", None) or "").startswith("ninja"):
        return []
    owners = [getattr(view, "__self__", None), *_closure(view)]
    return [operation for owner in owners for operation in getattr(owner, "operations", ())]


def _view_class(handler: Any) -> Any:
    if inspect.isclass(handler):
        return handler
    return getattr(handler, "view_class", None) or getattr(handler, "cls", None)


def _parts(handler: Any, method: str) -> Iterator[Any]:
    """Yields each function that may run for the request, and each decorator applied then."""
    yield handler
    if operation := ninja_operation(handler, method):
        yield from (operation.run, operation.view_func)
    view = _view_class(handler)
    if not inspect.isclass(view):
        return
    if any(map(marks_on, _listed(view, "throttle_classes", method))):
        problem = f"can't go in {view.__name__}.throttle_classes; decorate the class or a method"
        raise invalid("throttle", problem)
    yield from _listed(view, "method_decorators", method)  # Flask-RESTful's and Flask-RESTX's.
    actions = getattr(handler, "actions", None) or {}  # A REST framework viewset's.
    name = actions.get(method.lower(), method.lower())
    if method == "HEAD" and not hasattr(view, name):
        name = actions.get("get", "get")
    yield from _methods(view, [*DISPATCHERS, name])


def _listed(view: type, attribute: str, method: str) -> list[Any]:
    listed = getattr(view, attribute, None)
    listed = listed.get(method.lower()) if isinstance(listed, dict) else listed
    return list(listed) if isinstance(listed, list | tuple) else []


def _methods(view: type, names: list[str]) -> Iterator[Any]:
    """Yields each definition of the named methods, and of those that they call on `self`."""
    for name in names:
        for base in inspect.getmro(view):
            if issubclass(type(method := vars(base).get(name)), _FUNCTIONS):
                yield method
                if code := getattr(inspect.unwrap(method), "__code__", None):  # type: ignore[arg-type]
                    names += [each for each in _used_on_self(code) if each not in names]


@lru_cache(maxsize=4_096)
def _used_on_self(code: CodeType) -> list[str]:
    """Returns each `name` in a method's `self.name`."""
    names = []
    for load, use in pairwise(dis.get_instructions(code)):
        if use.opname in ("LOAD_ATTR", "LOAD_METHOD") and (
            "LOAD_FAST" in load.opname or load.opname == "LOAD_DEREF"
        ):
            # From Python 3.13, one instruction may name two variables.
            variable = load.argval[-1] if isinstance(load.argval, tuple) else load.argval
            if (variable,) == code.co_varnames[:1]:
                names.append(use.argval)
    return list(dict.fromkeys(names))


def _marks_within(part: Any) -> Iterator[Throttle]:
    """Yields the marks on a function, and on each function that it wraps."""
    layers, seen = [(part, False)], {id(part)}
    for layer, is_below_a_mark in layers:
        marks = marks_on(layer)
        # Below a mark, one from above belongs to another route that wraps the same function.
        from_above = () if is_below_a_mark else getattr(layer, MARKS_FROM_ABOVE, ())
        yield from from_above or marks
        for inner in _wrapped_by(layer):
            if id(inner) not in seen:
                seen.add(id(inner))
                layers.append((inner, is_below_a_mark or bool(marks)))


def _wrapped_by(layer: Any) -> list[Any]:
    if inspect.isclass(layer):
        return []
    if isinstance(layer, FunctionType):
        # A decorator without functools.wraps leaves the function only in its wrapper's closure.
        held = [each for each in _closure(layer) if not _is_sibling(layer, each)]
    elif isinstance(layer, partial):
        held = [layer.func]
    elif isinstance(layer, MethodType | staticmethod | classmethod):
        held = [layer.__func__]
    else:
        held = [inspect.getattr_static(layer, "__call__", None)]
        held += getattr(layer, "__dict__", {}).values()
    held.append(getattr(layer, "__wrapped__", None))
    # `isinstance` would set off a lazy object, such as Flask's `request`.
    return [each for each in held if issubclass(type(each), _FUNCTIONS)]


def _is_sibling(function: FunctionType, other: Any) -> bool:
    """Says whether `function` only calls `other` by name, as one view in a factory may another."""
    if type(other) is not FunctionType or other.__name__ not in function.__code__.co_freevars:
        return False
    return other.__qualname__.rpartition(".")[0] == function.__code__.co_qualname.rpartition(".")[0]


def _closure(function: Any) -> list[Any]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values

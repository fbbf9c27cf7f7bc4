"""Asks the application's own router which handler a request will reach."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tidegate._core.policy.templates import ANY_METHOD, METHODS
from tidegate._sdk.enforcement.handlers import declared_for, dispatches_by_method
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.throttles import Declared, Throttle

Lookup = Callable[[Request], Declared | None]

recognisers: list[Callable[[Any], Lookup | None]] = []
"""Importing a framework's adapter adds one, which gives a lookup for that framework's apps."""

_MOST_LAYERS = 100


class Router:
    """Finds the framework's application inside `app` when a throttle first needs it."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._lookup: Lookup | None = None
        self._throttles_seen = 0
        self._has_looked = False

    def declared(self, request: Request, enclosing_app: Any = None) -> Declared | None:
        if self._throttles_seen != (made := Throttle.made):
            self._lookup = self._recognise(enclosing_app)
            self._throttles_seen, self._has_looked = made, True
        return self._lookup(request) if made and self._lookup is not None else None

    def may_parse_body(self, request: Request, enclosing_app: Any) -> bool:
        """Says whether an ASGI application may parse the body by itself, as FastAPI's models do."""
        if not self._has_looked:
            self._lookup, self._has_looked = self._recognise(enclosing_app), True
        if isinstance(self._lookup, StarletteRoutes):
            entry = self._lookup.route(request, request.path)
            return entry is not None and entry.parses_body
        return self._lookup is None

    def all_declared(self, enclosing_app: Any) -> list[Declared]:
        """Returns what the application's throttles say so far, if its routes can be listed."""
        lookup = self._recognise(enclosing_app) if Throttle.made else None
        return list(lookup) if isinstance(lookup, Iterable) else []

    def _recognise(self, enclosing_app: Any) -> Lookup | None:
        apps = [*layers(self._app), enclosing_app]
        lookups = (recognise(app) for app in apps for recognise in recognisers)
        return next(filter(None, lookups), None)


def layers(app: Any) -> Iterator[Any]:
    """Yields an application and each that it wraps, under the names that middleware uses."""
    for _ in range(_MOST_LAYERS):
        if app is None:
            return
        yield app
        inner = (getattr(app, name, None) for name in ("__self__", "app", "application"))
        app = next((each for each in inner if each is not None), None)


Expand = Callable[[Any], Iterable[Any]]


class _Entry(NamedTuple):
    pattern: re.Pattern[str]
    kind: str
    """`http`, `websocket`, `mount` or `host`."""
    methods: frozenset[str] | None = None
    declared: dict[str, Declared] | None = None
    inner: "StarletteRoutes | None" = None
    parses_body: bool = False


class StarletteRoutes:
    """Finds throttled handlers among Starlette's routes, in the order that they are tried.

    `expand` lists a router's routes, with those of included routers in their place.
    """

    def __init__(self, routes: Any, expand: Expand, prefix: str = "") -> None:
        entries = (_entry(route, expand, prefix) for route in expand(routes))
        self._entries = [entry for entry in entries if entry is not None]
        self.throttled: list[_Entry] = [
            entry
            for entry in self._entries
            if entry.declared or (entry.inner is not None and entry.inner.throttled)
        ]

    def __call__(self, request: Request) -> Declared | None:
        # Most requests are near no throttle, and needn't be routed twice.
        if not any(_match(entry, request, request.path) for entry in self.throttled):
            return None
        entry = self.route(request, request.path)
        declared = (entry and entry.declared) or {}
        return declared.get(request.method if request.method in METHODS else ANY_METHOD)

    def __iter__(self) -> Iterator[Declared]:
        for entry in self.throttled:
            if entry.inner is not None:
                yield from entry.inner
            yield from (entry.declared or {}).values()

    def route(self, request: Request, path: str) -> _Entry | None:
        for entry in self._entries:
            if not (match := _match(entry, request, path)):
                continue
            if entry.inner is not None:
                return entry.inner.route(
                    request, f"/{match['path']}" if entry.kind == "mount" else path
                )
            if entry.kind == request.raw.get("type", "http") and (
                not entry.methods or request.method in entry.methods
            ):
                return entry
        return None


def _match(entry: _Entry, request: Request, path: str) -> re.Match[str] | None:
    if entry.kind == "host":
        return entry.pattern.match(re.sub(r":\d*\Z", "", request.headers.get("host", "")))
    return entry.pattern.match(path)


def _entry(route: Any, expand: Expand, prefix: str) -> _Entry | None:
    host = getattr(route, "host_regex", None)
    pattern = host or getattr(route, "path_regex", None)
    if pattern is None:
        return None
    template = prefix + (getattr(route, "path", None) or "")
    endpoint = getattr(route, "endpoint", None)
    if endpoint is None:
        found = (getattr(app, "routes", None) for app in layers(route.app))
        routes = next((each for each in found if isinstance(each, list)), [])
        return _Entry(
            pattern, "host" if host else "mount", inner=StarletteRoutes(routes, expand, template)
        )

    classes = type(getattr(route, "original_route", route)).__mro__
    kind = "websocket" if any(each.__name__ == "WebSocketRoute" for each in classes) else "http"
    methods = frozenset(getattr(route, "methods", None) or (["GET"] if kind == "websocket" else []))
    by_method = bool(methods or dispatches_by_method(endpoint))
    calls = list(_dependencies(getattr(route, "dependant", None)))
    declared = {
        method: each
        for method in (*METHODS, ANY_METHOD)
        if not methods or method in methods
        if (each := declared_for(endpoint, method if by_method else ANY_METHOD, template, calls))
    }
    parses_body = getattr(route, "body_field", None) is not None
    return _Entry(pattern, kind, methods, declared, parses_body=parses_body)


def _dependencies(dependant: Any) -> Iterator[Any]:
    """Yields each function that FastAPI calls before an endpoint."""
    for dependency in getattr(dependant, "dependencies", ()):
        yield dependency.call
        yield from _dependencies(dependency)

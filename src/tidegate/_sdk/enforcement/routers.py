"""Asks the application's own router which handler a request will reach."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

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

    def declared(self, request: Request, enclosing_app: Any = None) -> Declared | None:
        if self._throttles_seen != (made := Throttle.made):
            self._lookup = self._recognise(enclosing_app)
            self._throttles_seen = made
        return None if self._lookup is None else self._lookup(request)

    def all_declared(self, enclosing_app: Any) -> list[Declared]:
        """What the application's throttles say so far, if its routes can be listed."""
        lookup = self._recognise(enclosing_app) if Throttle.made else None
        return list(lookup) if isinstance(lookup, Iterable) else []

    def _recognise(self, enclosing_app: Any) -> Lookup | None:
        apps = [*layers(self._app), enclosing_app]
        lookups = (recognise(app) for app in apps for recognise in recognisers)
        return next(filter(None, lookups), None)


def layers(app: Any) -> Iterator[Any]:
    """An application, and each that it wraps, under the names that middleware usually uses."""
    for _ in range(_MOST_LAYERS):
        if app is None:
            return
        yield app
        inner = (getattr(app, name, None) for name in ("__self__", "app", "application"))
        app = next((each for each in inner if each is not None), None)

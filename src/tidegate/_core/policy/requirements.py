"""Works out which permissions a request needs."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from tidegate._core.policy.matching import RouteSet
from tidegate._core.policy.raw_paths import FORMAT_SUFFIX, spellings_of
from tidegate._core.policy.routes import Route

_has_one_spelling = re.compile(r"[A-Za-z0-9/_-]*").fullmatch


class RequiredPermissions:
    """Adds up `requires` over every route that any framework might take a request to.

    The middleware and forward-auth share this, so they agree. Asking too much of an oddly spelled
    path costs a 403 in place of a 404, but asking too little would let a key past its permissions.
    """

    def __init__(self, routes: Iterable[Route]) -> None:
        routes = list(routes)
        self.has_any = any(route.requires for route in routes)
        self._guarded = RouteSet(route for route in routes if route.requires)
        self._files = {(r.method, r.template) for r in routes if FORMAT_SUFFIX.search(r.template)}

    def of(self, method: str, path: str) -> tuple[str, ...]:
        """`path` may be decoded or not."""
        if not self.has_any:
            return ()
        method, required = method.upper(), set[str]()
        for spelling in (path,) if _has_one_spelling(path) else set(self._spellings(method, path)):
            for route in self._guarded.matching(method, spelling):
                required.update(route.requires)
        return tuple(sorted(required))

    def guarding(self, route: Route) -> Route | None:
        """Returns a route with `requires` that may match some of the same requests, if any does."""
        return next(self._guarded.overlapping(route), None)

    def _spellings(self, method: str, path: str) -> Iterator[str]:
        # /orders.json is /orders to many routers, unless the policy names that very path.
        methods = (method, "*", "GET") if method == "HEAD" else (method, "*")
        is_file = any((each, unquote(path)) in self._files for each in methods)
        for decoded in {path, *spellings_of(path)}:
            for trimmed in {decoded, decoded.rstrip()}:
                for spelling in {trimmed, posixpath.normpath(trimmed)}:
                    yield spelling
                    if not is_file and (suffix := FORMAT_SUFFIX.search(spelling)):
                        yield spelling[: suffix.start()]

"""Works out which permissions a request needs."""

import posixpath
import re
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from urllib.parse import unquote

from tidegate._core.policy.matching import RouteSet
from tidegate._core.policy.raw_paths import FORMAT_SUFFIX, spellings_of
from tidegate._core.policy.routes import Route

MAX_RESPELLED_PATH = 4_096
"""A longer path needs every permission, since trying its spellings would stall other requests."""

_has_one_spelling = re.compile(r"[A-Za-z0-9/_-]*").fullmatch
_may_be_decoded = re.compile(r"[%#;\\]").search


class RequiredPermissions:
    """Adds up `requires` over every route that any framework might take a request to.

    The middleware and forward-auth share this, so they agree. Asking too much of an oddly spelled
    path costs a 403 in place of a 404, but asking too little would let a key past its permissions.
    """

    def __init__(self, routes: Iterable[Route]) -> None:
        routes = list(routes)
        self.has_any = any(route.requires for route in routes)
        self._guarded = RouteSet(route for route in routes if route.requires)
        self._sums = lru_cache(4_096)(self._add_up)
        self._of_all = tuple(sorted({name for route in routes for name in route.requires}))
        self._files = {(r.method, r.template) for r in routes if FORMAT_SUFFIX.search(r.template)}

    def of(self, method: str, path: str) -> tuple[str, ...]:
        """Returns the permissions that a request needs. `path` may be decoded or not."""
        if not self.has_any:
            return ()
        if _has_one_spelling(path):
            return self._sums(method, self._guarded.ends(path))
        if len(path) > MAX_RESPELLED_PATH:
            return self._of_all
        spellings = set(self._spellings(method.upper(), path))
        return self._sums(method, frozenset(chain(*map(self._guarded.ends, spellings))))

    def guarding(self, route: Route) -> Route | None:
        """Returns a route with `requires` that matches too where this one is the more specific."""
        return next(self._guarded.outranked_by(route), None)

    def _add_up(self, method: str, ends: Iterable[Hashable]) -> tuple[str, ...]:
        routes = self._guarded.at(method.upper(), ends)
        return tuple(sorted({name for route in routes for name in route.requires}))

    def _spellings(self, method: str, path: str) -> Iterator[str]:
        # /orders.json is /orders to many routers, unless the policy names that very path.
        methods = (method, "*", "GET") if method == "HEAD" else (method, "*")
        is_file = any((each, unquote(path)) in self._files for each in methods)
        for decoded in {path, *spellings_of(path)} if _may_be_decoded(path) else (path,):
            for trimmed in {decoded, decoded.rstrip()}:
                for spelling in {trimmed, posixpath.normpath(trimmed)}:
                    yield spelling
                    if not is_file and (suffix := FORMAT_SUFFIX.search(spelling)):
                        yield spelling[: suffix.start()]

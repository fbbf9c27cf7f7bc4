"""Matches a path as a proxy got it, bound for an application whose router is unknown."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from msgspec.structs import replace

from tidegate._core.policy.matching import RouteMatcher, strictest
from tidegate._core.policy.routes import Route
from tidegate._core.policy.templates import shape

_ORIGIN = re.compile(r"\A[A-Za-z][A-Za-z0-9+.-]*://[^/]*")
_ESCAPED_SLASH = re.compile("%(?=2[fF])")
_UNAVOIDABLE_ESCAPES = re.compile("(?:%[89a-fA-F][0-9a-fA-F]|%20)+")
_PATH_PARAMETERS = re.compile(";[^/]*")
FORMAT_SUFFIX = re.compile(r"(?<=[^/])\.\w+(?=/*\Z)")


class RawPathMatcher:
    """Gives a request the limits of every route that some framework would take it to.

    It is exempt or public only if they all agree on the route.
    """

    def __init__(self, routes: Iterable[Route]) -> None:
        routes = list(routes)
        self._as_cased = RouteMatcher(routes)
        by_shape: dict[tuple[str, str], Route] = {}
        for route in routes:
            name = route.method, shape(route.template).casefold()
            by_shape[name] = strictest(by_shape[name], route) if name in by_shape else route
        folded = {replace(r, template=r.template.casefold()): r for r in by_shape.values()}
        self._any_case = RouteMatcher(folded)
        self._unfolded = folded

    def match(self, method: str, path: str) -> Route | None:
        """Returns the route for a path that is still percent-encoded, and has no query."""
        spellings = list(dict.fromkeys(spellings_of(path)))
        found = [route for each in spellings for route in self._routes(method, each)]
        for spelling in spellings:
            # Rails takes /login.json to /login.
            suffix = FORMAT_SUFFIX.search(spelling)
            if suffix and not (found[0] and found[0].template.endswith(suffix[0])):
                found += filter(None, self._routes(method, spelling[: suffix.start()]))
        route, *others = dict.fromkeys(found)
        for other in others:
            route = strictest(route, other)
        return route

    def _routes(self, method: str, path: str) -> tuple[Route | None, Route | None]:
        folded = self._any_case.match(method, path.casefold())
        return self._as_cased.match(method, path), folded and self._unfolded.get(folded, folded)


def raw_path(target: str) -> str:
    """Returns the path in a request's target, with a leading slash."""
    path = _ORIGIN.sub("", target.partition("?")[0])
    return path if path[:1] == "/" else f"/{path}"


def spellings_of(path: str) -> Iterator[str]:
    """Yields each way in which some server or framework may decode a path."""
    for whole in dict.fromkeys((path, path.partition("#")[0])):
        # Servlet containers drop ;parameters before they decode, and some routers afterwards.
        for raw in dict.fromkeys((whole, _PATH_PARAMETERS.sub("", whole))):
            decodings = (
                unquote(raw),
                unquote(_ESCAPED_SLASH.sub("%25", raw)),  # An escaped slash stays in its segment.
                _UNAVOIDABLE_ESCAPES.sub(lambda escapes: unquote(escapes[0]), raw),
                unquote(unquote(raw)),  # A second proxy decoded it already.
            )
            for decoded in dict.fromkeys(decodings):
                yield decoded
                yield _PATH_PARAMETERS.sub("", decoded.replace("\\", "/"))

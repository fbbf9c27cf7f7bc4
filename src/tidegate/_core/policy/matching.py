"""Finds which of a policy's routes a request falls under."""

import posixpath
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import zip_longest
from typing import Protocol

from msgspec.structs import replace

from tidegate._core.policy.routes import Route, combine
from tidegate._core.policy.templates import ANY_METHOD, PARAMETER, shape
from tidegate._core.subjects import UUID_PATTERN

_AS_WRITTEN = {
    "int": "[0-9]++",
    "float": r"[0-9]++(?:\.[0-9]++)?",
    "uuid": UUID_PATTERN,
}
# All that int(), float(), UUID() or pydantic might accept.
_ANY_SPELLING = {
    "int": r"\s*+[+-]?[\d_]++(?:\.0++)?\s*+",
    "float": r"(?i:\s*+[+-]?(?:[\d_.][\d_]*+(?:\.\d++)?(?:e[+-]?\d++)?|inf|infinity|nan)\.?\s*+)",
    "uuid": r"(?:urn:)?(?:uuid:)?\{?[0-9a-fA-F-]{32,36}\}?",
}


class Matcher(Protocol):
    def match(self, method: str, path: str) -> Route | None: ...


MatcherOf = Callable[[Iterable[Route]], Matcher]


class RouteMatcher:
    """Finds a request's route. The most specific template wins.

    Segments are compared from the left. A literal beats a pattern, which beats `{x}`, which beats
    `{x:path}`.

    Frameworks disagree on extra slashes, dot segments and the spelling of numbers. So a request
    also gets the limits of any route that it might reach, but an exemption only as it is written.
    """

    def __init__(self, routes: Iterable[Route]) -> None:
        self._exact, self._loose = _Node(), _Node()
        for route in routes:
            segments = route.template.split("/")[1:]
            self._exact.add(segments, route, _AS_WRITTEN)
            self._loose.add(list(filter(None, segments)), route, _ANY_SPELLING)

    def match(self, method: str, path: str) -> Route | None:
        """Returns the route for a path that is decoded and starts with a slash."""
        methods = (method, "GET", ANY_METHOD) if method == "HEAD" else (method, ANY_METHOD)
        exact = found = self._exact.find(path.split("/"), 1, methods)
        # A pattern that ends in $ also matches before a final newline.
        spellings = [path.removesuffix("\n")]
        if "/." in path:
            spellings.append(posixpath.normpath(spellings[0]))
        for spelling in spellings:
            other = self._loose.find([*filter(None, spelling.split("/"))], 0, methods)
            if other is not exact and (other or found):
                found = strictest(found, other)
        return found


class RouteSet:
    """Finds every route that a path may reach, and not only the most specific.

    It ignores letter case, empty segments and how a number is spelled.
    """

    def __init__(self, routes: Iterable[Route]) -> None:
        self._root = _Node()
        self._ends: dict[Hashable, list[Route]] = {}
        for route in routes:
            end = self._root.add(_folded_segments(route.template), route, _ANY_SPELLING)
            self._ends.setdefault(end, []).append(route)

    def ends(self, path: str) -> tuple[Hashable, ...]:
        """Returns a name for each template that a decoded path matches. Many paths share them."""
        return tuple(self._root.ends(_folded_segments(path), 0, []))

    def at(self, method: str, ends: Iterable[Hashable]) -> Iterator[Route]:
        """Yields the routes that take this method, of templates that `ends` has named."""
        for end in ends:
            yield from (route for route in self._ends.get(end, ()) if _takes(route.method, method))

    def outranked_by(self, other: Route) -> Iterator[Route]:
        """Yields the routes that `other` may take a request from, as the more specific."""
        for end in self._root.ends_of_template(_folded_segments(other.template), 0):
            for route in self._ends.get(end, ()):
                overlaps = _takes(route.method, other.method) or _takes(other.method, route.method)
                if overlaps and _may_outrank(other, route):
                    yield route


def _folded_segments(path: str) -> list[str]:
    return [*filter(None, path.casefold().split("/"))]


def _may_outrank(first: Route, second: Route) -> bool:
    segments = (_folded_segments(route.template) for route in (first, second))
    for ours, theirs in zip_longest(*segments, fillvalue=""):
        if _generality(ours) != _generality(theirs):
            return _generality(ours) < _generality(theirs)
        if "{" in ours and shape(ours) != shape(theirs):
            return True  # Either of two patterns may win.
    return first.method != ANY_METHOD


def _generality(segment: str) -> int:
    if "{" not in segment:
        return 0
    if ":path}" in segment:
        return 3
    return 2 if ":" not in segment and PARAMETER.fullmatch(segment) else 1


def _takes(of_route: str, method: str) -> bool:
    return of_route in (ANY_METHOD, method) or (of_route, method) == ("GET", "HEAD")


def strictest(first: Route | None, second: Route | None) -> Route:
    """Returns the route for a request that may reach either. None is a path with no route."""
    routes = [route for route in (first, second) if route is not None]
    refunds = {None if route is None else route.refund_on for route in (first, second)}
    closed = any(route.on_failure == "closed" for route in routes)
    return replace(
        combine(*routes) if len(routes) == 2 else routes[0],
        cost=max(1, *(route.cost for route in routes)),
        # One route's refunds must not make another's work free.
        refund_on=refunds.pop() if len(refunds) == 1 else (),
        on_failure="closed" if closed else None,
        exempt=False,
        public=False,
    )


class _Node:
    """The templates that share their first segments."""

    __slots__ = ("literals", "parameter", "patterns", "routes", "tails")

    def __init__(self) -> None:
        self.routes: dict[str, Route] = {}
        self.literals: dict[str, _Node] = {}
        self.patterns: list[_Branch] = []
        self.parameter: _Node | None = None
        self.tails: list[_Branch] = []

    def add(self, segments: list[str], route: Route, types: Mapping[str, str]) -> "_Node":
        node = self
        for index, segment in enumerate(segments):
            if ":path}" in segment:
                node = _branch(node.tails, "/".join(segments[index:]), types)
                break
            if "{" not in segment:
                node = node.literals.setdefault(segment, _Node())
            elif ":" not in segment and PARAMETER.fullmatch(segment):
                node.parameter = node.parameter or _Node()
                node = node.parameter
            else:
                node = _branch(node.patterns, segment, types)
        node.routes[route.method] = route
        return node

    def find(self, segments: list[str], at: int, methods: tuple[str, ...]) -> Route | None:
        if at == len(segments):
            if route := self._route(methods):
                return route
            if segments[:1] == [""]:  # As written, /files/{x:path} needs its last slash.
                return None
        else:
            segment = segments[at]
            child = self.literals.get(segment)
            if child and (route := child.find(segments, at + 1, methods)):
                return route
            for _, pattern, child in self.patterns:
                if pattern.fullmatch(segment) and (route := child.find(segments, at + 1, methods)):
                    return route
            child = self.parameter
            if child and segment and (route := child.find(segments, at + 1, methods)):
                return route
        for _, pattern, child in self.tails:
            if (route := child._route(methods)) and pattern.fullmatch("/".join(segments[at:])):
                return route
        return None

    def ends(self, segments: list[str], at: int, found: list["_Node"]) -> list["_Node"]:
        """Adds to `found` each node that a path's segments lead to."""
        for _, pattern, child in self.tails:
            if pattern.fullmatch("/".join(segments[at:])):
                found.append(child)
        if at == len(segments):
            found.append(self)
            return found
        if literal := self.literals.get(segments[at]):
            literal.ends(segments, at + 1, found)
        for _, pattern, child in self.patterns:
            if pattern.fullmatch(segments[at]):
                child.ends(segments, at + 1, found)
        return self.parameter.ends(segments, at + 1, found) if self.parameter else found

    def ends_of_template(self, segments: list[str], at: int) -> Iterator["_Node"]:
        """Yields each node that a template's paths may lead to. A parameter leads everywhere."""
        rest = "/".join(segments[at:])
        yield from (node for _, each, node in self.tails if "{" in rest or each.fullmatch(rest))
        if at == len(segments):
            yield self
            return
        segment = segments[at]
        is_any = "{" in segment
        children = [*self.literals.values()] if is_any else [self.literals.get(segment)]
        children += [node for _, each, node in self.patterns if is_any or each.fullmatch(segment)]
        if ":path}" in segment:
            yield self
            at -= 1  # It stands for every segment that follows.
        for child in filter(None, (*children, self.parameter)):
            yield from child.ends_of_template(segments, at + 1)

    def _route(self, methods: tuple[str, ...]) -> Route | None:
        for method in methods:
            if method in self.routes:
                return self.routes[method]
        return None


_Branch = tuple[int, re.Pattern[str], _Node]


def _branch(branches: list[_Branch], text: str, types: Mapping[str, str]) -> _Node:
    pattern = re.compile(_expression(text, types), re.DOTALL)
    for _, known, node in branches:
        if known == pattern:
            return node
    node = _Node()
    branches.append((2 * len(PARAMETER.sub("", text)) + (":int}" in text), pattern, node))
    branches.sort(key=lambda branch: -branch[0])
    return node


def _expression(text: str, types: Mapping[str, str]) -> str:
    """Returns the regular expression for a part of a template.

    A parameter that shares its segment with a later one ends at the first place that it can.

    That matches the same paths as backtracking would, in linear time.
    """
    first, *parts = PARAMETER.split(text)
    expression = re.escape(first)
    for index in range(0, len(parts), 3):
        kind, literal = parts[index + 1], re.escape(parts[index + 2])
        shares_segment = index + 3 < len(parts) and "/" not in literal
        if kind in types:
            expression += f"(?:{types[kind]}){literal}"
        elif kind == "path":
            expression += f"(?:.*/)?(?>[^/]*?{literal})" if shares_segment else f".*{literal}"
        else:
            expression += f"(?>[^/]+?{literal})" if shares_segment else f"[^/]+{literal}"
    return expression

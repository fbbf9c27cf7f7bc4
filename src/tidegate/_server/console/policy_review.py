"""Reviews a draft policy: lists what it would change, or finds the lines of its errors."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tidegate._core.errors import TidegateError
from tidegate._core.policy import Policy, parse_policy, resolve
from tidegate._core.policy.warnings import policy_warnings
from tidegate._core.policy_changes import policy_changes
from tidegate._server.console.effects import limit_text, limits_of, new_counters
from tidegate._server.console.wording import describe_both

_HEADER = re.compile(r"""\s*(\[+)((?:"(?:[^"\\]|\\.)*"|'[^']*'|[^\]"']){1,600})\]""")
_ASSIGNMENT = re.compile(r"\s*([^=#\s{\[][^=#]{0,600})=")
_KEY_PART = re.compile(r""""((?:[^"\\]|\\.)*)"|'([^']*)'|([^.\s]+)""")
_NAMED_LINE = re.compile(r"\bline (\d+)")
_QUOTED = re.compile(r"'([^']+)'")
_LONGEST_LINE = 1_000


class DraftError(NamedTuple):
    """Describes one error in a draft, with its line's number and text if they are known."""

    place: str
    problem: str
    line: int | None
    source: str


class Difference(NamedTuple):
    place: str
    before: str | None
    after: str | None


class Review(NamedTuple):
    policy: Policy | None
    """What the draft means, unless it has errors."""
    errors: list[DraftError]
    differences: list[Difference]
    warnings: list[str]
    new_counters: list[str]
    """The limits that usage so far would not carry over to."""


def review(base: Policy, draft: str) -> Review:
    """Compares a draft with the policy that it started from."""
    try:
        policy = parse_policy(draft.encode())
    except TidegateError as error:
        return Review(None, list(_errors(error, draft.split("\n"))), [], [], [])
    differences = [
        Difference(change.place, *describe_both(change.before, change.after))
        for change in policy_changes(base, policy)
    ]
    warnings = policy_warnings(policy, draft.encode())
    return Review(policy, [], differences, warnings, list(_new_counters(base, policy)))


def _new_counters(before: Policy, after: Policy) -> Iterator[str]:
    sets = {}
    for plan in (None, *(name for name in after.plans if name in before.plans)):
        sets[plan or "default"] = [
            limits_of(each) + each.quotas for each in (resolve(before, plan), resolve(after, plan))
        ]
    sets["every route"] = [before.ip, after.ip]
    routes = {route.key: route.limits + route.ip for route in before.routes}
    sets |= {each.key: [routes.get(each.key, ()), each.limits + each.ip] for each in after.routes}
    for name, (old, new) in sets.items():
        if limits := new_counters(old, new):
            yield f"{name}: {', '.join(map(limit_text, limits))}"


def _errors(error: TidegateError, lines: list[str]) -> Iterator[DraftError]:
    exact = _field_lines(lines)
    folded = {place.casefold(): line for place, line in reversed(exact.items())}
    starts = sorted({*exact.values(), len(lines) + 1})
    for place, problems in error.details["fieldErrors"].items():
        for problem in problems:
            named = _NAMED_LINE.search(problem) if place == "policy" else None
            line, outer = int(named[1]) if named else None, place
            # A value inside a list or an inline table belongs to the field that holds it.
            while outer and line is None:
                line = exact.get(outer) or folded.get(outer.casefold())
                outer = outer.rpartition(".")[0]
            if "at end of document" in problem:
                line = len(lines)
            elif line and not named and (quoted := _QUOTED.search(problem)):
                of_field = range(line, next(each for each in starts if each > line))
                line = next(
                    (n for n in of_field if quoted[1] in lines[n - 1].partition("#")[0]), line
                )
            yield DraftError(place, problem, line, "".join(lines[line - 1 : line]) if line else "")


def _field_lines(lines: list[str]) -> dict[str, int]:
    """Maps each table and field of a TOML text, as it is spelled, to its first line."""
    places: dict[str, int] = {}
    table, items = "", Counter[str]()
    for number, line in enumerate(lines, 1):
        if header := _HEADER.match(line[:_LONGEST_LINE]):
            table = _dotted(header[2])
            if header[1] == "[[":
                items[table] += 1
                table += f".{items[table] - 1}"
            spellings = [table]
        elif assignment := _ASSIGNMENT.match(line):
            field = _dotted(assignment[1])
            names = (field, field.lower().replace("-", "_"))  # An error may have either.
            spellings = [f"{table}.{name}".removeprefix(".") for name in names]
        else:
            continue
        for place in spellings:
            while place and place not in places:
                places[place], place = number, place.rpartition(".")[0]
    return places


def _dotted(key: str) -> str:
    return ".".join("".join(part).replace('\\"', '"') for part in _KEY_PART.findall(key))

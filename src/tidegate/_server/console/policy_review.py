"""Reviews a draft policy: lists what it would change, or finds the lines of its errors."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from tidegate._core.errors import TidegateError
from tidegate._core.policy import Policy, parse_policy
from tidegate._core.policy.warnings import policy_warnings
from tidegate._core.policy_changes import policy_changes
from tidegate._core.rates import rates_text

_HEADER = re.compile(r"\s*\[+([^\]]{1,600})\]")
_ASSIGNMENT = re.compile(r"\s*([^=#\s][^=#]{0,600})=")
_NAMED_LINE = re.compile(r"\bline (\d+)")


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
    errors: list[DraftError]
    differences: list[Difference]
    warnings: list[str]


def fingerprint(policy: Policy) -> str:
    return hashlib.sha256(msgspec.json.encode(policy.document())).hexdigest()


def review(current: Policy, draft: str) -> Review:
    """Compares a draft with the current policy. An invalid draft has errors and no differences."""
    try:
        policy = parse_policy(draft.encode())
    except TidegateError as error:
        return Review(list(_errors(error, draft.split("\n"))), [], [])
    differences = [
        Difference(change.place, _describe(change.before), _describe(change.after))
        for change in policy_changes(current, policy)
    ]
    return Review([], differences, policy_warnings(policy, draft.encode()))


def _errors(error: TidegateError, lines: list[str]) -> Iterator[DraftError]:
    line_of = _field_lines(lines)
    for place, problems in error.details["fieldErrors"].items():
        for problem in problems:
            named = _NAMED_LINE.search(problem) if place == "policy" else None
            line, outer = int(named[1]) if named else None, place.casefold()
            # A value inside a list or an inline table is on the line of the field that holds it.
            while outer and line is None:
                line, outer = line_of.get(outer), outer.rpartition(".")[0]
            if "at end of document" in problem:
                line = len(lines)
            yield DraftError(place, problem, line, "".join(lines[line - 1 : line]) if line else "")


def _field_lines(lines: list[str]) -> dict[str, int]:
    """Maps each table and field of a TOML text to the line that first names it."""
    places: dict[str, int] = {}
    table = ""
    for number, line in enumerate(lines, 1):
        if header := _HEADER.match(line):
            place = table = _unquoted(header[1])
        elif assignment := _ASSIGNMENT.match(line):
            place = f"{table}.{_unquoted(assignment[1])}".removeprefix(".")
        else:
            continue
        while place and place not in places:
            places[place], place = number, place.rpartition(".")[0]
    return places


def _unquoted(key: str) -> str:
    return re.sub("[\"']", "", key).strip().casefold()


def _describe(value: Any) -> str | None:
    if isinstance(value, list) and value and not isinstance(value[0], dict):
        return ", ".join(map(str, value))
    if isinstance(value, list):
        # The id tells limits apart whose rates read the same.
        return (
            "; ".join(f"{rates_text([e])} as {e['id']}, per {e['scope']}" for e in value) or "none"
        )
    if isinstance(value, dict):
        return "\n".join(f"{name}: {_describe(each)}" for name, each in value.items()) or "defaults"
    return None if value is None else str(value).lower()

"""What a draft policy would change, or else the lines of its mistakes."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from tidegate._core.errors import TidegateError
from tidegate._core.policy import Policy, parse_policy
from tidegate._core.policy_changes import policy_changes
from tidegate._core.wording import rates_text

_HEADER = re.compile(r"\s*\[+([^\]]{1,600})\]")
_ASSIGNMENT = re.compile(r"\s*([^=#\s][^=#]{0,600})=")
_NAMED_LINE = re.compile(r"\bline (\d+)")


class Mistake(NamedTuple):
    place: str
    problem: str
    line: int | None
    source: str


class Difference(NamedTuple):
    place: str
    before: str | None
    after: str | None


class Review(NamedTuple):
    mistakes: list[Mistake]
    differences: list[Difference]


def fingerprint(policy: Policy) -> str:
    return hashlib.sha256(msgspec.json.encode(policy.document())).hexdigest()


def review(in_force: Policy, draft: str) -> Review:
    try:
        changes = policy_changes(in_force, parse_policy(draft.encode()))
    except TidegateError as error:
        return Review(list(_mistakes(error, draft.split("\n"))), [])
    return Review([], [Difference(c.place, _words(c.before), _words(c.after)) for c in changes])


def _mistakes(error: TidegateError, lines: list[str]) -> Iterator[Mistake]:
    written = _places(lines)
    for place, problems in error.details["fieldErrors"].items():
        for problem in problems:
            named = _NAMED_LINE.search(problem) if place == "policy" else None
            line, outer = int(named[1]) if named else None, place.casefold()
            # A value inside a list or an inline table is on the line of the field that holds it.
            while outer and line is None:
                line, outer = written.get(outer), outer.rpartition(".")[0]
            if "at end of document" in problem:
                line = len(lines)
            yield Mistake(place, problem, line, "".join(lines[line - 1 : line]) if line else "")


def _places(lines: list[str]) -> dict[str, int]:
    """The line on which each table and field of a TOML text is first named."""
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


def _words(value: Any) -> str | None:
    if isinstance(value, list):
        # The id tells limits apart whose rates read the same.
        return (
            "; ".join(f"{rates_text([e])} as {e['id']}, per {e['scope']}" for e in value) or "none"
        )
    if isinstance(value, dict):
        return "\n".join(f"{name}: {_words(each)}" for name, each in value.items()) or "defaults"
    return None if value is None else str(value).lower()

"""Reads the plain values of a policy, and collects every error under its place."""

from collections.abc import Collection, Iterator, Mapping

from tidegate._core.bounds import Range, as_integer
from tidegate._core.errors import MAX_FIELD_ERRORS, invalid_fields
from tidegate._core.typos import intended_word

_LONGEST_SHOWN = 200


class Problems:
    """Collects errors by place. Leaving the `with` block raises them as one VALIDATION_FAILED."""

    def __init__(self) -> None:
        self.found: dict[str, list[str]] = {}

    def add(self, place: str, problem: str) -> None:
        self.found.setdefault(place or "policy", []).append(problem)
        if len(self.found) > MAX_FIELD_ERRORS:
            raise invalid_fields(self.found)

    def __enter__(self) -> "Problems":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self.found and error_type is None:
            raise invalid_fields(self.found)


def shown(name: object) -> str:
    """Returns a user's name for something, made short and safe to print, store and encode."""
    text = str(name)[:_LONGEST_SHOWN]
    return text if text.isprintable() else ascii(text)[1:-1]


def inside(place: str, name: object) -> str:
    return f"{place}.{shown(name)}" if place else shown(name)


def advice(given: str, valid: Collection[str]) -> str:
    """Offers the valid name that `given` is a slip of, or else lists the first few."""
    if meant := intended_word(given, valid):
        return f"did you mean {meant!r}?"
    return "use " + ", ".join(map(repr, list(valid)[:12])) + (", …" if len(valid) > 12 else "")


def entries(value: object, place: str, problems: Problems) -> Iterator[tuple[str, object]]:
    """Yields a table's entries. Null counts as an empty table."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            if isinstance(name, str):
                yield name, item
            else:
                problems.add(inside(place, name), "must be named by a string")
    elif value is not None:
        problems.add(place, "must be a table")


def read_fields(
    value: object,
    known: Collection[str],
    place: str,
    problems: Problems,
    misplaced: Mapping[str, str] | None = None,
) -> dict[str, object]:
    """Returns a table's fields under their proper names. A null field counts as left out."""
    fields: dict[str, object] = {}
    for given, item in entries(value, place, problems):
        name = "_".join(given.lower().replace("-", " ").split())
        if misplaced and name in misplaced:
            problems.add(inside(place, given), misplaced[name])
        elif name not in known:
            problems.add(inside(place, given), f"is not a known field; {advice(name, known)}")
        elif name in fields:
            problems.add(inside(place, name), "is given twice")
        elif item is not None:
            fields[name] = item
    return fields


def read_integer(value: object, bounds: Range, place: str, problems: Problems) -> int:
    """Reads an integer. After a problem, it returns a stand-in that lets reading go on."""
    value = as_integer(value)
    if isinstance(value, int) and bounds.holds(value):
        return value
    problems.add(place, _unquoted(bounds.rule, value))
    return bounds.least


def read_boolean(value: object, place: str, problems: Problems) -> bool:
    if not isinstance(value, bool):
        problems.add(place, _unquoted("must be true or false", value))
    return value is True


def read_choice(value: object, choices: tuple[str, ...], place: str, problems: Problems) -> str:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word in choices:
        return word
    problems.add(place, f"is not a valid choice; {advice(word, choices)}")
    return choices[0]


def _unquoted(rule: str, value: object) -> str:
    return f"{rule}, with no quotes" if isinstance(value, str) else rule

"""Defines a limit, and the one codec through which policies, HTTP and the console handle it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, get_args

import msgspec

from tidegate._core.algorithms import ALGORITHM_NAMES, AlgorithmName
from tidegate._core.bounds import LIMIT_COST, LIMIT_SIZE, LIMITS_PER_CHECK, WINDOW_MS, Range
from tidegate._core.errors import invalid, invalid_fields
from tidegate._core.rates import Rate, parse_rates, window_name

Scope = Literal["key", "tenant"]

ID_PATTERN = "[a-z0-9][a-z0-9._-]{0,63}"
ID_RULE = "must be 1 to 64 of a-z 0-9 . _ -, starting with a letter or digit"


class Limit(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """At most `limit` units in `window_ms`, for each key or for each tenant.

    Usage is kept under the id, window and algorithm, so changing `limit` keeps it.
    `cost`, if set, replaces the check's cost for this limit.
    """

    id: str
    limit: int
    window_ms: int
    algorithm: AlgorithmName = "sliding"
    scope: Scope = "key"
    cost: int | None = None

    def __post_init__(self) -> None:
        if problems := _problems(msgspec.structs.asdict(self)):
            raise invalid_fields(problems)

    @classmethod
    def parse(
        cls,
        rate: str,
        *,
        scope: Scope = "key",
        name: str | None = None,
        algorithm: AlgorithmName = "sliding",
        cost: int | None = None,
    ) -> Self:
        """Returns the limit for one rate, such as `100/minute`.

        With a `name` the id is `<name>.<window>`, so a new size keeps usage. Without one the id
        includes the size, so `5/minute` and `100/minute` on one key count apart.
        """
        try:
            fields = rate_fields(one_rate(rate))
        except ValueError as problem:
            raise invalid("rate", str(problem)) from None
        fields |= {"scope": scope, "algorithm": algorithm, "cost": cost}
        return cls(id=generated_id(fields, name), **fields)


Limits = tuple[Limit, ...]


class Field(NamedTuple):
    """The values that one field of a limit takes."""

    accepts: Callable[[object], object]
    rule: str
    """What an error says about any other value."""
    schema: dict[str, Any]
    """The same rule in JSON Schema."""


def _integer(bounds: Range) -> Field:
    schema = {"type": "integer", "minimum": bounds.least, "maximum": bounds.most}
    return Field(bounds.holds, bounds.rule, schema)


def _choice(choices: Sequence[str]) -> Field:
    *others, last = map(repr, choices)
    rule = f"must be {', '.join(others)} or {last}"
    return Field(choices.__contains__, rule, {"type": "string", "enum": list(choices)})


def _text(pattern: str, rule: str) -> Field:
    matches = re.compile(pattern).fullmatch
    schema = {"type": "string", "pattern": f"^{pattern}$"}
    return Field(lambda value: isinstance(value, str) and matches(value), rule, schema)


FIELDS: Mapping[str, Field] = {
    "id": _text(ID_PATTERN, ID_RULE),
    "limit": _integer(LIMIT_SIZE),
    "window_ms": _integer(WINDOW_MS),
    "algorithm": _choice(ALGORITHM_NAMES),
    "scope": _choice(get_args(Scope)),
    "cost": _integer(LIMIT_COST),
}
_OPTIONAL: Mapping[str, object] = {"cost": None}
"""The fields that an encoded limit may leave out, and what they then are."""


def encode_limit(limit: Limit) -> dict[str, Any]:
    """Returns the limit as it is stored and sent. Optional fields appear only when they are set."""
    return {
        name: value
        for name, value in msgspec.structs.asdict(limit).items()
        if name not in _OPTIONAL or value != _OPTIONAL[name]
    }


def encode_limits(limits: Iterable[Limit]) -> list[dict[str, Any]]:
    return [encode_limit(limit) for limit in limits]


def decode_limit(given: Mapping[str, Any]) -> Limit:
    """Reads an encoded limit, or raises VALIDATION_FAILED with every bad field.

    JSON's `1.0` is an integer, a null in an optional field leaves it out, and unknown fields are
    ignored.
    """
    fields: dict[str, Any] = dict(_OPTIONAL)
    for name, value in given.items():
        if name in FIELDS and not (value is None and name in _OPTIONAL):
            fields[name] = int(value) if type(value) is float and value.is_integer() else value
    if len(fields) < len(FIELDS):
        raise invalid_fields(_problems(fields))
    return Limit(**fields)


def limit_schema() -> dict[str, Any]:
    """Returns the JSON Schema of an encoded limit."""
    properties = {
        name: {"anyOf": [field.schema, {"type": "null"}]} if name in _OPTIONAL else field.schema
        for name, field in FIELDS.items()
    }
    required = [name for name in FIELDS if name not in _OPTIONAL]
    return {"title": "Limit", "type": "object", "properties": properties, "required": required}


def _problems(fields: Mapping[str, Any]) -> dict[str, list[str]]:
    problems = {}
    for name, field in FIELDS.items():
        if name not in fields:
            problems[name] = ["is required"]
        elif (value := fields[name]) is not _OPTIONAL.get(name, ...) and not field.accepts(value):
            problems[name] = [field.rule]
    return problems


def one_rate(text: object) -> Rate:
    """Reads a string that holds a single rate, or raises ValueError."""
    if not isinstance(text, str):
        raise ValueError("must be a string such as '100/minute'")
    first, *others = parse_rates(text)
    if others:
        raise ValueError(f"{text!r} holds several rates; parse them one by one")
    return first


def rate_fields(rate: Rate) -> dict[str, Any]:
    """Returns the fields of a limit that a rate implies."""
    return {"limit": rate.size, "window_ms": rate.window_ms}


def generated_id(fields: Mapping[str, Any], name: str | None) -> str:
    """Returns the id of a limit that was not given one. It is a stored format.

    With no `name`, the id is made from the limit's scope and size.
    """
    stem = f"{fields['scope']}-{fields['limit']}" if name is None else name
    return f"{stem}.{window_name(fields['window_ms'])}"


def set_problem(limits: Sequence[Limit]) -> str | None:
    """Says why these limits can't be checked together, or returns None if they can."""
    if not LIMITS_PER_CHECK.holds(len(limits)):
        return f"must hold 1 to {LIMITS_PER_CHECK.most} limits, not {len(limits)}"
    seen = set()
    for limit in limits:
        if limit.id in seen:
            return f"ids must be distinct, but {limit.id!r} is repeated"
        seen.add(limit.id)
    return None

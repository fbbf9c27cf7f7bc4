"""Defines a limit, and the one codec through which policies, HTTP and the console handle it."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar, get_args

import msgspec

from tidegate._core.algorithms import ALGORITHM_NAMES, AlgorithmName
from tidegate._core.bounds import (
    LIMIT_COST,
    LIMIT_SIZE,
    LIMITS_PER_CHECK,
    MAX_LIMITS_PER_UNIT,
    UNIT_LIMIT_SIZE,
    WINDOW_MS,
    Range,
)
from tidegate._core.errors import invalid, invalid_fields
from tidegate._core.periods import ANCHOR_RULE, PERIODS, Period, anchor_ms, time_text
from tidegate._core.rates import Rate, parse_rates, window_name
from tidegate._core.units import REQUEST_WORDS, UNIT_PATTERN, UNIT_RULE, unit_problem

Scope = Literal["key", "tenant"]

ID_PATTERN = "[a-z0-9][a-z0-9._-]{0,63}"
ID_RULE = "must be 1 to 64 of a-z 0-9 . _ -, starting with a letter or digit"

NO_LIMITS_PROBLEM = f"must hold 1 to {MAX_LIMITS_PER_UNIT} limits, not 0"

_LONGEST_ID = 64
_ON_REQUESTS = "limits with no unit"
_FIELDS_IN_0_1 = {"id", "limit", "window_ms", "algorithm", "scope", "cost"}
_ALGORITHMS_IN_0_1 = ("sliding", "fixed")
_WITH_NO_WINDOW = ("concurrent", "calendar")


class _NotGiven(str):
    """A default that can be told from the same string given as an argument."""


_USUAL_ALGORITHM: Any = _NotGiven("sliding")


class Limit(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """A limit of at most `limit` in `window_ms`, for each key or for each tenant.

    `Limit.parse("100/minute")` is the usual way to make one. Changing `limit` or `burst` keeps the
    usage so far.
    """

    id: str
    """The limit's name in verdicts. It is also part of its counter's name."""
    limit: int
    """How much it admits in a window or a period, or how many reservations may be open."""
    window_ms: int = 0
    """The window's length, from 1 second to 31 days. Calendar and concurrent limits have none."""
    algorithm: AlgorithmName = "sliding"
    """How it counts: `sliding`, `fixed`, `bucket`, `calendar` or `concurrent`."""
    scope: Scope = "key"
    """Whom it is counted for: each `key`, or each `tenant`."""
    cost: int | None = None
    """What each check spends of this limit, in place of the check's own cost."""
    burst: int | None = None
    """The most that a bucket holds, by default `limit`. It refills at `limit` in each window."""
    unit: str | None = None
    """What it counts, such as `tokens`. A check gives that amount, in place of its cost."""
    shadow: bool = False
    """If true, the limit counts and reports, but never refuses."""
    period: Period | None = None
    """A calendar limit's `day`, `week`, `month` or `year`, in UTC."""
    anchor: str | None = None
    """An RFC 3339 time from which a calendar limit's periods repeat."""

    def __post_init__(self) -> None:
        if isinstance(self.unit, str):
            unit = None if self.unit in REQUEST_WORDS else str.__str__(self.unit)
            msgspec.structs.force_setattr(self, "unit", unit)
        if problems := _problems(msgspec.structs.asdict(self)):
            raise invalid_fields(problems)
        if self.algorithm == "bucket" and self.burst is None:
            msgspec.structs.force_setattr(self, "burst", self.limit)
        if (anchor := anchor_ms(self.anchor)) is not None:
            msgspec.structs.force_setattr(self, "anchor", time_text(anchor))

    @classmethod
    def parse(
        cls,
        rate: str,
        *,
        scope: Scope = "key",
        name: str | None = None,
        algorithm: AlgorithmName = _USUAL_ALGORITHM,
        cost: int | None = None,
        shadow: bool = False,
    ) -> Self:
        """Returns the limit for one rate, such as `100/minute` or `10 tokens/second burst 50`.

        A rate with a burst is a bucket. With a `name` the id is made from that name and the window,
        so a new size keeps usage. Without one the id includes the size, so `5/minute` and
        `100/minute` on one key count apart.
        """
        try:
            fields = rate_fields(one_rate(rate, by_calendar=algorithm == "calendar"))
        except ValueError as problem:
            raise invalid("rate", str(problem)) from None
        fields |= {"scope": scope, "cost": cost, "shadow": shadow}
        if algorithm is not _USUAL_ALGORITHM:
            fields["algorithm"] = algorithm
        return with_generated_id(cls(id="unnamed", **fields), name)


class Quota(Limit, frozen=True, kw_only=True):
    """What a tenant has bought for each billing period. `quotas.py` makes and counts it.

    It is a calendar limit on the tenant, whose anchor comes with each operation. It may be 0.
    """

    period: Period = "month"
    overage: Literal["refuse", "allow"] = "refuse"
    notify: tuple[int, ...] = ()
    takes_credits: bool = False
    """True for the longest quota of each unit."""

    def __post_init__(self) -> None:
        """Checks nothing, since only a reader that has checked the fields makes a quota."""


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


_SIZE = _integer(UNIT_LIMIT_SIZE)
_SIZE.schema["description"] = f"At most {LIMIT_SIZE.most:,} if the limit has no unit or period."
FIELDS: Mapping[str, Field] = {
    "id": _text(ID_PATTERN, ID_RULE),
    "limit": _SIZE,
    "window_ms": _integer(WINDOW_MS),
    "algorithm": _choice(ALGORITHM_NAMES),
    "scope": _choice(get_args(Scope)),
    "cost": _integer(LIMIT_COST),
    "burst": _SIZE,
    "unit": _text(UNIT_PATTERN, UNIT_RULE)._replace(
        accepts=lambda name: not unit_problem(name) or name in tuple(REQUEST_WORDS)
    ),
    "shadow": Field(
        lambda value: type(value) is bool, "must be true or false", {"type": "boolean"}
    ),
    "period": _choice(PERIODS),
    "anchor": Field(
        lambda value: anchor_ms(value) is not None,
        ANCHOR_RULE,
        {"type": "string", "format": "date-time"},
    ),
}
_FIELDS_WITH_NO_UNIT = {**FIELDS, **dict.fromkeys(("limit", "burst"), _integer(LIMIT_SIZE))}
_OPTIONAL: Mapping[str, object] = {
    "shadow": False,
    **dict.fromkeys(("cost", "burst", "unit", "period", "anchor")),
}
"""The fields that an encoded limit may leave out, and what they then are."""


def _optional_fields(algorithm: object) -> Mapping[str, object]:
    return {**_OPTIONAL, "window_ms": 0} if algorithm in _WITH_NO_WINDOW else _OPTIONAL


def encode_limit(limit: Limit) -> dict[str, Any]:
    """Returns the limit as it is stored and sent. Optional fields appear only when they are set."""
    optional = _optional_fields(limit.algorithm)
    return {
        name: value
        for name, value in msgspec.structs.asdict(limit).items()
        if name not in optional or value != optional[name]
    }


def encode_limits(limits: Iterable[Limit]) -> list[dict[str, Any]]:
    return [encode_limit(limit) for limit in limits]


def decode_limit(given: Mapping[str, Any]) -> Limit:
    """Reads an encoded limit, or raises VALIDATION_FAILED with every bad field.

    JSON's `1.0` is an integer, a null in an optional field leaves it out, and unknown fields are
    ignored.
    """
    optional = _optional_fields(given.get("algorithm"))
    fields: dict[str, Any] = dict(optional)
    for name, value in given.items():
        if name in FIELDS and not (value is None and name in optional):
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
    required = [name for name in FIELDS if name not in _optional_fields("concurrent")]
    return {"type": "object", "properties": properties, "required": required}


def _problems(fields: Mapping[str, Any]) -> dict[str, list[str]]:
    problems = {}
    has_unit = fields["unit"] not in (None, *REQUEST_WORDS)
    is_calendar = fields.get("algorithm") == "calendar"
    for name, field in (FIELDS if has_unit or is_calendar else _FIELDS_WITH_NO_UNIT).items():
        if name not in fields:
            problems[name] = ["is required"]
        elif (value := fields[name]) is not _OPTIONAL.get(name, ...) and not field.accepts(value):
            problems[name] = [field.rule]
    if fields["burst"] is not None and fields.get("algorithm") != "bucket":
        problems["burst"] = ["is only for the algorithm 'bucket', as in '10/second burst 50'"]
    if fields["cost"] is not None and has_unit:
        problems["cost"] = ["can't go with a unit, since the check's amount is counted instead"]
    if fields.get("algorithm") == "concurrent":
        problems.pop("window_ms", None)
        given = {"window_ms": fields["window_ms"] != 0, "cost": fields["cost"], "unit": has_unit}
        rule = "can't go with 'concurrent', where each open reservation takes one slot"
        problems |= {name: [rule] for name, is_given in given.items() if is_given}
    if is_calendar:
        problems.pop("window_ms", None)
        if fields["window_ms"] != 0:
            problems["window_ms"] = ["can't go with 'calendar', which has a `period` instead"]
        if fields["period"] is None:
            problems["period"] = ["is required for the algorithm 'calendar'"]
    for name in () if is_calendar else ("period", "anchor"):
        if fields[name] is not None:
            problems[name] = ["is only for the algorithm 'calendar'; give others a window"]
    return problems


def is_known_to_0_1(limit: Mapping[str, Any]) -> bool:
    """Says whether release 0.1 can enforce this encoded limit, and so shares its counters."""
    return limit.keys() <= _FIELDS_IN_0_1 and limit["algorithm"] in _ALGORITHMS_IN_0_1


def one_rate(text: object, *, by_calendar: bool = False) -> Rate:
    """Reads a string that holds a single rate, or raises ValueError."""
    if not isinstance(text, str):
        raise ValueError("must be a string such as '100/minute'")
    first, *others = parse_rates(text, by_calendar=by_calendar)
    if others:
        raise ValueError(f"{text!r} holds several rates; parse them one by one")
    return first


def rate_fields(rate: Rate) -> dict[str, Any]:
    """Returns the fields of a limit that a rate implies."""
    fields: dict[str, Any] = {"limit": rate.size, "window_ms": rate.window_ms}
    if rate.unit is not None:
        fields["unit"] = rate.unit
    if rate.burst is not None:
        fields |= {"algorithm": "bucket", "burst": rate.burst}
    if rate.period is not None:
        fields |= {"algorithm": "calendar", "period": rate.period}
    elif not rate.window_ms:
        fields["algorithm"] = "concurrent"
    return fields


def generated_id(limit: Limit, name: str | None) -> str:
    """Returns the id for a limit that was not given one. It is a stored format.

    With no `name`, the id is made from the limit's scope and size.
    """
    if name is None:
        name = f"{limit.scope}-{limit.limit}" + ("" if limit.burst is None else f".{limit.burst}")
    span = window_name(limit.window_ms) if limit.window_ms else limit.period or limit.algorithm
    window = f".{span}"
    if is_known_to_0_1(encode_limit(limit)):
        return f"{name}{window}"
    algorithm = None if limit.algorithm in (span, *_ALGORITHMS_IN_0_1) else limit.algorithm
    kind = ".".join(filter(None, (limit.unit, algorithm)))
    stem = "-".join(filter(None, ("shadow" if limit.shadow else None, f"{name}", kind)))
    if len(stem + window) <= _LONGEST_ID:
        return stem + window
    ending = f"-{hashlib.sha256(stem.encode(errors='replace')).hexdigest()[:8]}{window}"
    return stem[: _LONGEST_ID - len(ending)] + ending


_AnyLimit = TypeVar("_AnyLimit", bound=Limit)


def with_generated_id(limit: _AnyLimit, name: str | None) -> _AnyLimit:
    fields = msgspec.structs.asdict(limit)
    fields["id"] = generated_id(limit, name)
    return type(limit)(**fields)


def counts_requests(limit: Limit) -> bool:
    """Says whether the limit counts a check's cost, and not an amount or a slot."""
    return limit.unit is None and limit.algorithm != "concurrent"


def group_of(limit: Limit) -> str:
    """Names the group of limits, in one check, among which this one's number is bounded."""
    if limit.algorithm == "concurrent":
        return "concurrent limits"
    if isinstance(limit, Quota):
        return f"quotas on {limit.unit or 'requests'}"
    return _ON_REQUESTS if limit.unit is None else f"limits on {limit.unit}"


def set_problem(limits: Sequence[Limit]) -> str | None:
    """Says why these limits can't be checked together, or returns None if they can."""
    if len(limits) > MAX_LIMITS_PER_UNIT:
        group, count = Counter(map(group_of, limits)).most_common(1)[0]
        if count > MAX_LIMITS_PER_UNIT:
            if count == len(limits) and group == _ON_REQUESTS:
                return f"must hold 1 to {MAX_LIMITS_PER_UNIT} limits, not {count}"
            return f"must hold at most {MAX_LIMITS_PER_UNIT} {group}, not {count}"
        if len(limits) > LIMITS_PER_CHECK.most:
            return f"must hold at most {LIMITS_PER_CHECK.most} limits, not {len(limits)}"
    seen = set()
    for limit in limits:
        if limit.id in seen:
            return (
                f"ids must be distinct, but {limit.id!r} is repeated; give one an `id` of its own"
            )
        seen.add(limit.id)
    return None

"""Reads a list of limits as a policy or an override writes it: as rates, or as tables."""

from typing import Any

from tidegate._core.bounds import LIMITS_PER_CHECK
from tidegate._core.errors import TidegateError
from tidegate._core.limits import (
    FIELDS,
    NO_LIMITS_PROBLEM,
    Limit,
    Limits,
    Scope,
    decode_limit,
    encode_limit,
    one_rate,
    rate_fields,
    set_problem,
    with_generated_id,
)
from tidegate._core.policy.fields import Problems, inside, read_choice, read_fields
from tidegate._core.rates import parse_rates

_RULE = "must be a rate such as '100/minute', or a list of rates or of tables"
_GIVE_A_WINDOW = "give a `rate` such as '100/minute', or `window_ms` in milliseconds"
_OTHER_WINDOWS = dict.fromkeys(
    ("window", "window_s", "window_m", "window_sec", "window_seconds", "per"),
    f"is not a known field; {_GIVE_A_WINDOW}",
)


def read_limits(
    value: object,
    place: str,
    problems: Problems,
    *,
    name: str | None = None,
    scopes: tuple[Scope, ...] = ("key", "tenant"),
    may_be_empty: bool = False,
) -> Limits:
    """Reads the limits at `place`, or adds to `problems` and returns none.

    Generated ids start with `name`, or else with the scope. The first scope is the default.
    """
    if isinstance(value, list | tuple):
        items = [(inside(place, i), item) for i, item in enumerate(value[: LIMITS_PER_CHECK.most])]
        if len(value) > len(items):
            problems.add(place, f"must hold at most {len(items)} limits, not {len(value)}")
            return ()
    else:
        items = [(place, value)]
    known_problems = len(problems.found)
    limits = tuple(
        limit
        for item_place, item in items
        for fields in _fields_of_each(item, item_place, problems, scopes)
        if (limit := _limit(fields, item_place, problems, name, scopes[0]))
    )
    if len(problems.found) > known_problems or (may_be_empty and not limits):
        return ()
    if problem := set_problem(limits) if limits else NO_LIMITS_PROBLEM:
        problems.add(place, problem)
        return ()
    return limits


def _fields_of_each(
    item: object, place: str, problems: Problems, scopes: tuple[Scope, ...]
) -> list[dict[str, Any]]:
    """Returns the fields of each limit in one item. A string may hold several rates."""
    if isinstance(item, str):
        try:
            return [rate_fields(rate) for rate in parse_rates(item)]
        except ValueError as problem:
            problems.add(place, str(problem))
    elif isinstance(item, dict | Limit):
        table = encode_limit(item) if isinstance(item, Limit) else item
        return [_table_fields(table, place, problems, scopes)]
    else:
        problems.add(place, _RULE)
    return []


def _table_fields(
    table: object, place: str, problems: Problems, scopes: tuple[Scope, ...]
) -> dict[str, Any]:
    fields = read_fields(table, ("rate", *FIELDS), place, problems, _OTHER_WINDOWS)
    rate = fields.pop("rate", None)
    if isinstance(unit := fields.get("unit"), str):
        fields["unit"] = unit.strip().lower()
    if "period" in fields and str(fields.get("algorithm")).strip().lower() != "calendar":
        problems.add(f"{place}.period", f"is only for the algorithm 'calendar'; {_GIVE_A_WINDOW}")
        del fields["period"]
    # People type tables, so a choice ignores letter case, and a wrong one gets a hint.
    for name, value in fields.items():
        if choices := scopes if name == "scope" else FIELDS[name].schema.get("enum"):
            fields[name] = read_choice(value, tuple(choices), f"{place}.{name}", problems)
    return fields if rate is None else _with_rate(fields, rate, place, problems)


def _with_rate(
    fields: dict[str, Any], rate: object, place: str, problems: Problems
) -> dict[str, Any]:
    """Adds the fields that a table's `rate` implies."""
    try:
        implied = rate_fields(one_rate(rate, by_calendar=fields.get("algorithm") == "calendar"))
    except ValueError as problem:
        problems.add(f"{place}.rate", str(problem))
        return {"limit": 1, "window_ms": 1_000}  # A stand-in, so that only the rate is blamed.
    # Another algorithm beside a burst is left for the limit itself to refuse.
    for name in implied.keys() & fields.keys() - {"algorithm"}:
        if fields[name] != implied[name]:
            problems.add(f"{place}.{name}", "differs from what `rate` says; give only one of them")
    return implied | fields


def _limit(
    fields: dict[str, Any], place: str, problems: Problems, name: str | None, usual_scope: Scope
) -> Limit | None:
    # An id can be generated only from valid fields, so a stand-in is validated with them first.
    defaults = {"id": "stand-in", "algorithm": "sliding", "scope": usual_scope}
    try:
        limit = decode_limit(dict.fromkeys(FIELDS) | defaults | fields)
    except TidegateError as error:
        for field, (problem,) in error.details["fieldErrors"].items():
            problems.add(f"{place}.{field}", problem)
        return None
    if "id" in fields:
        return limit
    if name is None or limit.scope != usual_scope:
        name = limit.scope if name is None else f"{limit.scope}-{name}"
    return with_generated_id(limit, name)

"""A list of limits, as a policy writes it and as it is stored."""

import re
from collections.abc import Iterable
from typing import Any, cast, get_args

import msgspec

from tidegate._core.bounds import LIMIT_COST, LIMIT_SIZE, LIMITS_PER_CHECK, WINDOW_MS
from tidegate._core.limits import ID_PATTERN, ID_RULE, Algorithm, Limit, Scope, limit_id
from tidegate._core.policy.fields import Problems, inside, read_choice, read_fields, read_integer
from tidegate._core.rates import Rate, parse_rates
from tidegate._core.terms import set_problem

LimitSet = tuple[Limit, ...]

_RULE = "must be a rate such as '100/minute', or a list of rates or of tables"
_is_id = re.compile(ID_PATTERN).fullmatch


def read_limits(
    value: object,
    place: str,
    problems: Problems,
    *,
    name: str | None = None,
    scopes: tuple[Scope, ...] = ("key", "tenant"),
    may_be_empty: bool = False,
) -> LimitSet:
    """Generated ids start with `name`, or else with the scope. The first scope is the default."""
    if isinstance(value, list | tuple):
        items = [(inside(place, i), item) for i, item in enumerate(value[: LIMITS_PER_CHECK.most])]
        if len(value) > len(items):
            problems.add(place, f"must hold at most {len(items)} limits, not {len(value)}")
            return ()
    else:
        items = [(place, value)]
    known_problems = len(problems.found)
    limits: list[Limit] = []
    for item_place, item in items:
        if isinstance(item, str):
            limits += _from_rates(item, item_place, problems, name, scopes[0])
        elif isinstance(item, dict | Limit):
            table = limit_fields(item) if isinstance(item, Limit) else item
            limits += _from_table(table, item_place, problems, name, scopes)
        else:
            problems.add(item_place, _RULE)
    if len(problems.found) > known_problems or (may_be_empty and not limits):
        return ()
    if problem := set_problem([limit.id for limit in limits]):
        problems.add(place, problem)
        return ()
    return tuple(limits)


def limit_fields(limit: Limit) -> dict[str, Any]:
    return {k: v for k, v in msgspec.structs.asdict(limit).items() if v is not None}


def stored_limits(limits: Iterable[Limit]) -> list[dict[str, Any]]:
    """Objects with `id`, `limit`, `window_ms`, `algorithm`, `scope` and, if it is set, `cost`."""
    return [limit_fields(limit) for limit in limits]


def _generated_id(rate: Rate, scope: Scope, name: str | None, usual_scope: Scope) -> str:
    if name is None:
        return limit_id(rate, scope, scope)
    return limit_id(rate, scope, name if scope == usual_scope else f"{scope}-{name}")


def _from_rates(
    text: str, place: str, problems: Problems, name: str | None, scope: Scope
) -> list[Limit]:
    try:
        rates = parse_rates(text)
    except ValueError as problem:
        problems.add(place, str(problem))
        return []
    return [
        Limit(
            id=_generated_id(rate, scope, name, scope),
            limit=rate.size,
            window_ms=rate.window_ms,
            scope=scope,
        )
        for rate in rates
    ]


def _from_table(
    table: object, place: str, problems: Problems, name: str | None, scopes: tuple[Scope, ...]
) -> list[Limit]:
    fields = read_fields(table, Limit.__struct_fields__, place, problems)
    rate = Rate(
        read_integer(fields.get("limit"), LIMIT_SIZE, f"{place}.limit", problems),
        read_integer(fields.get("window_ms"), WINDOW_MS, f"{place}.window_ms", problems),
    )
    algorithm = read_choice(
        fields.get("algorithm", "sliding"), get_args(Algorithm), f"{place}.algorithm", problems
    )
    scope = cast(
        Scope, read_choice(fields.get("scope", scopes[0]), scopes, f"{place}.scope", problems)
    )
    cost = None
    if "cost" in fields:
        cost = read_integer(fields["cost"], LIMIT_COST, f"{place}.cost", problems)
    given_id = fields.get("id", _generated_id(rate, scope, name, scopes[0]))
    if not (isinstance(given_id, str) and _is_id(given_id)):
        problems.add(f"{place}.id", ID_RULE)
        return []
    return [
        Limit(
            id=given_id,
            limit=rate.size,
            window_ms=rate.window_ms,
            algorithm=cast(Algorithm, algorithm),
            scope=scope,
            cost=cost,
        )
    ]

"""Validates units, such as `tokens`, and the amounts of them that a check gives."""

import re
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType

from tidegate._core.bounds import AMOUNT, MAX_AMOUNTS_PER_CHECK
from tidegate._core.errors import invalid, invalid_fields

Amounts = Mapping[str, int]

NO_AMOUNTS: Amounts = MappingProxyType({})
REQUEST_WORDS = frozenset({"request", "requests", "req", "reqs", "call", "calls"})
"""Where a limit's unit is expected, these mean that it has none."""

UNIT_PATTERN = "[a-z][a-z0-9_-]{0,23}"
UNIT_RULE = "must be 1 to 24 of a-z 0-9 _ -, starting with a letter, and not 'bucket'"

_MOST_AMOUNT = AMOUNT.most
_matches_pattern = re.compile(UNIT_PATTERN).fullmatch


def unit_problem(name: object) -> str | None:
    """Says why `name` can't be the name of a unit, or returns None if it can."""
    if not (isinstance(name, str) and _matches_pattern(name)) or name == "bucket":
        return UNIT_RULE
    return "is not a unit, since `cost` counts requests" if name in REQUEST_WORDS else None


@lru_cache(maxsize=256, typed=True)
def _is_plain_unit(name: object) -> bool:
    return type(name) is str and unit_problem(name) is None


def read_amounts(given: object, place: str = "amounts") -> dict[str, int]:
    """Returns a copy of valid amounts, or raises VALIDATION_FAILED with each bad one's name.

    JSON's `1.0` is an integer.
    """
    if type(given) is dict and len(given) <= MAX_AMOUNTS_PER_CHECK:
        for unit, amount in given.items():
            if not (type(amount) is int and 0 <= amount <= _MOST_AMOUNT and _is_plain_unit(unit)):
                break
        else:
            return given.copy()
    if not isinstance(given, Mapping):
        raise invalid(place, 'must map units to amounts, such as {"tokens": 500}')
    if len(given) > MAX_AMOUNTS_PER_CHECK:
        raise invalid(place, f"must hold at most {MAX_AMOUNTS_PER_CHECK} units, not {len(given)}")
    amounts, problems = {}, {}
    for unit, amount in given.items():
        if type(amount) is float and amount.is_integer():
            amount = int(amount)
        if problem := unit_problem(unit):
            problems[f"{place}.{ascii(str(unit)[:100])[1:-1]}"] = [f"the name {problem}"]
        elif AMOUNT.holds(amount):
            amounts[str.__str__(unit)] = amount  # An enum of strings would print as its member.
        else:
            problems[f"{place}.{unit}"] = [AMOUNT.rule]
    if problems:
        raise invalid_fields(problems)
    return amounts

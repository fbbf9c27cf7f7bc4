"""Reads a list of quotas as a policy or an override writes it: as rates, or as tables."""

from typing import Any

from tidegate._core.bounds import as_integer
from tidegate._core.errors import TidegateError
from tidegate._core.limits import one_rate
from tidegate._core.periods import PERIODS
from tidegate._core.policy.fields import Problems, inside, read_choice, read_fields
from tidegate._core.quotas import MAX_QUOTAS, OVERAGE, Quotas, decode_quota, with_credits_on_longest
from tidegate._core.rates import UNLIMITED, Rate, parse_rates

_RULE = "must be a rate such as '1,000,000/month', or a list of rates or of tables"
_FIELDS = ("rate", "limit", "unit", "period", "overage", "notify")
_NOT_OF_A_QUOTA = {
    "anchor": "is not set on a quota; give each tenant its own `billing_anchor`",
    **dict.fromkeys(
        ("algorithm", "burst", "cost", "id", "scope", "shadow", "window_ms"),
        "is only for `limits`. A quota is per tenant, for a day, week, month or year",
    ),
}


def read_quotas(value: object, place: str, problems: Problems) -> Quotas:
    """Reads the quotas at `place`, or adds to `problems`. An empty list means none."""
    if isinstance(value, str) and value.strip().lower() == UNLIMITED:
        return ()
    items = [(place, value)]
    if isinstance(value, list | tuple):
        items = [(inside(place, n), item) for n, item in enumerate(value[: MAX_QUOTAS + 1])]
    quotas = {}
    for item_place, item in items:
        for fields in _fields_of_each(item, item_place, problems):
            try:
                quota = decode_quota(fields)
            except TidegateError as error:
                for field, (problem,) in error.details["fieldErrors"].items():
                    problems.add(f"{item_place}.{field}", problem)
                continue
            if quota.id in quotas:
                what = f"{quota.unit or 'requests'} a {quota.period}"
                problems.add(item_place, f"is a second quota on {what}; give only one")
            quotas[quota.id] = quota
    if len(quotas) > MAX_QUOTAS:
        problems.add(place, f"must hold at most {MAX_QUOTAS} quotas")
    return with_credits_on_longest(quotas.values())


def _fields_of_each(item: object, place: str, problems: Problems) -> list[dict[str, Any]]:
    """Returns the fields of each quota in one item. A string may hold several rates."""
    try:
        if isinstance(item, str):
            return [_rate_fields(rate) for rate in parse_rates(item, by_calendar=True)]
        if not isinstance(item, dict):
            raise ValueError(_RULE)
        fields = _table_fields(item, place, problems)
        if "rate" not in fields:
            return [fields]
        implied = _rate_fields(one_rate(fields["rate"], by_calendar=True))
    except ValueError as problem:
        problems.add(f"{place}.rate" if isinstance(item, dict) else place, str(problem))
        return []
    for name in implied.keys() & fields.keys():
        if fields[name] != implied[name]:
            problems.add(f"{place}.{name}", "differs from what `rate` says; give only one of them")
    return [implied | fields]


def _rate_fields(rate: Rate) -> dict[str, Any]:
    return {"limit": rate.size, "period": rate.period} | ({"unit": rate.unit} if rate.unit else {})


def _table_fields(table: object, place: str, problems: Problems) -> dict[str, Any]:
    fields: dict[str, Any] = read_fields(table, _FIELDS, place, problems, _NOT_OF_A_QUOTA)
    for name, choices in (("period", PERIODS), ("overage", OVERAGE)):
        if name in fields:
            fields[name] = read_choice(fields[name], choices, f"{place}.{name}", problems)
    if isinstance(unit := fields.get("unit"), str):
        fields["unit"] = unit.strip().lower()
    if "limit" in fields:
        fields["limit"] = as_integer(fields["limit"])
    notify = fields.get("notify", ())
    fields["notify"] = [*map(as_integer, notify if isinstance(notify, list | tuple) else [notify])]
    return fields

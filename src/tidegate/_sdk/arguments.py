"""Turns the arguments of `check` into terms and subjects, or says what is wrong with them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from tidegate._core.bounds import CHECK_COST
from tidegate._core.errors import invalid
from tidegate._core.limits import Limit, limit_id
from tidegate._core.rates import parse_rates
from tidegate._core.subjects import MAX_SPELLED_LENGTH, canonical
from tidegate._core.terms import Terms

Limits = str | Limit | Sequence[str | Limit]

_SHORT = MAX_SPELLED_LENGTH
_LIMIT_RULE = "must be a Limit or a rate such as '100/minute'"


def read_arguments(
    limits: Limits, key: str | None, tenant: str | None, cost: int
) -> tuple[Terms, str | None, str | None]:
    """The terms, tenant and key. The usual case costs one cache look-up."""
    # A short string in lower case is canonical already.
    if key is not None and (type(key) is not str or len(key) > _SHORT or key.lower() != key):
        key = _subject("key", key)
    if tenant is not None and (
        type(tenant) is not str or len(tenant) > _SHORT or tenant.lower() != tenant
    ):
        tenant = _subject("tenant", tenant)
    if type(cost) is not int:
        raise invalid("cost", CHECK_COST.rule)
    try:
        given = tuple(limits) if isinstance(limits, list) else limits
        return _terms(given, cost, key is not None, tenant is not None), tenant, key
    except TypeError:  # Unhashable, so neither a string nor a Limit.
        raise invalid("limits", f"each {_LIMIT_RULE}") from None


def _subject(place: str, subject: object) -> str:
    if not isinstance(subject, str):
        raise invalid(place, f"must be a string, not {type(subject).__name__}; pass str(…)")
    # A plain copy, since a subclass such as an enum may print as something else.
    return canonical(str.__str__(subject))


@lru_cache(maxsize=4096)
def _terms(given: object, cost: int, has_key: bool, has_tenant: bool) -> Terms:
    limits = list(_each_limit(given))
    terms = Terms(limits, cost, has_key=has_key, has_tenant=has_tenant)
    if not terms.rules:
        scope = limits[0].scope
        raise invalid(scope, f"no limit has its subject; pass {scope}=")
    return terms


def _each_limit(given: object) -> Iterator[Limit]:
    for index, item in enumerate(given if isinstance(given, tuple) else [given]):
        place = f"limits.{index}" if isinstance(given, tuple) else "limits"
        if isinstance(item, Limit):
            yield item
        elif isinstance(item, str):
            try:
                rates = parse_rates(item)
            except ValueError as problem:
                raise invalid(place, str(problem)) from None
            for rate in rates:
                yield Limit(id=limit_id(rate, "key"), limit=rate.size, window_ms=rate.window_ms)
        else:
            raise invalid(place, _LIMIT_RULE)

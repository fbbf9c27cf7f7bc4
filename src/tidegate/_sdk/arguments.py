"""Turns the arguments of a gate's methods into an operation, or says what is wrong with them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from tidegate._core.bounds import CHECK_COST
from tidegate._core.errors import invalid
from tidegate._core.limits import Limit, generated_id, rate_fields
from tidegate._core.operations import LimitSet, Operation
from tidegate._core.rates import parse_rates
from tidegate._core.subjects import MAX_SPELLED_LENGTH, canonical
from tidegate._sdk.backend import Backend

GivenLimits = str | Limit | Sequence[str | Limit]

_SHORT = MAX_SPELLED_LENGTH
_MOST_COST = CHECK_COST.most
_LIMIT_RULE = "must be a Limit or a rate such as '100/minute'"


def read_check(
    backend: Backend, limits: GivenLimits, key: str | None, tenant: str | None, cost: int
) -> Operation:
    """Returns the check, or at cost 0 the peek. The usual case takes one cache look-up."""
    # A short string in lower case is canonical already.
    if key is not None and (type(key) is not str or len(key) > _SHORT or key.lower() != key):
        key = _subject("key", key)
    if tenant is not None and (
        type(tenant) is not str or len(tenant) > _SHORT or tenant.lower() != tenant
    ):
        tenant = _subject("tenant", tenant)
    if type(cost) is not int or not 0 <= cost <= _MOST_COST:
        raise invalid("cost", CHECK_COST.rule)
    try:
        given = tuple(limits) if isinstance(limits, list) else limits
        compiled = _compiled(given, key is not None, tenant is not None)
    except TypeError:  # It is unhashable, so it is neither a string nor a Limit.
        raise invalid("limits", f"each {_LIMIT_RULE}") from None
    if backend.may_count_alone:
        backend.look_for_other_workers()
    return Operation("check" if cost else "peek", compiled, backend.namespace, tenant, key, cost)


def _subject(place: str, subject: object) -> str:
    if not isinstance(subject, str):
        raise invalid(place, f"must be a string, not {type(subject).__name__}; pass str(…)")
    # A plain copy, since a subclass such as an enum may print as something else.
    return canonical(str.__str__(subject))


@lru_cache(maxsize=4096)
def _compiled(given: object, has_key: bool, has_tenant: bool) -> LimitSet:
    limits = list(_each_limit(given))
    compiled = LimitSet(limits, has_key=has_key, has_tenant=has_tenant)
    if not compiled.counted:
        scope = limits[0].scope
        raise invalid(scope, f"no limit has its subject; pass {scope}=")
    return compiled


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
                fields: dict[str, Any] = rate_fields(rate) | {"scope": "key"}
                yield Limit(id=generated_id(fields, None), **fields)
        else:
            raise invalid(place, _LIMIT_RULE)

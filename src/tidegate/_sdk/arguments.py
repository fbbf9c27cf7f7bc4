"""Turns the arguments of a gate's methods into an operation, or says what is wrong with them."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from tidegate._core.bounds import AMOUNT, CHECK_COST, LEASE_MS
from tidegate._core.errors import invalid
from tidegate._core.limits import NO_LIMITS_PROBLEM, Limit, rate_fields, with_generated_id
from tidegate._core.operations import RESERVED_COST_RULE, Hold, Kind, LimitSet, Operation
from tidegate._core.rates import parse_rates
from tidegate._core.subjects import MAX_SPELLED_LENGTH, canonical
from tidegate._core.units import NO_AMOUNTS, Amounts, read_amounts
from tidegate._counters.forks import notice_fork, same_process
from tidegate._sdk.backend import Backend
from tidegate._sdk.leases import new_hold

GivenLimits = str | Limit | Sequence[str | Limit]

_SHORT = MAX_SPELLED_LENGTH
_MOST_COST = CHECK_COST.most
_MOST_AMOUNT = AMOUNT.most
_LEASE_SECONDS = LEASE_MS.least // 1000, LEASE_MS.most // 1000
_LIMIT_RULE = "must be a Limit or a rate such as '100/minute'"


def read_check(
    backend: Backend,
    limits: GivenLimits,
    key: str | None,
    tenant: str | None,
    cost: int,
    amounts: Amounts | None,
    hold: Hold | None = None,
) -> Operation:
    """Returns the check, the peek at cost 0, or with a `hold` the reserve.

    The usual case takes one cache look-up.
    """
    # A short string in lower case is canonical already.
    if key is not None and (type(key) is not str or len(key) > _SHORT or key.lower() != key):
        key = _subject("key", key)
    if tenant is not None and (
        type(tenant) is not str or len(tenant) > _SHORT or tenant.lower() != tenant
    ):
        tenant = _subject("tenant", tenant)
    if type(cost) is not int or not 0 <= cost <= _MOST_COST:
        raise invalid("cost", CHECK_COST.rule)
    units: tuple[str, ...] = ()
    if amounts is None:
        amounts = NO_AMOUNTS
    else:
        # It is copied, since the caller may change it while the operation waits in a queue.
        amounts = amounts.copy() if type(amounts) is dict else read_amounts(amounts)
        for amount in amounts.values():
            if type(amount) is not int or not 0 <= amount <= _MOST_AMOUNT:
                amounts = read_amounts(amounts)
                break
        units = tuple(amounts)
    try:
        given = tuple(limits) if type(limits) is list else limits
        compiled = _compiled(given, key is not None, tenant is not None, units)
    except TypeError:
        compiled = _compiled(_hashable(limits), key is not None, tenant is not None, units)
    if compiled.missing_units and hold is None:  # A reservation may add them later.
        backend.warn_of_missing(compiled.missing_units)
    if not same_process[0]:
        notice_fork()
    if backend.may_count_alone:
        backend.look_for_other_workers()
    kind: Kind = "check" if cost else "peek"
    if hold is not None:
        kind = "reserve"
        if not cost:
            raise invalid("cost", RESERVED_COST_RULE)
    elif compiled.has_slots and cost:
        compiled.refuse_slots()
    return Operation(kind, compiled, backend.namespace, tenant, key, cost, None, amounts, hold)


def read_lease(seconds: float) -> Hold:
    """Returns the hold of a new reservation with this lease."""
    least, most = _LEASE_SECONDS
    if type(seconds) not in (int, float) or not least <= seconds <= most:
        raise invalid("lease", f"must be a number of seconds from {least} to {most:,}")
    return new_hold(round(seconds * 1000))


def read_reset(
    backend: Backend, limits: GivenLimits, key: str | None, tenant: str | None
) -> Operation:
    """Returns the reset of every limit that has its subject, whatever its unit."""
    key = None if key is None else _subject("key", key)
    tenant = None if tenant is None else _subject("tenant", tenant)
    compiled = _compiled(_hashable(limits), key is not None, tenant is not None, None)
    return Operation("reset", compiled.for_kind("reset", ()), backend.namespace, tenant, key, 0)


def read_timeout(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise invalid("timeout", "must be a number of seconds from 0 up, or None for no limit")
    return timeout


def _hashable(limits: GivenLimits) -> object:
    given = tuple(limits) if isinstance(limits, list) else limits
    try:
        hash(given)
    except TypeError:
        raise invalid("limits", f"each {_LIMIT_RULE}") from None
    return given


def _subject(place: str, subject: object) -> str:
    if not isinstance(subject, str):
        raise invalid(place, f"must be a string, not {type(subject).__name__}; pass str(…)")
    return canonical(subject)


@lru_cache(maxsize=4096)
def _compiled(
    given: object, has_key: bool, has_tenant: bool, units: tuple[str, ...] | None
) -> LimitSet:
    limits = list(_each_limit(given))
    if not limits:
        raise invalid("limits", NO_LIMITS_PROBLEM)
    if units:
        units = tuple(read_amounts(dict.fromkeys(units, 0)))
    compiled = LimitSet(limits, has_key=has_key, has_tenant=has_tenant, units=units)
    if not (compiled.counted or compiled.missing_units):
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
                yield with_generated_id(Limit(id="unnamed", **rate_fields(rate)), None)
        else:
            raise invalid(place, _LIMIT_RULE)

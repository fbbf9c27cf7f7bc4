"""Defines a quota's stored form, and the data that goes with quotas in operations and results."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from tidegate._core.bounds import AMOUNT, MAX_TOTAL, Range
from tidegate._core.errors import invalid_fields
from tidegate._core.limits import FIELDS, Limit, Quota, decode_limit
from tidegate._core.periods import (
    DEFAULT_ANCHOR_MS,
    LATEST_ANCHOR_MS,
    PERIODS,
    Period,
    period_around,
)
from tidegate._core.units import REQUEST_WORDS

MAX_QUOTAS = 16
MAX_NOTIFY = 10
PERCENT = Range(1, 100)
OVERAGE = ("refuse", "allow")
REQUESTS = ""
"""Stands for the unit of a quota, or of credits, that counts requests."""

Quotas = tuple[Quota, ...]

# These bound what is read from JSON.
_Time = Annotated[int, msgspec.Meta(ge=0, le=2**47)]
_Anchor = Annotated[int, msgspec.Meta(ge=0, lt=LATEST_ANCHOR_MS)]
_Total = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOTAL)]
_Change = Annotated[int, msgspec.Meta(ge=-MAX_TOTAL, le=MAX_TOTAL)]


class Billing(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """What one tenant's quotas depend on, in one env.

    It goes with each operation, so that all tenants of a plan share one compiled set of limits.
    """

    anchor_ms: _Anchor = DEFAULT_ANCHOR_MS
    anchored_at_ms: _Time = 0
    """When the anchor was last changed. No period that follows this anchor starts earlier."""
    generation: _Time = 0
    """When the anchor was last changed or the quotas were reset. Use starts again with each."""
    granted: dict[str, _Total] = {}
    """The sum of all grants of credits, by unit."""

    def period_at(self, period: Period, at: int) -> tuple[int, int]:
        """Returns the start and the end of the period that is running at this time."""
        start, end = period_around(period, self.anchor_ms, max(at, self.anchored_at_ms))
        return max(start, self.anchored_at_ms), end

    def granted_for(self, quota: Quota) -> int:
        return self.granted.get(quota.unit or REQUESTS, 0) if quota.takes_credits else 0


DEFAULT_BILLING = Billing()


class QuotaUse(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """An amount that was charged to a quota's period or, if it is negative, given back to it.

    What was neither paid with `credits` nor is `overage` was included in the quota.
    """

    period_start: _Time
    period_end: _Time
    generation: _Time
    used: _Change
    credits: _Change
    overage: _Change


def quota_id(unit: str | None, period: Period) -> str:
    return f"quota-{unit}.{period}" if unit else f"quota.{period}"


def decode_quota(given: Mapping[str, Any]) -> Quota:
    """Reads what `encode_quota` or `encode_limit` wrote, or raises with every bad field."""
    size, period, unit = given.get("limit"), given.get("period"), given.get("unit")
    overage, notify = given.get("overage", OVERAGE[0]), given.get("notify", ())
    problems = {}
    if not AMOUNT.holds(size):
        problems["limit"] = [AMOUNT.rule]
    if period not in PERIODS:
        problems["period"] = [FIELDS["period"].rule]
    if unit is not None and not FIELDS["unit"].accepts(unit):
        problems["unit"] = [FIELDS["unit"].rule]
    if overage not in OVERAGE:
        problems["overage"] = ["must be 'refuse' or 'allow'"]
    if not isinstance(notify, list | tuple) or len(notify) > MAX_NOTIFY:
        problems["notify"] = [f"must be a list of at most {MAX_NOTIFY} percentages, like [80, 100]"]
    elif not all(map(PERCENT.holds, notify)):
        problems["notify"] = [f"each percentage {PERCENT.rule}"]
    if problems:
        raise invalid_fields(problems)
    unit = None if unit in REQUEST_WORDS else unit
    return Quota(
        id=quota_id(unit, given["period"]),
        limit=given["limit"],
        algorithm="calendar",
        scope="tenant",
        unit=unit,
        period=given["period"],
        overage=overage,
        notify=tuple(sorted(set(notify))),
        takes_credits=given.get("takes_credits") is True,
    )


def decode_limit_or_quota(given: Mapping[str, Any]) -> Limit:
    """Reads what `encode_limit` wrote. Routes for users keep quotas out with `decode_limit`."""
    return decode_quota(given) if "takes_credits" in given else decode_limit(given)


def encode_quota(quota: Quota) -> dict[str, Any]:
    """Returns the quota as a policy or a tenant stores it. Optional fields appear only if set."""
    optional = {
        "unit": quota.unit,
        "overage": quota.overage if quota.overage != OVERAGE[0] else None,
        "notify": list(quota.notify),
    }
    given = {name: value for name, value in optional.items() if value}
    return {"limit": quota.limit, "period": quota.period} | given


def with_credits_on_longest(quotas: Iterable[Quota]) -> Quotas:
    """Marks the quota of each unit that its credits extend."""
    quotas = tuple(quotas)
    longest = {each.unit: each for each in sorted(quotas, key=lambda q: PERIODS.index(q.period))}
    return tuple(replace(each, takes_credits=longest[each.unit] is each) for each in quotas)

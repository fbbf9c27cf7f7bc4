"""Works out calendar periods: days, weeks, months and years in UTC that repeat from an anchor.

Its twin is `_counters/redis/lua/periods.lua`.
"""

import re
from calendar import monthrange
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal, get_args

Period = Literal["day", "week", "month", "year"]

PERIODS: tuple[Period, ...] = get_args(Period)
"""The periods, from the shortest to the longest."""
DEFAULT_ANCHOR_MS = 978_307_200_000
"""Midnight on 1 January 2001, which was a Monday."""
LATEST_ANCHOR_MS = 253_370_764_800_000
"""The start of the year 9999."""
ANCHOR_RULE = (
    "must be an RFC 3339 time with its zone, such as 2030-01-31T12:00:00Z, from the year 1970 on"
)

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_DAY_MS = 86_400_000
RFC_3339 = re.compile(r"(?ai)\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,12})?(Z|[+-]\d\d:\d\d)")


def anchor_ms(given: object) -> int | None:
    """Reads an RFC 3339 string or an aware datetime, cut to the minute. Anything else is None."""
    if isinstance(given, str) and RFC_3339.fullmatch(given):
        with suppress(ValueError):
            given = datetime.fromisoformat(given.upper())
    if not (isinstance(given, datetime) and given.tzinfo):
        return None
    ms = (given - _EPOCH) // timedelta(minutes=1) * 60_000
    return ms if 0 <= ms < LATEST_ANCHOR_MS else None


def moment(ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=ms)


def time_text(ms: int) -> str:
    """Writes a time in RFC 3339, with its milliseconds only if it has any."""
    text = moment(ms).isoformat(timespec="milliseconds" if ms % 1000 else "seconds")
    return text.replace("+00:00", "Z")


@lru_cache(maxsize=32_768)
def period_around(period: Period, anchor: int, at: int) -> tuple[int, int]:
    """Returns the start and the end of the period that holds `at`. All times are Unix ms."""
    if period in ("day", "week"):
        length = _DAY_MS if period == "day" else 7 * _DAY_MS
        start = at - (at - anchor) % length
        return start, start + length
    first, now = moment(anchor), moment(at)

    def boundary(months: int) -> int:
        # Each one is counted from the anchor, so that a short month does not move later ones.
        year, month = divmod(first.year * 12 + first.month - 1 + months, 12)
        day = min(first.day, monthrange(year, month + 1)[1])
        return (first.replace(year, month + 1, day) - _EPOCH) // _MILLISECOND

    step = 1 if period == "month" else 12
    months = ((now.year - first.year) * 12 + now.month - first.month) // step * step
    near = boundary(months)
    return (near, boundary(months + step)) if near <= at else (boundary(months - step), near)

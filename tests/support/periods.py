"""Billing periods as python-dateutil works them out, which shares no code with Tidegate's."""

from datetime import UTC, datetime

from dateutil.parser import isoparse
from dateutil.relativedelta import relativedelta

_LONGEST_DAYS = {"day": 1, "week": 7, "month": 31, "year": 366}


def ms(text):
    return round(isoparse(text).timestamp() * 1000)


def reference_period(period, anchor, at_ms):
    """Returns the start and end in milliseconds, by stepping from the RFC 3339 `anchor`."""
    first = isoparse(anchor).astimezone(UTC).replace(second=0, microsecond=0)
    at = datetime.fromtimestamp(at_ms // 1000, UTC)

    def boundary(count):
        return first + relativedelta(**{f"{period}s": count})

    count = (at - first).days // _LONGEST_DAYS[period]
    while boundary(count) > at:
        count -= 1
    while boundary(count + 1) <= at:
        count += 1
    return tuple(round(boundary(n).timestamp()) * 1000 for n in (count, count + 1))

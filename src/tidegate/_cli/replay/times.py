"""Reads the times that access logs write."""

import re
from datetime import UTC, datetime
from functools import lru_cache

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_COMMON_LOG = re.compile(r"\[?(\d\d?)/(\w{3})/(\d{4})[: ]([\d:.]+) ?(Z|[+-][\d:]+)?\]?", re.ASCII)
_is_number = re.compile(r"[0-9]+(?:\.[0-9]+)?").fullmatch
# In these years, a Unix time's size tells whether it is in seconds, or ms, µs or ns.
_EARLIEST_MS, _LATEST_MS = 10**11, 10**13


def read_time(value: object) -> int | None:
    """Returns Unix milliseconds, or None if it is not a time. One with no zone is in UTC."""
    if type(value) is str:
        return _from_text(value.strip()) if len(value) < 50 else None
    if type(value) is float or type(value) is int:
        ms = value * 1000
        while _LATEST_MS <= ms < _LATEST_MS * 10**9:
            ms /= 1000
        # A float may fall a hair short of the millisecond that was written.
        return int(ms + 0.001) if _EARLIEST_MS <= ms < _LATEST_MS else None
    return None


def time_text(ms: int) -> str:
    return datetime.fromtimestamp(ms // 1000, UTC).isoformat().replace("+00:00", "Z")


@lru_cache(maxsize=256)
def _from_text(text: str) -> int | None:
    if _is_number(text):
        return read_time(float(text))
    try:
        if found := _COMMON_LOG.fullmatch(text):
            day, month, year, time, zone = found.groups("")
            text = f"{year}-{_MONTHS.index(month.lower()) + 1:02}-{day:0>2}T{time}{zone}"
        moment = datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        return None
    return read_time((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())

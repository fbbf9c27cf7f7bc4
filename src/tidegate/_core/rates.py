"""Reads and writes rates as people do: `100/minute`, `10 per hour`, `1,000 / Day; 5/30s`."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tidegate._core.bounds import LIMIT_SIZE, WINDOW_MS

MAX_RATE_CHARACTERS = 1_000

_SECOND, _MINUTE, _HOUR, _DAY = 1_000, 60_000, 3_600_000, 86_400_000
_UNIT_MS = {
    spelling: length
    for spellings, length in (
        ("s sec secs second seconds", _SECOND),
        ("m min mins minute minutes", _MINUTE),
        ("h hr hrs hour hours", _HOUR),
        ("d day days", _DAY),
        ("w week weeks", 7 * _DAY),
        ("month months", 30 * _DAY),
        ("year years", 365 * _DAY),
    )
    for spelling in spellings.split()
}
_WINDOW_WORDS = {"1s": "second", "1m": "minute", "1h": "hour", "1d": "day"}
_RATE = re.compile(
    r"(?P<count>[0-9]{1,3}(?:[,_ ][0-9]{3})+|[0-9]+) ?(?:(?:requests?|reqs?|calls?) ?)?"
    r"(?:/|per) ?(?P<multiple>[0-9]+)? ?(?P<unit>[a-z]+)?"
)
# A comma separates rates, except between the digits of a count.
_PART = re.compile(r"\s*(?:[0-9]+,(?=[0-9]))*[^;|,\n]*")


class Rate(NamedTuple):
    size: int
    window_ms: int


def parse_rates(text: str) -> list[Rate]:
    """Returns every rate in `text`. Raises a ValueError that names the bad part."""
    if len(text) > MAX_RATE_CHARACTERS:
        raise ValueError(f"a rate string has at most {MAX_RATE_CHARACTERS:,} characters")
    rates = [_parse_rate(part) for part in _parts(text)]
    if not rates:
        raise ValueError("the rate is empty; write one like '100/minute'")
    return rates


def window_name(window_ms: int) -> str:
    """Returns the window in its largest whole unit, such as `90s` or `1h`."""
    for suffix, length in (("d", _DAY), ("h", _HOUR), ("m", _MINUTE), ("s", _SECOND)):
        if window_ms % length == 0:
            return f"{window_ms // length}{suffix}"
    return f"{window_ms}ms"


def rate_text(limit: Mapping[str, Any]) -> str:
    """Describes an encoded limit for people."""
    window = window_name(limit["window_ms"])
    text = f"{limit['limit']:,}/{_WINDOW_WORDS.get(window, window)}"
    notes = ["fixed"] if limit["algorithm"] == "fixed" else []
    notes += [f"{limit['cost']} a call"] if limit.get("cost") else []
    return f"{text} ({', '.join(notes)})" if notes else text


def rates_text(limits: Iterable[Mapping[str, Any]], scope: str | None = None) -> str:
    """Describes the encoded limits that have `scope`, or else all of them."""
    return "; ".join(rate_text(each) for each in limits if scope in (None, each["scope"])) or "none"


def _parts(text: str) -> Iterator[str]:
    return filter(None, (" ".join(part.split()) for part in _PART.findall(text)))


def _parse_rate(part: str) -> Rate:
    match = _RATE.fullmatch(part.lower())
    if match is None or not (match["multiple"] or match["unit"]):
        raise ValueError(f"{part!r} is not a rate; write one like '100/minute' or '5 per 30s'")
    unit = match["unit"] or "s"
    if unit not in _UNIT_MS:
        nearest = difflib.get_close_matches(unit, _UNIT_MS, n=1)
        advice = f"did you mean {nearest[0]!r}?" if nearest else "use second, minute, hour or day"
        raise ValueError(f"{part!r} has the unknown unit {unit!r}; {advice}")
    size = int(re.sub("[,_ ]", "", match["count"]))
    window_ms = int(match["multiple"] or 1) * _UNIT_MS[unit]
    if not LIMIT_SIZE.holds(size):
        raise ValueError(f"the count in {part!r} {LIMIT_SIZE.rule}")
    if not WINDOW_MS.holds(window_ms):
        raise ValueError(f"the window in {part!r} must be from 1 second to 31 days")
    return Rate(size, window_ms)

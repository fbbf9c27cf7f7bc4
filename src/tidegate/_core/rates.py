"""Reads and writes rates as people do: `100/minute; 5 per 30s`, `200,000 tokens/day burst 50`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tidegate._core.bounds import AMOUNT, LIMIT_SIZE, UNIT_LIMIT_SIZE, WINDOW_MS, Range
from tidegate._core.periods import PERIODS, Period
from tidegate._core.typos import intended_word
from tidegate._core.units import unit_problem

MAX_RATE_CHARACTERS = 1_000
UNLIMITED = "unlimited"
"""How a plan or an override that has no limits is written, stored and sent."""

_SECOND, _MINUTE, _HOUR, _DAY = 1_000, 60_000, 3_600_000, 86_400_000
_PERIOD_MS = {
    spelling: length
    for spellings, length in (
        ("ms msec msecs millis millisecond milliseconds", 1),
        ("s sec secs second seconds", _SECOND),
        ("m min mins minute minutes", _MINUTE),
        ("h hr hrs hour hours", _HOUR),
        ("d day days", _DAY),
        ("w wk wks week weeks", 7 * _DAY),
        ("mo mos mon mth mths month months", 30 * _DAY),
        ("y yr yrs year years", 365 * _DAY),
    )
    for spelling in spellings.split()
}
_CALENDAR_PERIODS = {_PERIOD_MS[period]: period for period in PERIODS}
_PERIOD_NAMES = ("second", "minute", "hour", "day", "week", "month")
_WINDOW_WORDS = {"1s": "second", "1m": "minute", "1h": "hour", "1d": "day"}
_COUNT = "[0-9]{1,3}(?:[,_ ][0-9]{3})+|[0-9]+"
_EACH = " (?:an?|each|every) "
# A unit needs a space before it, so that `10k/hour` is refused and not read as 10 of the unit `k`.
_RATE = re.compile(
    rf"(?P<count>{_COUNT})"
    r"(?: ?(?:(?:requests?|reqs?|calls?) ?)?(?:/|per)"
    rf"|(?: (?:requests?|reqs?|calls?))?{_EACH}"
    rf"| (?P<unit>[^\W\d][^ /]*)(?: ?/| per|{_EACH}))"
    r" ?(?P<multiple>[0-9]+)? ?(?P<period>[a-z]+)?"
    rf"(?:(?: ?, ?| )burst ?(?P<burst>{_COUNT}))?"
)
_MISTAKES = (
    (r"[0-9.,]+ ?(k|m|thousand|[bm]illion)\b", "write the count in full, such as '10,000/hour'"),
    (r"[0-9,_ ]+concurrent", "a concurrent limit has no window, and is written '8 concurrent'"),
    (r"[0-9]*[.,][0-9]", "the count is a whole number, with commas only between thousands"),
    (r"[^/]*(/|per) ?[0-9]*\.[0-9]", "the window is a whole number of a smaller unit, such as 90m"),
)
# Read as a unit, one of these would leave the limit skipped in every check.
_NOT_UNITS = {"k", "m", "thousand", "million", "billion", "per", "times", "concurrent"}
_CAPITAL_M = re.compile(r"(?:/|(?i:per|an?|each|every))\s*[0-9]*\s*M\b")
_CONCURRENT = re.compile(rf"(?P<count>{_COUNT}) concurrent(?: (?:requests?|reqs?|calls?))?")
# A comma separates rates, except between the digits of a count and before a burst.
_DIGITS_AND_COMMAS = r"\s*(?:[0-9]+,(?=[0-9]))*"
_PART = re.compile(
    rf"(?i){_DIGITS_AND_COMMAS}(?:burst{_DIGITS_AND_COMMAS}|,(?=\s*burst)|[^;|,\n])*"
)


class Rate(NamedTuple):
    size: int
    window_ms: int
    """The window, which is 0 for a concurrent limit and for a calendar period."""
    unit: str | None = None
    burst: int | None = None
    period: Period | None = None


def parse_rates(text: str, *, by_calendar: bool = False) -> list[Rate]:
    """Returns every rate in `text`. Raises a ValueError that names the bad part.

    With `by_calendar`, each is for a calendar period, so its month is not a window of 30 days.
    """
    if len(text) > MAX_RATE_CHARACTERS:
        raise ValueError(f"a rate string has at most {MAX_RATE_CHARACTERS:,} characters")
    rates = [_parse_rate(part, by_calendar) for part in _parts(text)]
    if not rates:
        example = "1,000/month" if by_calendar else "100/minute"
        raise ValueError(f"the rate is empty; write one like {example!r}")
    return rates


def rate_warning(text: str) -> str | None:
    """Warns of a valid rate whose author may have meant something else, or returns None."""
    for part in _parts(text):
        if found := _CAPITAL_M.search(part):
            minute, month = (
                part[: found.end() - 1] + word + part[found.end() :] for word in ("minute", "month")
            )
            return f"M in {part!r} means a minute. Write {month!r} or {minute!r}."
    return None


def window_name(window_ms: int) -> str:
    """Returns the window in its largest whole unit, such as `90s` or `1h`."""
    for suffix, length in (("d", _DAY), ("h", _HOUR), ("m", _MINUTE), ("s", _SECOND)):
        if window_ms % length == 0:
            return f"{window_ms // length}{suffix}"
    return f"{window_ms}ms"


def rate_text(limit: Mapping[str, Any]) -> str:
    """Describes an encoded limit for people: its rate, and in brackets what a rate can't say."""
    text, notes = f"{limit['limit']:,}" + (f" {limit['unit']}" if "unit" in limit else ""), []
    if "window_ms" in limit:
        window = window_name(limit["window_ms"])
        text += f"/{_WINDOW_WORDS.get(window, window)}"
    elif "period" in limit:
        text += f"/{limit['period']}"
    if "burst" in limit:
        text += f" burst {limit['burst']:,}"
    elif limit.get("algorithm") == "concurrent":
        text += " concurrent"
    elif limit.get("algorithm", "sliding") != "sliding":  # A quota's document names none.
        notes.append(limit["algorithm"])
    notes += [f"from {limit['anchor']}"] if "anchor" in limit else []
    notes += ["overage allowed"] if limit.get("overage") == "allow" else []
    notes += [f"{limit['cost']} a call"] if limit.get("cost") else []
    notes += ["shadow"] if limit.get("shadow") else []
    return f"{text} ({', '.join(notes)})" if notes else text


def rates_text(limits: Iterable[Mapping[str, Any]] | str, scope: str | None = None) -> str:
    """Describes the encoded limits that have `scope`, or else all of them."""
    if isinstance(limits, str):
        return limits
    return "; ".join(rate_text(e) for e in limits if scope is None or e["scope"] == scope) or "none"


def _parts(text: str) -> Iterator[str]:
    return filter(None, (" ".join(part.split()) for part in _PART.findall(text)))


def _parse_rate(part: str, by_calendar: bool) -> Rate:
    if part.lower() == UNLIMITED:
        raise ValueError(f"{part!r} can only be the whole `limits` of a plan or of an override")
    if match := _CONCURRENT.fullmatch(part.lower()):
        if by_calendar:
            raise ValueError(f"{part!r} is a limit, and has no calendar period")
        return Rate(_count(match, "count", LIMIT_SIZE, part), 0)
    match = _RATE.fullmatch(part.lower())
    if match is None or not (match["multiple"] or match["period"]) or match["unit"] in _NOT_UNITS:
        causes = (cause for shape, cause in _MISTAKES if re.match(shape, part.lower()))
        examples = "'1,000/month' or '50 per day'" if by_calendar else "'100/minute' or '5 per 30s'"
        advice = next(causes, f"write one like {examples}")
        raise ValueError(f"{part!r} is not a rate; {advice}")
    period, unit = match["period"] or "s", match["unit"]
    if period not in _PERIOD_MS:
        names = PERIODS if by_calendar else _PERIOD_NAMES
        meant = intended_word(period.removesuffix("s"), names)
        advice = f"did you mean {meant!r}?" if meant else f"use {', '.join(names)}"
        raise ValueError(f"{part!r} has the unknown unit {period!r}; {advice}")
    if unit is not None and intended_word(unit, ["requests"]):
        raise ValueError(f"{part!r} has the unknown unit {unit!r}; did you mean 'requests'?")
    if unit is not None and (problem := unit_problem(unit)):
        raise ValueError(f"the unit in {part!r} {problem}")
    if by_calendar:
        return _calendar_rate(match, _PERIOD_MS[period], part)
    sizes = LIMIT_SIZE if unit is None else UNIT_LIMIT_SIZE
    size = _count(match, "count", sizes, part)
    burst = _count(match, "burst", sizes, part) if match["burst"] else None
    window_ms = int(match["multiple"] or 1) * _PERIOD_MS[period]
    if not WINDOW_MS.holds(window_ms):
        raise ValueError(f"the window in {part!r} must be from 1 second to 31 days")
    return Rate(size, window_ms, unit, burst)


def _calendar_rate(match: re.Match[str], length_ms: int, part: str) -> Rate:
    if length_ms not in _CALENDAR_PERIODS or int(match["multiple"] or 1) != 1:
        raise ValueError(f"the period in {part!r} must be one day, week, month or year")
    if match["burst"]:
        raise ValueError(f"{part!r} is for a calendar period, and so can't have a burst")
    size = _count(match, "count", AMOUNT, part)
    return Rate(size, 0, match["unit"], None, _CALENDAR_PERIODS[length_ms])


def _count(match: re.Match[str], name: str, bounds: Range, part: str) -> int:
    count = int(re.sub("[,_ ]", "", match[name]))
    if not bounds.holds(count):
        raise ValueError(f"the {name} in {part!r} {bounds.rule}")
    return count

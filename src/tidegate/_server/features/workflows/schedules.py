"""Validates cron expressions and time zones, and finds a schedule's next tick."""

import re
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from tidegate._server.db.schema import milliseconds, moment

MAX_SCHEDULE_LENGTH = 200

_RULE = "must be a cron expression of five fields, such as '30 9 * * MON-FRI'"
_NEVER = "it names a day that never comes"
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_ANY_TIME = datetime(2000, 1, 1, tzinfo=UTC)


class _Field(NamedTuple):
    """Describes one of an expression's five fields."""

    name: str
    values: range
    words: tuple[str, ...] = ()
    """The names of its first values."""

    def number(self, text: str) -> int | None:
        if text.isascii() and text.isdigit():
            return int(text)
        short = [word[:3] for word in self.words]
        return self.values[short.index(text)] if text in short else None


_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_DAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"
_FIELDS = (
    _Field("minute", range(60)),
    _Field("hour", range(24)),
    _DAY_OF_MONTH := _Field("day of the month", range(1, 32)),
    _Field("month", range(1, 13), tuple(_MONTHS.split())),
    _DAY_OF_WEEK := _Field("day of the week", range(7), tuple(_DAYS.split())),
)
_RANGE = re.compile(r"(\w+)-(\w+)(?:/0*([1-9][0-9]*))?")


def checked_schedule(text: str) -> str:
    """Returns the expression with single spaces between its fields, or raises ValueError."""
    if len(text) > MAX_SCHEDULE_LENGTH:
        raise ValueError(f"is longer than {MAX_SCHEDULE_LENGTH} characters")
    schedule = re.sub(" ?([,-]) ?", r"\1", " ".join(text.replace("\u2013", "-").split()))
    try:
        first = next(CronSim(_for_cronsim(schedule), _ANY_TIME), None)
    except CronSimError:
        raise ValueError(f"{_RULE}; {_bad_field(schedule)}") from None
    except (TypeError, AssertionError):  # The parser's own, on some mixtures of `#`, `L` and `/`.
        raise ValueError(_RULE) from None
    if first is None:
        raise ValueError(f"{_RULE}; {_NEVER}")
    return schedule


def checked_zone(text: str) -> str:
    """Returns the zone as IANA spells it, or raises ValueError."""
    name = "_".join(text.lower().split())
    if zone := _zones().get(name):
        return zone
    cities = sorted(zone for key, zone in _zones().items() if key.endswith(f"/{name}"))
    hint = f"; did you mean {cities[0]}?" if len(cities) == 1 else ""
    raise ValueError(f"must be an IANA time zone, such as Europe/Berlin or UTC{hint}")


def next_tick_ms(schedule: str, zone: str, after_ms: int) -> int | None:
    start = moment(after_ms).astimezone(ZoneInfo(zone))
    # In an hour that repeats, a set time of day is placed in the first pass, which may be over.
    ticks = (milliseconds(tick) for tick in CronSim(_for_cronsim(schedule), start))
    return next((tick for tick in ticks if tick > after_ms), None)


def _for_cronsim(schedule: str) -> str:
    """Rewrites an expression in the plain syntax that the parser takes, or raises ValueError."""
    fields = _ALIASES.get(schedule.lower(), schedule).upper().split()
    if len(fields) != len(_FIELDS):
        raise ValueError(f"{_RULE}; {_wrong_length(fields)}")
    if fields[2] == "?" and re.search("(^|[,-])[0-9]", fields[4]):
        raise ValueError(
            f"{_RULE}; schedulers that write ? disagree on the numbers of days, so write the day's "
            "name, or * for ?"
        )
    return " ".join(
        ",".join(_plain_term(term, field) for term in text.split(","))
        for text, field in zip(fields, _FIELDS, strict=True)
    )


def _plain_term(term: str, field: _Field) -> str:
    """Shortens names such as MONDAY, and lists a range that wraps round, such as SAT-SUN."""

    def shortened(found: re.Match[str]) -> str:
        is_name = any(word.startswith(found[0]) for word in field.words)
        return found[0][:3] if is_name else found[0]

    if term == "?" and field in (_DAY_OF_MONTH, _DAY_OF_WEEK):
        return "*"
    term = re.sub("[A-Z]{4,}", shortened, term)
    if not (parts := _RANGE.fullmatch(term)):
        return term
    first, last, step = field.number(parts[1]), field.number(parts[2]), int(parts[3] or 1)
    if field is _DAY_OF_WEEK and first == 7 and last != 7:  # Sunday is both 0 and 7.
        return f"0-{parts[2]}/{step}"
    if first is None or last is None or first <= last or {first, last} - {*field.values}:
        return term
    if field is _DAY_OF_MONTH and step > 1:
        raise ValueError(f"{_RULE}; months differ in length, so list the days of {term!r}")
    values = [*range(first, field.values.stop), *range(field.values.start, last + 1)]
    return ",".join(map(str, values[::step]))


def _wrong_length(fields: list[str]) -> str:
    if fields and fields[0].startswith("@"):
        return f"the only nicknames are {', '.join(_ALIASES)}"
    if fields and fields[0].startswith(("TZ=", "CRON_TZ=")):
        return "give the zone as `timezone`"
    extra = ", and there is none for seconds, a year or a command" if len(fields) > 5 else ""
    return f"it has {len(fields)}{extra}"


def _bad_field(schedule: str) -> str:
    """Names the first field that the parser refuses by itself."""
    typed, plain = schedule.split(), _for_cronsim(schedule).split()
    for index, field in enumerate(_FIELDS):
        alone = " ".join(text if at == index else "*" for at, text in enumerate(plain))
        try:
            CronSim(alone, _ANY_TIME)
        except CronSimError:
            values = f"{field.values[0]} to {field.values[-1]}"
            words = f", or {field.words[0][:3]} to {field.words[-1][:3]}" if field.words else ""
            return f"{typed[index]!r} is not valid as the {field.name}, which is {values}{words}"
    return _NEVER


@cache
def _zones() -> dict[str, str]:
    # `localtime` would mean something else on each node.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}

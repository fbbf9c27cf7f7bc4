"""Validates cron expressions and time zones, and finds a schedule's next tick."""

from datetime import UTC, datetime
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from tidegate._server.db.schema import milliseconds, moment

MAX_SCHEDULE_LENGTH = 200

_RULE = "must be a cron expression of five fields, such as '30 9 * * MON-FRI'"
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


def checked_schedule(text: str) -> str:
    """Returns the expression with single spaces, or raises ValueError."""
    if len(text) > MAX_SCHEDULE_LENGTH:
        raise ValueError(f"is longer than {MAX_SCHEDULE_LENGTH} characters")
    schedule = " ".join(text.split())
    if len(_fields(schedule).split()) != 5:
        raise ValueError(_RULE)
    try:
        first = next(CronSim(_fields(schedule), _ANY_TIME), None)
    except CronSimError as problem:
        raise ValueError(f"{_RULE} ({str(problem).lower()})") from None
    except (TypeError, AssertionError):  # The parser's own, on some mixtures of `#`, `L` and `/`.
        raise ValueError(_RULE) from None
    if first is None:
        raise ValueError("names a day that never comes")
    return schedule


def checked_zone(text: str) -> str:
    """Returns the zone as IANA spells it, or raises ValueError."""
    if zone := _zones().get(text.strip().lower()):
        return zone
    raise ValueError("must be an IANA time zone, such as Europe/Berlin or UTC")


def next_tick_ms(schedule: str, zone: str, after_ms: int) -> int | None:
    start = moment(after_ms).astimezone(ZoneInfo(zone))
    # In an hour that repeats, a set time of day is placed in the first pass, which may be over.
    ticks = (milliseconds(tick) for tick in CronSim(_fields(schedule), start))
    return next((tick for tick in ticks if tick > after_ms), None)


def _fields(schedule: str) -> str:
    return _ALIASES.get(schedule.lower(), schedule)


@cache
def _zones() -> dict[str, str]:
    # `localtime` would mean something else on each node.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}

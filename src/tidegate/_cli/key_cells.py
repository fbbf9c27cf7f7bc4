"""Reads the cells of a CSV of keys. Each reader raises ValueError with the rule that is broken."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from tidegate._core.errors import TidegateError
from tidegate._core.json_input import parse_json
from tidegate._core.permissions import PERMISSION_RULE, is_permission

_NULLS = ("", "NULL", "null", "\\N")
_NEVER = ("never", "none", "n/a", "-", "infinity")
_was_rounded = re.compile(r"\d[.,]\d+E\+\d+").fullmatch
_PERMISSION_SEPARATORS = re.compile(r"""[\s,;|"']+""")
_YEAR_FIRST = re.compile(r"(\d{4})[./-](\d\d?)[./-](\d\d?)(?!\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4})(?!\d)")
_NAMED_MONTH = re.compile(r"(\d\d?[ -][A-Za-z]{3,9}|[A-Za-z]{3,9} \d\d?),?[ -]\d{4}(?!\d)")
_CLOCK = re.compile(r"(?i)[T, ]+(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?) ?([AP]M)? ?(?:UTC|GMT)?(.*)")
_TIME_RULE = "must be a time such as 2030-01-31T12:00:00Z, or a date such as 2030-01-31"


def is_blank(cell: str) -> bool:
    return cell in _NULLS


def read_id(cell: str) -> str:
    if _was_rounded(cell):
        raise ValueError("is a long number that a spreadsheet has rounded; export it as text")
    return cell


def read_json(cell: str) -> Any:
    try:
        return parse_json(cell.encode())
    except TidegateError:
        raise ValueError("must be a JSON object") from None


def read_permissions(cell: str) -> list[str]:
    """Reads `read write`, `read, write`, a JSON list or a PostgreSQL array. `[]` has none."""
    if cell.lower() in ("none", "n/a"):
        raise ValueError("is ambiguous; write [] for no permissions, or nothing for all of them")
    inner = cell[1:-1] if cell[0] + cell[-1] in ("[]", "{}") else cell
    names = [name for name in _PERMISSION_SEPARATORS.split(inner) if name]
    if not all(map(is_permission, names)):
        raise ValueError(f"each {PERMISSION_RULE}")
    return names


class TimeReader:
    """Reads one column of times. One with no zone is in UTC, and a date stands for its start.

    Whether 01/02/2030 starts with its day is told from the column's other dates, and never guessed.
    """

    def __init__(self, cells: Iterable[str]) -> None:
        dates = [found for cell in cells if (found := _YEAR_LAST.match(cell))]
        self._has_day_first = any(int(date[1]) > 12 for date in dates)
        self._has_month_first = any(int(date[3]) > 12 for date in dates)

    def read(self, cell: str) -> str | None:
        if cell.lower() in _NEVER:
            return None
        date, rest = self._date(" ".join(cell.split()))
        with suppress(ValueError, OverflowError):
            at = datetime.fromisoformat(date + _iso_clock(rest))
            return at.replace(tzinfo=at.tzinfo or UTC).astimezone(UTC).isoformat()
        raise ValueError(_TIME_RULE)

    def _date(self, cell: str) -> tuple[str, str]:
        """Returns the date that the cell starts with, as in ISO 8601, and the rest of the cell."""
        if found := _YEAR_FIRST.match(cell):
            year, month, day = found.groups()
        elif found := _YEAR_LAST.match(cell):
            day, _, month, year = found.groups()
            if int(day) != int(month) and self._has_day_first == self._has_month_first:
                raise ValueError("may start with the day or the month; write it as 2030-01-31")
            if self._has_month_first:
                day, month = month, day
        elif found := _NAMED_MONTH.match(cell):
            words = found[0].replace(",", "").replace("-", " ")
            for layout in ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"):
                with suppress(ValueError):
                    at = datetime.strptime(words, layout).replace(tzinfo=UTC)
                    return at.date().isoformat(), cell[found.end() :]
            raise ValueError(_TIME_RULE)
        else:
            advice = "; a bare number is not read as one, so format the column as dates"
            raise ValueError(_TIME_RULE + advice * cell.replace(".", "").isdecimal())
        return f"{year}-{month:0>2}-{day:0>2}", cell[found.end() :]


def _iso_clock(text: str) -> str:
    if not text:
        return ""
    if not (found := _CLOCK.fullmatch(text)):
        raise ValueError
    hour, rest, half, zone = found.groups("")
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    return f"T{hours:02}{rest}{zone.strip().upper()}"

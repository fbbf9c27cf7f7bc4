"""Cuts a list to one page, and says so when it has."""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, TypeVar

from tidegate._core.errors import invalid

T = TypeVar("T")

MAX_LIST_ROWS = 500

_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_SURFACE = re.compile(r"[A-Za-z0-9._/-]{1,100}")


def page_size(limit: int | str | None) -> int:
    """Returns `limit`, which may be a query string's text, clamped to 1 to MAX_LIST_ROWS."""
    if limit is None or limit == "":
        return MAX_LIST_ROWS
    if isinstance(limit, str) and _INTEGER.fullmatch(limit.strip()):
        limit = int(limit)
    if type(limit) is not int:
        raise invalid("limit", "must be an integer")
    return max(1, min(limit, MAX_LIST_ROWS))


def bounded_list(
    rows: Iterable[T],
    surface: str,
    limit: int | str | None = None,
    *,
    cursor: Callable[[T], str] | None = None,
    total_count: int | None = None,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns a response's body and headers for at most `limit` of `rows`, and never over 500.

    The body has the rows in `data`, and `hasMore` and `nextCursor` in `meta`, with `totalCount` if
    you give one. One row past the limit is read, to learn whether the list is cut. If it is, the
    header `X-List-Truncated` holds `surface`, which is your name for the list, and `cursor` makes
    `nextCursor` from the last row shown.
    """
    if not (isinstance(surface, str) and _SURFACE.fullmatch(surface)):
        raise invalid("surface", "must be 1 to 100 of A-Z a-z 0-9 . _ / -")
    size = page_size(limit)
    data = _first(rows, size + 1)
    has_more = len(data) > size
    del data[size:]
    meta: dict[str, Any] = {
        "hasMore": has_more,
        "nextCursor": cursor(data[-1]) if cursor and has_more else None,
    }
    if total_count is not None:
        meta["totalCount"] = total_count
    return {"data": data, "meta": meta}, {"X-List-Truncated": surface} if has_more else {}


def _first(rows: Any, count: int) -> list[Any]:
    try:
        # An ORM's query turns a slice into LIMIT, where iterating would load every row.
        rows = rows[:count]
    except (TypeError, KeyError):
        rows = islice(rows, count)
    return list(rows)

"""Reads a query by pages. A cursor names the last row shown, so it survives other writes."""

import base64
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Select, func, literal, select, tuple_
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import invalid
from tidegate._core.lists import bounded_list, page_size
from tidegate._core.subjects import UUID_PATTERN
from tidegate._server.time_sharing import in_steps

_Number = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Uuid = Annotated[str, msgspec.Meta(pattern=rf"\A{UUID_PATTERN}\Z")]


class Paging(NamedTuple):
    limit: int | str | None = None
    cursor: str | None = None
    total_count: bool = False


class Page(NamedTuple):
    body: dict[str, Any]
    headers: dict[str, str]


async def read_page(
    connection: AsyncConnection,
    query: Select[*tuple[Any, ...]],
    order: Sequence[ColumnElement[Any]],
    surface: str,
    paging: Paging,
    show: Callable[[Any], Any],
    *,
    newest_first: bool = False,
) -> Page:
    """Reads one page of a query.

    `order` has selected columns that tell rows apart: an integer, and then perhaps a UUID.
    """
    size, total = page_size(paging.limit), None
    rest = query.order_by(*(column.desc() if newest_first else column for column in order))
    if paging.cursor:
        values = read_cursor(paging.cursor, surface, len(order))
        last = tuple_(*(literal(v, column.type) for v, column in zip(values, order, strict=True)))
        rest = rest.where(tuple_(*order) < last if newest_first else tuple_(*order) > last)
    if paging.total_count:
        total = await connection.scalar(select(func.count()).select_from(query.subquery()))
    body, headers = bounded_list(
        (await connection.execute(rest.limit(size + 1))).all(),
        surface,
        size,
        cursor=lambda row: write_cursor(surface, *(row._mapping[column] for column in order)),
        total_count=total,
    )
    shown = [show(row) async for step in in_steps(body["data"]) for row in step]
    return Page(body | {"data": shown}, headers)


def write_cursor(surface: str, *values: int | str) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode([surface, *values])).decode().rstrip("=")


def read_cursor(cursor: str, surface: str, length: int) -> list[Any]:
    shape = tuple[str, _Number] if length == 1 else tuple[str, _Number, _Uuid]
    return read_cursor_as(cursor, surface, shape)


def read_cursor_as(cursor: str, surface: str, shape: Any) -> list[Any]:
    """Returns a cursor's values. `shape` is the type of a tuple of the list's name and those."""
    try:
        name, *values = msgspec.json.decode(base64.urlsafe_b64decode(cursor + "=="), type=shape)
        if name == surface:
            return list(values)
    except (ValueError, msgspec.DecodeError):
        pass
    raise invalid("cursor", "must be the nextCursor of this list")

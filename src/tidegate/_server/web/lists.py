"""Reads a list route's query parameters, and writes its answer."""

from typing import Annotated, Any, Generic, TypeVar

import msgspec
from fastapi import Depends, Query, Response
from pydantic import BaseModel

from tidegate._core.lists import MAX_LIST_ROWS
from tidegate._server.db.pages import Page, Paging

T = TypeVar("T")


class ListMeta(BaseModel):
    hasMore: bool
    nextCursor: str | None
    totalCount: int | None = None


class ListOf(BaseModel, Generic[T]):
    data: list[T]
    meta: ListMeta


async def _paging(
    limit: Annotated[str | None, Query(description=f"Clamped to 1 to {MAX_LIST_ROWS}.")] = None,
    cursor: Annotated[str | None, Query(description="The last page's `nextCursor`.")] = None,
    total_count: Annotated[bool, Query(alias="totalCount")] = False,
) -> Paging:
    return Paging(limit, cursor, total_count)


Paged = Annotated[Paging, Depends(_paging)]


def _plain(model: BaseModel) -> dict[str, Any]:
    return vars(model)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def list_response(page: Page) -> Response:
    return Response(_encode(page.body), headers=page.headers, media_type="application/json")

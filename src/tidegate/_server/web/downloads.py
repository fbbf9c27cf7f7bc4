"""Sends a whole list as one CSV file, while holding only one page of it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from operator import attrgetter
from typing import Annotated, Any, Literal

from fastapi import Query, Response
from fastapi.responses import StreamingResponse

from tidegate._core.csv_text import csv_text
from tidegate._core.lists import MAX_LIST_ROWS
from tidegate._server.db.pages import Page, Paging
from tidegate._server.time_sharing import in_steps

Format = Annotated[
    Literal["json", "csv"], Query(alias="format", description="CSV has every row, unpaged.")
]
ALSO_CSV: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/csv": {"schema": {"type": "string"}}}}
}

_ROWS_PER_STEP = 128


async def csv_pieces(
    columns: Sequence[str], read_page: Callable[[Paging], Awaitable[Page]]
) -> AsyncIterator[bytes]:
    """Returns the file's pieces. A bad query raises here, before the response has started."""
    first = await read_page(Paging(MAX_LIST_ROWS))

    async def pieces() -> AsyncIterator[bytes]:
        yield csv_text([columns]).encode()
        page = first
        while True:
            async for rows in in_steps(page.body["data"], _ROWS_PER_STEP):
                yield csv_text(map(attrgetter(*columns), rows)).encode()
            if (cursor := page.body["meta"]["nextCursor"]) is None:
                return
            page = await read_page(Paging(MAX_LIST_ROWS, cursor))

    return pieces()


def csv_download(name: str, pieces: AsyncIterator[bytes]) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return StreamingResponse(pieces, headers=headers, media_type="text/csv")

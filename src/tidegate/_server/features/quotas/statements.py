"""Lists statements from the books, as pages or as one CSV file of any length."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec
from sqlalchemy import BigInteger, Double, Select, cast, func, literal, select, tuple_, union_all
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.errors import invalid
from tidegate._core.lists import bounded_list, page_size
from tidegate._core.periods import Period
from tidegate._core.subjects import UUID_PATTERN
from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.pages import Page, Paging, read_cursor_as, write_cursor
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.quotas.bookkeeper import Bookkeeper
from tidegate._server.features.quotas.shapes import Statement
from tidegate._server.features.quotas.tables import former_tenants, quota_periods
from tidegate._server.features.tenants.billing import stored_billing
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.time_sharing import one_by_one
from tidegate._server.web.downloads import csv_pieces

CLOSED_AFTER_SECONDS = 5
"""By then, every node has posted what it admitted before the period's end."""

_FLUSH_WAIT_SECONDS = 1.0
_SURFACE = "statements"

_PERIOD = quota_periods.c
_ORDER = _PERIOD["period_start", "tenant_id", "unit", "period"].values()
_Cursor = tuple[
    str,
    Annotated[int, msgspec.Meta(ge=0, le=2**62)],
    Annotated[str, msgspec.Meta(pattern=rf"\A{UUID_PATTERN}\Z")],
    Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9_-]*\Z")],
    Period,
]


class StatementQuery(NamedTuple):
    project_id: str
    env: str = "live"
    tenant_id: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    newest_first: bool = False


class Statements:
    def __init__(self, database: Database, bookkeeper: Bookkeeper, clock: Clock) -> None:
        self._database, self._bookkeeper, self._clock = database, bookkeeper, clock

    async def page(self, workspace_id: str, query: StatementQuery, paging: Paging) -> Page:
        """Returns a row for each quota's period that starts in the range, oldest first."""
        if query.start and query.end and query.end < query.start:
            raise invalid("to", "must not be before `from`")
        if not paging.cursor:  # So that a call that this node has just admitted is included.
            await self._bookkeeper.flush(workspace_id, _FLUSH_WAIT_SECONDS)
        size, total = page_size(paging.limit), None
        async with self._database.read() as connection:
            await find_project(connection, workspace_id, query.project_id)
            every = _select(query)
            if paging.total_count:
                total = await connection.scalar(select(func.count()).select_from(every.subquery()))
            rest = every.order_by(*(each.desc() if query.newest_first else each for each in _ORDER))
            if paging.cursor:
                place, last = tuple_(*_ORDER), _read_cursor(paging.cursor)
                rest = rest.where(place < last if query.newest_first else place > last)
            rows = (await connection.execute(rest.limit(size + 1))).all()
            body, headers = bounded_list(
                rows,
                _SURFACE,
                size,
                cursor=lambda row: write_cursor(_SURFACE, *row[:4]),
                total_count=total,
            )
            shown = await _shown(connection, query, body["data"], self._clock())
        return Page(body | {"data": shown}, headers)

    async def as_csv(self, workspace_id: str, query: StatementQuery) -> AsyncIterator[bytes]:
        """Returns the file's pieces. A bad query raises here, before the response has started."""
        read_page = partial(self.page, workspace_id, query)
        return await csv_pieces(list(Statement.model_fields), read_page)


def _select(query: StatementQuery) -> Select[*tuple[Any, ...]]:
    # A sum of doubles is exact up to MAX_TOTAL, and can't overflow past it.
    sums = (func.sum(cast(_PERIOD[name], Double)) for name in ("used", "credits_used", "overage"))
    rows = select(*_ORDER, func.min(_PERIOD.period_end), *sums)
    rows = rows.where(_PERIOD.env == query.env).group_by(*_ORDER)
    if query.tenant_id:
        rows = rows.where(_PERIOD.tenant_id == query.tenant_id)
        # As an expression, the project can't draw the planner from the tenant's index.
        rows = rows.where(func.coalesce(_PERIOD.project_id, _PERIOD.project_id) == query.project_id)
    else:
        rows = rows.where(_PERIOD.project_id == query.project_id)
    if query.start is not None:
        rows = rows.where(_PERIOD.period_start >= milliseconds(query.start))
    if query.end is not None:
        rows = rows.where(_PERIOD.period_start < milliseconds(query.end))
    return rows


def _read_cursor(cursor: str) -> Any:
    values = read_cursor_as(cursor, _SURFACE, _Cursor)
    return tuple_(*(literal(v, column.type) for v, column in zip(values, _ORDER, strict=True)))


async def _shown(
    connection: AsyncConnection, query: StatementQuery, rows: Sequence[Any], now: int
) -> list[Statement]:
    ids, shared = {row[1] for row in rows}, ("id", "project_id", "external_id", "billing")
    present = select(*tenants.c[shared], literal(MAX_TOTAL, BigInteger).label("deleted_at"))
    former = select(former_tenants).where(former_tenants.c.id.in_(ids))
    found = await connection.execute(union_all(present.where(tenants.c.id.in_(ids)), former))
    known = {row.id: row async for row in one_by_one(found) if row.project_id == query.project_id}
    statements = []
    async for start, tenant_id, unit, _, end, *sums in one_by_one(rows):
        external_id, is_cut = None, False
        if (tenant := known.get(tenant_id)) is not None:
            external_id, end = tenant.external_id, max(min(end, tenant.deleted_at), start)
            # A node may post a period's first use just after a new anchor has ended that period.
            if is_cut := start < (cut := stored_billing(tenant.billing)[query.env].anchored_at_ms):
                end = min(end, cut)
        used, credits, overage = (min(int(each), MAX_TOTAL) for each in sums)
        credits, overage = min(credits, used), min(overage, max(used - credits, 0))
        statement = Statement.model_construct(
            tenant_id=tenant_id,
            external_id=external_id,
            unit=unit or None,
            period_start=moment(start),
            period_end=moment(end),
            closed=is_cut or now >= end + CLOSED_AFTER_SECONDS * 1000,
            used=used,
            included=used - credits - overage,
            credits_used=credits,
            overage=overage,
        )
        statements.append(statement)
    return statements

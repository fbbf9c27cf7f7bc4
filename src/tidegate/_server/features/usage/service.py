"""Reads usage, over time or by group."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from sqlalchemy import Select, bindparam, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._core.lists import bounded_list, page_size
from tidegate._core.usage import MINUTE_MS
from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.pages import Page, Paging, read_cursor, write_cursor
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.usage.figures import add_figures, call_sums, named_sum
from tidegate._server.features.usage.groups import GroupedReport
from tidegate._server.features.usage.periods import Period
from tidegate._server.features.usage.recorder import UsageRecorder
from tidegate._server.features.usage.selection import Shape, prepare, rows_in
from tidegate._server.features.usage.selection import UsageQuery as UsageQuery
from tidegate._server.features.usage.shapes import GROUPS, UsageRow
from tidegate._server.features.usage.tables import EVERYONE, usage_rollups, usage_totals
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.web.downloads import csv_pieces
from tidegate._server.web.shared_calls import SharedCalls

_FLUSH_WAIT_SECONDS = 1.0


class Usage:
    def __init__(self, database: Database, recorder: UsageRecorder, clock: Clock) -> None:
        self._database = database
        self._recorder = recorder
        self._clock = clock
        self._flushes = SharedCalls[float]()

    async def page(self, workspace_id: str, query: UsageQuery, paging: Paging) -> Page:
        """Returns one row for each step, or group and step, that had calls within the period."""
        await self._flush()
        return await self._page(workspace_id, query, self._clock(), paging)

    async def as_csv(self, workspace_id: str, query: UsageQuery) -> AsyncIterator[bytes]:
        """Returns the pieces of a file with every row, in which the group's columns come first."""
        await self._flush()
        usual = list(UsageRow.model_fields)
        fields = GROUPS[query.group_by].row.model_fields if query.group_by else ()
        columns = [name for name in fields if name not in usual] + usual
        return await csv_pieces(columns, partial(self._page, workspace_id, query, self._clock()))

    async def _flush(self) -> None:
        with suppress(TidegateError):  # So that a call verified here a moment ago is included.
            await self._flushes.join("", self._recorder.flush, _FLUSH_WAIT_SECONDS)

    async def _page(self, workspace_id: str, query: UsageQuery, now: int, paging: Paging) -> Page:
        period = Period.of(query.start, query.end, query.step_minutes or 60, now)
        async with self._database.read() as connection:
            await find_project(connection, workspace_id, query.project_id)
            filters = await _filters(connection, query)
            if query.group_by:
                report = GroupedReport(connection, query, period, query.group_by)
                page = await report.page(filters, paging)
            else:
                filters = filters or {"tenant": EVERYONE}
                page = await _over_time(connection, query, period, filters, paging)
        page.body["meta"] |= {
            "from": moment(period.start * MINUTE_MS),
            "to": moment(period.end * MINUTE_MS),
            "pruned": period.is_pruned(now),
        }
        return page


async def _filters(connection: AsyncConnection, query: UsageQuery) -> dict[str, Any]:
    owner_id = None
    if query.key_id and not query.tenant_id:
        # Rows are ordered by tenant, so an issued key's are found without a scan.
        owner = select(api_keys.c.tenant_id).filter_by(id=query.key_id, project_id=query.project_id)
        owner_id = await connection.scalar(owner)
    filters = {"key": query.key_id, "owner": owner_id, "tenant": query.tenant_id}
    return {name: value for name, value in filters.items() if value}


async def _over_time(
    connection: AsyncConnection,
    query: UsageQuery,
    period: Period,
    filters: dict[str, Any],
    paging: Paging,
) -> Page:
    rest, total = period, None
    if paging.cursor:
        rest = period.since(read_cursor(paging.cursor, "usage", 1)[0] + period.step)
    if paging.total_count:
        shape, values = prepare(query, filters, period)
        total = await connection.scalar(_statements(shape).count_steps, values)
    shape, values = prepare(query, filters, rest)
    values["most"] = page_size(paging.limit) + 1
    starts = (await connection.scalars(_statements(shape).first_steps, values)).all()
    rows = {(start,): UsageRow(at=moment(start * MINUTE_MS)) for start in starts}
    on_page = rest.until(starts[-1] + period.step if starts else rest.start)
    shape, values = prepare(query, filters, on_page)
    sums = await connection.execute(_statements(shape).sums, values)
    await add_figures(rows, sums, await connection.execute(_statements(shape).totals, values))
    return Page(
        *bounded_list(rows.values(), "usage", paging.limit, cursor=_cursor, total_count=total)
    )


class _Statements(NamedTuple):
    count_steps: Select[int]
    first_steps: Select[int]
    sums: Select[*tuple[Any, ...]]
    """Each step's calls and units, by the limit that denied them."""
    totals: Select[int, str, str, float]
    """Each step's amounts and shadow denials, by kind and name."""


@lru_cache(maxsize=64)
def _statements(shape: Shape) -> _Statements:
    rollups, totals = (rows_in(table, shape).c for table in (usage_rollups, usage_totals))
    steps = select(rollups.at).distinct()
    limits, names = (rollups.at, rollups.denied_by), (totals.at, totals.kind, totals.name)
    return _Statements(
        select(func.count()).select_from(steps.subquery()),
        steps.order_by("at").limit(bindparam("most")),
        select(*limits, *call_sums(rollups)).group_by(*limits),
        select(*names, named_sum(totals)).group_by(*names),
    )


def _cursor(row: UsageRow) -> str:
    return write_cursor("usage", milliseconds(row.at) // MINUTE_MS)

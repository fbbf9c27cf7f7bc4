"""Reads usage: over time, and to find a project's busiest tenants."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Double,
    Row,
    Select,
    Subquery,
    Table,
    Text,
    cast,
    func,
    literal_column,
    or_,
    select,
    union_all,
)
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.errors import TidegateError
from tidegate._core.lists import bounded_list, page_size
from tidegate._core.usage import MINUTE_MS
from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.pages import Page, Paging, read_cursor, write_cursor
from tidegate._server.db.schema import Id, milliseconds, moment
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.usage.periods import Period
from tidegate._server.features.usage.recorder import UsageRecorder
from tidegate._server.features.usage.shapes import UsageRow
from tidegate._server.features.usage.tables import EVERYONE, is_of_key, usage_rollups, usage_totals
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.web.shared_calls import SharedCalls

_FLUSH_WAIT_SECONDS = 1.0

_ROLLUP = usage_rollups.c


class UsageQuery(NamedTuple):
    project_id: str
    env: str = "live"
    tenant_id: str | None = None
    key_id: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    step_minutes: int = 60


class Usage:
    def __init__(self, database: Database, recorder: UsageRecorder, clock: Clock) -> None:
        self._database = database
        self._recorder = recorder
        self._clock = clock
        self._flushes = SharedCalls[float]()

    async def page(self, workspace_id: str, query: UsageQuery, paging: Paging) -> Page:
        """Returns one row for each step that had calls within the period, oldest first."""
        now = self._clock()
        period = Period.of(query.start, query.end, query.step_minutes, now)
        rest = period
        if paging.cursor:
            rest = period.since(read_cursor(paging.cursor, "usage", 1)[0] + period.step)
        with suppress(TidegateError):  # So that a call verified here a moment ago is included.
            await self._flushes.join("", self._recorder.flush, _FLUSH_WAIT_SECONDS)
        async with self._database.read() as connection:
            await find_project(connection, workspace_id, query.project_id)
            owner_id = None
            if query.key_id and not query.tenant_id:
                # Rows are ordered by tenant, so an issued key's are found without a scan.
                owner = select(api_keys.c.tenant_id).filter_by(
                    id=query.key_id, project_id=query.project_id
                )
                owner_id = await connection.scalar(owner)
            total = None
            if paging.total_count:
                every = _steps(query, owner_id, period).subquery()
                total = await connection.scalar(select(func.count()).select_from(every))
            next_steps = _steps(query, owner_id, rest).order_by("at")
            starts = (await connection.scalars(next_steps.limit(page_size(paging.limit) + 1))).all()
            rows = {start: UsageRow(at=moment(start * MINUTE_MS)) for start in starts}
            on_page = rest.until(starts[-1] + period.step if starts else rest.start)
            found = await connection.execute(_sums(query, owner_id, on_page))
            totals = await connection.execute(_totals(query, owner_id, on_page))
        for start, kind, name, figure in totals:
            if row := rows.get(start):
                getattr(row, kind)[name] = min(int(figure), MAX_TOTAL)
        for start, limit_id, allowed, denied, units in found:
            if row := rows.get(start):
                row.allowed += int(allowed)
                row.denied += int(denied)
                row.units += int(units)
                if limit_id:
                    row.denied_by[limit_id] = int(denied)
        page = Page(
            *bounded_list(rows.values(), "usage", paging.limit, cursor=_cursor, total_count=total)
        )
        page.body["meta"] |= {
            "from": moment(period.start * MINUTE_MS),
            "to": moment(period.end * MINUTE_MS),
            "pruned": period.is_pruned(now),
        }
        return page


def _rows_in(table: Table, query: UsageQuery, key_owner: str | None, period: Period) -> Subquery:
    """Selects a usage table's rows that count each call in the period once, with their steps."""
    c = table.c
    step, offset = (literal_column(str(n), BigInteger) for n in (period.step, period.offset))
    rows = select(table, (c.minute - (c.minute - offset) % step).label("at"))
    rows = rows.where(c.project_id == query.project_id, c.env == query.env)
    if query.key_id:
        rows = rows.where(is_of_key(table, query.key_id))
    if key_owner:
        rows = rows.where(c.tenant_id.in_([key_owner, ""]))
    if query.tenant_id or not query.key_id:
        rows = rows.where(c.tenant_id == (query.tenant_id or EVERYONE))
    # Unlike conditions joined by OR, each of these is one range of an index.
    parts = (
        rows.where(c.span == span, c.minute >= start, c.minute < end)
        for span, start, end in period.parts()
    )
    return union_all(*parts).subquery()


def _steps(query: UsageQuery, key_owner: str | None, period: Period) -> Select[int]:
    return select(_rows_in(usage_rollups, query, key_owner, period).c.at).distinct()


def _sums(query: UsageQuery, key_owner: str | None, period: Period) -> Select[*tuple[Any, ...]]:
    """Selects each step's calls and units, by the limit that denied them."""
    c = _rows_in(usage_rollups, query, key_owner, period).c
    sums = map(func.sum, (c.allowed, c.denied, c.units))
    return select(c.at, c.denied_by, *sums).group_by(c.at, c.denied_by)


def _totals(
    query: UsageQuery, key_owner: str | None, period: Period
) -> Select[int, str, str, float]:
    """Selects each step's amounts and shadow denials, by kind and name."""
    c = _rows_in(usage_totals, query, key_owner, period).c
    # A sum of doubles is exact up to MAX_TOTAL, and can't overflow past it.
    total = func.sum(cast(c.total, Double))
    return select(c.at, c.kind, c.name, total).group_by(c.at, c.kind, c.name)


def _cursor(row: UsageRow) -> str:
    return write_cursor("usage", milliseconds(row.at) // MINUTE_MS)


async def busiest_tenants(
    connection: AsyncConnection, project_id: str, env: str, now_ms: int, count: int
) -> Sequence[Row[*tuple[Any, ...]]]:
    """Finds the tenants that were busiest in this clock hour and the one before.

    Returns rows of `id, plan, limits, units, denied` for the `count` that were denied most, and for
    the `count` that spent most among tenants with the same limits. A small plan's tenant is thus
    never hidden behind a large plan's. It reads only recent rollups, however long the history is.
    """
    this_hour = now_ms // MINUTE_MS // 60 * 60
    recent = (
        select(_ROLLUP.tenant_id, *(func.sum(_ROLLUP[n]).label(n) for n in ("units", "denied")))
        .where(_ROLLUP.span == 60, _ROLLUP.minute.between(this_hour - 60, this_hour))
        # As an expression, the project can't draw the planner from the index by time.
        .where(_ROLLUP.project_id + "" == project_id, _ROLLUP.env == env)
        .where(_ROLLUP.tenant_id.not_in(["", EVERYONE]))
        .group_by(_ROLLUP.tenant_id + "", _ROLLUP.tenant_id)
        .subquery()
    )
    same_limits, rank = (tenants.c.plan, cast(tenants.c.limits, Text)), func.row_number()
    ranked = (
        select(
            *tenants.c["id", "plan", "limits"],
            *recent.c["units", "denied"],
            rank.over(partition_by=same_limits, order_by=recent.c.units.desc()).label("by_units"),
            rank.over(order_by=recent.c.denied.desc()).label("by_denied"),
        )
        # SQLite stores a UUID without hyphens, and PostgreSQL reads one either way.
        .join_from(recent, tenants, tenants.c.id == cast(func.replace(recent.c[0], "-", ""), Id))
        .subquery()
    )
    leading = or_(ranked.c.by_units <= count, ranked.c.by_denied <= count)
    query = select(*ranked.c["id", "plan", "limits", "units", "denied"]).where(leading)
    return (await connection.execute(query)).all()

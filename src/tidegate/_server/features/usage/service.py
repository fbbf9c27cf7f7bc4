"""Reads usage: over time, and to find a project's busiest tenants."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Double,
    Row,
    Select,
    Table,
    Text,
    cast,
    func,
    literal_column,
    or_,
    select,
)
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.lists import bounded_list, page_size
from tidegate._core.usage import MINUTE_MS
from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.pages import Page, Paging, read_cursor, write_cursor
from tidegate._server.db.schema import Id, milliseconds, moment
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.usage.recorder import UsageRecorder
from tidegate._server.features.usage.shapes import UsageRow
from tidegate._server.features.usage.tables import EVERYONE, is_of_key, usage_rollups, usage_totals
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.web.shared_calls import SharedCalls

_DEFAULT_PERIOD = timedelta(hours=24)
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
        """Returns one row for each step that overlaps the period and had calls, oldest first."""
        step, c = query.step_minutes, usage_rollups.c
        first, last = self._minutes(query)
        after = read_cursor(paging.cursor, "usage", 1)[0] + step if paging.cursor else first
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
            at, where = _step_of(usage_rollups, step), _filters(usage_rollups, query, owner_id)
            where.append(c.minute.between(first, last))
            steps = select(at).where(*where).distinct()
            total = None
            if paging.total_count:
                total = await connection.scalar(select(func.count()).select_from(steps.subquery()))
            next_steps = steps.where(c.minute >= after).order_by(at)
            starts = (await connection.scalars(next_steps.limit(page_size(paging.limit) + 1))).all()
            rows = {start: UsageRow(at=moment(start * MINUTE_MS)) for start in starts}
            on_page = max(first, after), starts[-1] + step - 1 if starts else -1
            sums = select(at, c.denied_by, *map(func.sum, (c.allowed, c.denied, c.units)))
            sums = sums.where(*where, c.minute.between(*on_page)).group_by(at, c.denied_by)
            found = await connection.execute(sums)
            totals = await connection.execute(_totals(query, owner_id, *on_page))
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
        return Page(
            *bounded_list(rows.values(), "usage", paging.limit, cursor=_cursor, total_count=total)
        )

    def _minutes(self, query: UsageQuery) -> tuple[int, int]:
        """Returns the first and last minute of the steps that overlap the period."""
        if query.start and query.end and query.start > query.end:
            raise invalid("from", "must not be after `to`")
        end = query.end or moment(self._clock() + 1)
        first = milliseconds(query.start or end - _DEFAULT_PERIOD) // MINUTE_MS
        last = (milliseconds(end) - 1) // MINUTE_MS
        step = query.step_minutes
        return first - first % step, last - last % step + step - 1


def _step_of(table: Table, step_minutes: int) -> ColumnElement[int]:
    return table.c.minute - table.c.minute % literal_column(str(step_minutes), BigInteger)


def _filters(table: Table, query: UsageQuery, key_owner: str | None) -> list[ColumnElement[bool]]:
    """Returns the conditions on a usage table's rows, apart from their time."""
    c, span = table.c, 1 if query.step_minutes % 60 else 60
    where = [c.project_id == query.project_id, c.env == query.env, c.span == span]
    if query.key_id:
        where.append(is_of_key(table, query.key_id))
    if key_owner:
        where.append(c.tenant_id.in_([key_owner, ""]))
    if query.tenant_id or not query.key_id:
        where.append(c.tenant_id == (query.tenant_id or EVERYONE))
    return where


def _totals(
    query: UsageQuery, key_owner: str | None, first_minute: int, last_minute: int
) -> Select[int, str, str, float]:
    """Selects each step's amounts and shadow denials, by kind and name."""
    c, at = usage_totals.c, _step_of(usage_totals, query.step_minutes)
    # A sum of doubles is exact up to MAX_TOTAL, and can't overflow past it.
    return (
        select(at, c.kind, c.name, func.sum(cast(c.total, Double)))
        .where(*_filters(usage_totals, query, key_owner))
        .where(c.minute.between(first_minute, last_minute))
        .group_by(at, c.kind, c.name)
    )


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

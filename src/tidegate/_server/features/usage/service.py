"""Reads usage: over time, and to find a project's busiest tenants."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Double,
    Row,
    Select,
    Subquery,
    Table,
    Text,
    bindparam,
    cast,
    func,
    literal,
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
from tidegate._server.time_sharing import one_by_one
from tidegate._server.web.shared_calls import SharedCalls

_FLUSH_WAIT_SECONDS = 1.0
_ROWS_PER_STEP = 500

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
                every, values = _prepare(query, owner_id, period)
                total = await connection.scalar(every.count_steps, values)
            statements, values = _prepare(query, owner_id, rest)
            values["most"] = page_size(paging.limit) + 1
            starts = (await connection.scalars(statements.first_steps, values)).all()
            rows = {start: UsageRow(at=moment(start * MINUTE_MS)) for start in starts}
            on_page = rest.until(starts[-1] + period.step if starts else rest.start)
            statements, values = _prepare(query, owner_id, on_page)
            found = await connection.execute(statements.sums, values)
            totals = await connection.execute(statements.totals, values)
        async for start, kind, name, figure in one_by_one(totals, _ROWS_PER_STEP):
            if row := rows.get(start):
                getattr(row, kind)[name] = min(int(figure), MAX_TOTAL)
        async for start, limit_id, allowed, denied, units in one_by_one(found, _ROWS_PER_STEP):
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


class _Statements(NamedTuple):
    """The statements of one shape of report. They are kept, since building them takes 10 ms."""

    count_steps: Select[int]
    first_steps: Select[int]
    sums: Select[*tuple[Any, ...]]
    """Each step's calls and units, by the limit that denied them."""
    totals: Select[int, str, str, float]
    """Each step's amounts and shadow denials, by kind and name."""


def _prepare(
    query: UsageQuery, key_owner: str | None, period: Period
) -> tuple[_Statements, dict[str, Any]]:
    """Returns the statements that read a period, and their parameters."""
    tenant_id = query.tenant_id or (None if query.key_id else EVERYONE)
    filters = {"key": query.key_id, "owner": key_owner, "tenant": tenant_id}
    values: dict[str, Any] = {name: value for name, value in filters.items() if value}
    parts = period.parts()
    statements = _statements(frozenset(values), len(parts), period.step, period.offset)
    for n, (span, start, end) in enumerate(parts):
        values |= {f"span{n}": span, f"start{n}": start, f"end{n}": end}
    return statements, values | {"project": query.project_id, "env": query.env}


@lru_cache(maxsize=64)
def _statements(filters: frozenset[str], parts: int, step: int, offset: int) -> _Statements:
    rollups, totals = (
        _rows_in(table, filters, parts, step, offset).c for table in (usage_rollups, usage_totals)
    )
    steps = select(rollups.at).distinct()
    sums = map(func.sum, (rollups.allowed, rollups.denied, rollups.units))
    # A sum of doubles is exact up to MAX_TOTAL, and can't overflow past it.
    names, total = (totals.at, totals.kind, totals.name), func.sum(cast(totals.total, Double))
    return _Statements(
        select(func.count()).select_from(steps.subquery()),
        steps.order_by("at").limit(bindparam("most")),
        select(rollups.at, rollups.denied_by, *sums).group_by(rollups.at, rollups.denied_by),
        select(*names, total).group_by(*names),
    )


def _rows_in(table: Table, filters: frozenset[str], parts: int, step: int, offset: int) -> Subquery:
    """Selects a usage table's rows that count each call in the period once, with their steps."""
    c = table.c
    length, shift = (literal_column(str(n), BigInteger) for n in (step, offset))
    conditions = {
        "key": is_of_key(table, bindparam("key")),
        "owner": c.tenant_id.in_([bindparam("owner"), literal("")]),
        "tenant": c.tenant_id == bindparam("tenant"),
    }
    rows = select(table, (c.minute - (c.minute - shift) % length).label("at")).where(
        c.project_id == bindparam("project"),
        c.env == bindparam("env"),
        *(conditions[name] for name in sorted(filters)),
    )
    # Unlike conditions joined by OR, each of these is one range of an index.
    ranges = (
        rows.where(
            c.span == bindparam(f"span{n}"),
            c.minute >= bindparam(f"start{n}"),
            c.minute < bindparam(f"end{n}"),
        )
        for n in range(parts)
    )
    return union_all(*ranges).subquery()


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

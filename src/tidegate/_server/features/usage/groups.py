"""Reads usage by tenant, key or route.

Tenants and keys are read a few at a time, in the order of their index, so a page costs about what
it shows. Routes have no index, so each of their pages adds up the project's rows in the range.
"""

from collections.abc import AsyncIterator, Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Select,
    Text,
    bindparam,
    func,
    select,
    tuple_,
)
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.lists import bounded_list, page_size
from tidegate._core.usage import MINUTE_MS
from tidegate._server.db.pages import Page, Paging, read_cursor_as, write_cursor
from tidegate._server.db.schema import moment
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.usage.figures import add_figures, call_sums, named_sum
from tidegate._server.features.usage.periods import Period
from tidegate._server.features.usage.selection import (
    ACTIVE_IDS,
    Shape,
    UsageQuery,
    prepare,
    rows_in,
)
from tidegate._server.features.usage.shapes import GROUPS, GroupBy, UsageRow
from tidegate._server.features.usage.tables import usage_rollups, usage_totals

_HOUR = 60
_ONE_STEP = _HOUR * 2**32
"""A step that holds all of time, so that a group has one row."""

_Place = tuple[str, int]
"""A row's group and step. Only the database compares them, since it has an order of its own."""
_Cursor = tuple[
    str,
    Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]*\Z")],
    Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)],
]
_BEFORE_ALL: _Place = ("", -(2**62))


class GroupedReport:
    """One row for each group and step that had calls, ordered by group and then by time."""

    def __init__(
        self, connection: AsyncConnection, query: UsageQuery, period: Period, group_by: GroupBy
    ) -> None:
        self._connection, self._query, self._group_by = connection, query, group_by
        self._column = GROUPS[group_by].column
        self._period = period if query.step_minutes else period._replace(step=_ONE_STEP, offset=0)

    async def page(self, filters: dict[str, Any], paging: Paging) -> Page:
        """Returns one page. `filters` are those of `rows_in`, for one tenant or key."""
        surface, size, total = f"usage/{self._group_by}", page_size(paging.limit), None
        after = _BEFORE_ALL
        if paging.cursor:
            name, at = read_cursor_as(paging.cursor, surface, _Cursor)
            after = name, at
        if paging.total_count:
            statements, values = self._prepare(filters or {"every_tenant": ""})
            total = await self._connection.scalar(statements.count_places, values)
        rows: dict[_Place, UsageRow] = {}
        async for part in self._parts(filters, after[0], size + 1):
            rows |= await self._read(part, after, size + 1 - len(rows))
            if len(rows) > size:
                break
        body, headers = bounded_list(
            rows, "usage", size, cursor=lambda at: write_cursor(surface, *at), total_count=total
        )
        shown = [rows[place] for place in body["data"]]
        if self._group_by == "tenant":
            await self._add_external_ids(shown)
        return Page(body | {"data": shown}, headers)

    async def _parts(
        self, filters: dict[str, Any], first: str, rows_wanted: int
    ) -> AsyncIterator[dict[str, Any]]:
        """Yields the filters that together cover the groups from `first` on, in order."""
        if filters or self._group_by == "route":
            yield filters or {"every_tenant": ""}
            return
        if self._group_by == "key" and not first:  # The index by key leaves these calls out.
            yield {"every_tenant": "", "no_key": ""}
        period, last = self._period, None
        values: dict[str, Any] = {"project": self._query.project_id, "env": self._query.env}
        values |= {"hour_before": period.start - _HOUR, "end": period.end}
        # It starts with the fewest groups that could fill the page, and doubles from there.
        count = rows_wanted // ((period.end - period.start) // period.step + 1) + 2
        while True:
            asked = values | {"first": first, "most": count}
            found = (await self._connection.scalars(ACTIVE_IDS[self._column], asked)).all()
            if new := [each for each in found if each != last]:
                yield {f"{self._group_by}s": new}
            if len(found) < count:
                return
            first = last = found[-1]
            count = min(2 * count, rows_wanted + 1)

    async def _read(
        self, filters: dict[str, Any], after: _Place, most: int
    ) -> dict[_Place, UsageRow]:
        statements, values = self._prepare(filters)
        values |= {"after_name": after[0], "after_at": after[1], "most": most}
        places = (await self._connection.execute(statements.places, values)).all()
        if not places:
            return {}
        rows = {(name, at): self._new_row(name, at) for name, at in places}
        values |= {"last_name": places[-1][0], "last_at": places[-1][1]}
        sums = await self._connection.execute(statements.sums, values)
        await add_figures(rows, sums, await self._connection.execute(statements.totals, values))
        return rows

    def _prepare(self, filters: dict[str, Any]) -> tuple["_Statements", dict[str, Any]]:
        shape, values = prepare(self._query, filters, self._period)
        return _statements(shape, self._column), values

    def _new_row(self, name: str, at: int) -> UsageRow:
        start = at if self._query.step_minutes else self._period.start
        fields = {"at": moment(start * MINUTE_MS), self._column: name or None}
        return GROUPS[self._group_by].row.model_validate(fields)

    async def _add_external_ids(self, rows: Sequence[Any]) -> None:
        wanted = select(*tenants.c["id", "project_id", "external_id"]).where(
            tenants.c.id.in_({row.tenant_id for row in rows} - {None})
        )
        # Ingest takes any UUID, so it may be that of another project's tenant.
        found = await self._connection.execute(wanted)
        known = {t.id: t.external_id for t in found if t.project_id == self._query.project_id}
        for row in rows:
            row.external_id = known.get(row.tenant_id)


class _Statements(NamedTuple):
    count_places: Select[int]
    places: Select[str, int]
    sums: Select[*tuple[Any, ...]]
    totals: Select[*tuple[Any, ...]]


@lru_cache(maxsize=64)
def _statements(shape: Shape, column: str) -> _Statements:
    def bound(name: str) -> ColumnElement[Any]:
        return tuple_(
            bindparam(f"{name}_name", type_=Text), bindparam(f"{name}_at", type_=BigInteger)
        )

    def compared(name: ColumnElement[str], at: ColumnElement[int]) -> ColumnElement[Any]:
        # As an expression, the name can't draw the planner from seeking each group's range of time.
        return tuple_(name + "", at)

    def on_page(names: Sequence[Any], *figures: Any) -> Select[*tuple[Any, ...]]:
        rows, place = select(*names, *figures).group_by(*names), compared(*names[:2])
        return rows.where(place > bound("after"), place <= bound("last"))

    rollups, totals = (rows_in(table, shape).c for table in (usage_rollups, usage_totals))
    place = rollups[column], rollups.at
    places = select(*place).group_by(*place)
    return _Statements(
        select(func.count()).select_from(places.subquery()),
        places.where(compared(*place) > bound("after")).order_by(*place).limit(bindparam("most")),
        on_page((*place, rollups.denied_by), *call_sums(rollups)),
        on_page((totals[column], totals.at, totals.kind, totals.name), named_sum(totals)),
    )

"""Builds the SQL that finds a report's rows, always through an index."""

from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    CTE,
    BigInteger,
    ColumnElement,
    Select,
    Subquery,
    Table,
    bindparam,
    literal,
    literal_column,
    select,
    union_all,
)
from sqlalchemy.ext.compiler import compiles

from tidegate._server.features.usage.periods import Period
from tidegate._server.features.usage.shapes import GroupBy
from tidegate._server.features.usage.tables import (
    EVERYONE,
    has_key,
    index_by_key,
    is_of_key,
    usage_rollups,
)

_HOUR = 60


class UsageQuery(NamedTuple):
    project_id: str
    env: str = "live"
    tenant_id: str | None = None
    key_id: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    step_minutes: int | None = 60
    """With None, each group has one row for the whole range. An ungrouped report is hourly."""
    group_by: GroupBy | None = None


class Shape(NamedTuple):
    """What a statement's text depends on. Statements are kept, since building them takes 10 ms."""

    filters: frozenset[str]
    parts: int
    step: int
    offset: int


def prepare(
    query: UsageQuery, filters: dict[str, Any], period: Period
) -> tuple[Shape, dict[str, Any]]:
    """Returns the shape of a read of the period, and its parameters.

    `filters` has the value for each condition of `rows_in` that applies.
    """
    values, parts = filters | {"project": query.project_id, "env": query.env}, period.parts()
    for n, (span, start, end) in enumerate(parts):
        values |= {f"span{n}": span, f"start{n}": start, f"end{n}": end}
    return Shape(frozenset(filters), len(parts), period.step, period.offset), values


def rows_in(table: Table, shape: Shape) -> Subquery:
    """Selects a usage table's rows that count each call in the period once, with their steps."""
    c = table.c
    length, shift = (literal_column(str(n), BigInteger) for n in (shape.step, shape.offset))
    conditions = {
        "key": is_of_key(table, bindparam("key")),
        "keys": c.key_id.in_(bindparam("keys", expanding=True)) & has_key(table),
        "no_key": c.key_id == bindparam("no_key"),
        "owner": c.tenant_id.in_([bindparam("owner"), literal("")]),
        "tenant": c.tenant_id == bindparam("tenant"),
        "tenants": c.tenant_id.in_(bindparam("tenants", expanding=True)),
        "every_tenant": c.tenant_id.in_(_EVERY_TENANT),
    }
    rows = select(table, (c.minute - (c.minute - shift) % length).label("at")).where(
        *_in_project(table), *(conditions[name] for name in sorted(shape.filters))
    )
    if "keys" in shape.filters:  # With no statistics, SQLite would read the whole project instead.
        rows = rows.with_hint(table, f"INDEXED BY {index_by_key(table).name}", "sqlite")
    # Unlike conditions joined by OR, each of these is one range of an index.
    ranges = (
        rows.where(
            c.span == bindparam(f"span{n}"),
            c.minute >= bindparam(f"start{n}"),
            c.minute < bindparam(f"end{n}"),
        )
        for n in range(shape.parts)
    )
    return union_all(*ranges).subquery()


@compiles(Table, "sqlite")
def _table_with_hint(table: Table, compiler: Any, **options: Any) -> str:
    """Writes a table with its hint, which SQLAlchemy leaves out on SQLite."""
    hint = (options.pop("fromhints", None) or {}).get(table)
    text: str = compiler.visit_table(table, **options)
    return f"{text} {hint}" if hint else text


def _in_project(table: Table) -> list[ColumnElement[bool]]:
    return [table.c.project_id == bindparam("project"), table.c.env == bindparam("env")]


def _hours_by(column: str) -> Select[Any]:
    """Selects from the hourly rows, which count every call and are kept longest."""
    c = usage_rollups.c
    hours = select(c[column]).where(*_in_project(usage_rollups), c.span == _HOUR).limit(1)
    return hours.where(has_key(usage_rollups)) if column == "key_id" else hours


def _walk(column: str, first: ColumnElement[str]) -> CTE:
    """Lists the column's values in order, with one seek for each, however many rows it has."""
    value = usage_rollups.c[column]
    least = _hours_by(column).order_by(value)
    walk = select(least.where(value >= first).scalar_subquery().label("id")).cte(recursive=True)
    following = least.where(value > walk.c.id).correlate(walk).scalar_subquery()
    return walk.union_all(select(following).select_from(walk).where(walk.c.id.is_not(None)))


def _active(column: str) -> Select[str]:
    c, walk = usage_rollups.c, _walk(column, bindparam("first"))
    in_range = _hours_by(column).where(
        c[column] == walk.c.id, c.minute > bindparam("hour_before"), c.minute < bindparam("end")
    )
    # Unlike EXISTS, this can't become a join, which would lose the walk's order and its early end.
    is_active = in_range.correlate(walk).scalar_subquery().is_not(None)
    return select(walk.c.id).where(walk.c.id != EVERYONE, is_active).limit(bindparam("most"))


_TENANTS = _walk("tenant_id", bindparam("every_tenant"))
_EVERY_TENANT = select(_TENANTS.c.id).where(_TENANTS.c.id != EVERYONE)

ACTIVE_IDS = {column: _active(column) for column in ("tenant_id", "key_id")}
"""Selects `most` ids, from `first` on, that had calls after `hour_before` and before `end`."""

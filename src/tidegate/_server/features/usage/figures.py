"""Adds up the usage tables' figures, and puts them into a report's rows."""

from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import ColumnCollection, ColumnElement, Double, cast, func

from tidegate._core.bounds import MAX_TOTAL
from tidegate._server.features.usage.shapes import UsageRow
from tidegate._server.time_sharing import one_by_one

_ROWS_PER_STEP = 500


def call_sums(rollups: ColumnCollection[str, Any]) -> list[ColumnElement[Any]]:
    return [func.sum(rollups[name]) for name in ("allowed", "denied", "units")]


def named_sum(totals: ColumnCollection[str, Any]) -> ColumnElement[Any]:
    # A sum of doubles is exact up to MAX_TOTAL, and can't overflow past it.
    return func.sum(cast(totals.total, Double))


async def add_figures(
    rows: Mapping[Any, UsageRow], sums: Iterable[Any], totals: Iterable[Any]
) -> None:
    """Adds figures to a report's rows. Each record starts with its row's key in `rows`.

    In `sums` they are followed by the denying limit and `call_sums`, and in `totals` by a kind, a
    name and `named_sum`. None is shown below zero, although one node may store the refund of a
    request before another has stored the request.
    """
    async for *place, kind, name, figure in one_by_one(totals, _ROWS_PER_STEP):
        if row := rows.get(tuple(place)):
            getattr(row, kind)[name] = min(max(int(figure), 0), MAX_TOTAL)
    async for *place, limit_id, allowed, denied, units in one_by_one(sums, _ROWS_PER_STEP):
        if row := rows.get(tuple(place)):
            row.allowed += max(int(allowed), 0)
            row.denied += int(denied)
            row.units += max(int(units), 0)
            if limit_id:
                row.denied_by[limit_id] = int(denied)

"""Computes the usage chart for a template to draw."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import count
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from tidegate._core.usage import MINUTE_MS
from tidegate._server.console.page_context import PageContext
from tidegate._server.db.pages import Paging
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.usage.service import UsageQuery
from tidegate._server.features.usage.shapes import UsageRow


class Period(NamedTuple):
    name: str
    steps: int
    step_minutes: int
    step_name: str
    minutes_between_labels: int


_PeriodId = Literal["15m", "1h", "24h", "7d", "30d"]

PERIODS = {
    "15m": Period("15 minutes", 15, 1, "minute", 5),
    "1h": Period("hour", 60, 1, "minute", 15),
    "24h": Period("24 hours", 24, 60, "hour", 360),
    "7d": Period("7 days", 28, 360, "6 hours", 2 * 1_440),
    "30d": Period("30 days", 30, 1_440, "day", 7 * 1_440),
}
_PERIOD = TypeAdapter[_PeriodId](_PeriodId)
_GRID_STEPS = 4


class Bar(NamedTuple):
    usage: UsageRow
    label: str | None
    allowed: int
    denied: int
    """Always 0 in a chart of a unit, since usage keeps no amounts of refused calls."""


class Chart(NamedTuple):
    period_id: str
    unit: str | None
    """What the bars show. None is calls."""
    limit_id: str | None
    """The limit whose refusals alone the bars show, if one was chosen."""
    bars: list[Bar]
    grid: list[int]
    """The values of the horizontal lines, from 0 to the top."""
    allowed: int
    denied: int
    denied_by: list[tuple[str, int]]
    shadow_denied_by: list[tuple[str, int]]
    amounts: list[tuple[str, int]]

    @property
    def period(self) -> Period:
        return PERIODS[self.period_id]

    @property
    def periods(self) -> list[str]:
        return list(PERIODS)


async def usage_chart(
    ctx: PageContext,
    tenant_id: str | None = None,
    usual_period: _PeriodId = "1h",
    *,
    names_limits: bool = True,
) -> Chart:
    period_id = ctx.query("period", _PERIOD) or usual_period
    period, now = PERIODS[period_id], ctx.services.clock()
    step = timedelta(minutes=period.step_minutes)
    last = moment(now - now % (period.step_minutes * MINUTE_MS))
    starts = [last - step * back for back in reversed(range(period.steps))]
    query = UsageQuery(
        ctx.project.id, ctx.env, tenant_id, None, starts[0], last + step, period.step_minutes
    )
    page = await ctx.services.usage.page(ctx.workspace_id, query, Paging())
    rows: dict[datetime, UsageRow] = {row.at: row for row in page.body["data"]}
    amounts = _largest_first(row.amounts for row in rows.values())
    unit = asked if (asked := ctx.query("unit")) in dict(amounts) else None
    denied_by = _largest_first(row.denied_by for row in rows.values())
    shadows = _largest_first(row.shadow_denied_by for row in rows.values() if names_limits)
    asked = ctx.query("limit") if names_limits and not unit else None
    limit_id = asked if asked in dict(denied_by + shadows) else None
    bars = []
    for at in starts:
        row = rows.get(at) or UsageRow(at=at)
        heights = (row.amounts.get(unit, 0), 0) if unit else (row.allowed, row.denied)
        if limit_id:
            heights = 0, row.denied_by.get(limit_id, 0) + row.shadow_denied_by.get(limit_id, 0)
        bars.append(Bar(row, _label(at, period), *heights))
    return Chart(
        period_id,
        unit,
        limit_id,
        bars,
        _grid(max(bar.allowed + bar.denied for bar in bars)),
        sum(row.allowed for row in rows.values()),
        sum(row.denied for row in rows.values()),
        denied_by,
        shadows,
        amounts,
    )


def _largest_first(figures: Iterable[dict[str, int]]) -> list[tuple[str, int]]:
    return sum(map(Counter, figures), Counter[str]()).most_common()


def _label(at: datetime, period: Period) -> str | None:
    if milliseconds(at) // MINUTE_MS % period.minutes_between_labels:
        return None
    return f"{at:%H:%M}" if period.minutes_between_labels < 1_440 else f"{at.day} {at:%b}"


def _grid(highest: int) -> list[int]:
    """Returns round values for the grid lines, from 0 until they reach `highest`."""
    gaps = (digit * 10**power for power in count() for digit in (1, 2, 3, 5))
    gap = next(gap for gap in gaps if gap * _GRID_STEPS >= highest)
    return list(range(0, max(highest, 1) + gap, gap))

"""Reads usage."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import BigInteger, func, literal_column, select

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.lists import bounded_list, page_size
from tidegate._core.usage import MINUTE_MS
from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.pages import Page, Paging, read_cursor, write_cursor
from tidegate._server.db.schema import milliseconds, moment
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.usage.recorder import UsageRecorder
from tidegate._server.features.usage.shapes import UsageRow
from tidegate._server.features.usage.tables import EVERYONE, usage_rollups
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.web.shared_calls import SharedCalls

_DEFAULT_PERIOD = timedelta(hours=24)
_PATIENCE_FOR_A_FLUSH_SECONDS = 1.0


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

    async def page(self, workspace_id: str, asked: UsageQuery, paging: Paging) -> Page:
        """One row for each step that overlaps the period and had calls, oldest first."""
        step, c = asked.step_minutes, usage_rollups.c
        first, last = self._minutes(asked)
        after = read_cursor(paging.cursor, "usage", 1)[0] + step if paging.cursor else first
        with suppress(TidegateError):  # So that a call verified here a moment ago is included.
            await self._flushes.join("", self._recorder.flush, _PATIENCE_FOR_A_FLUSH_SECONDS)
        async with self._database.read() as connection:
            await find_project(connection, workspace_id, asked.project_id)
            where = [c.project_id == asked.project_id, c.env == asked.env]
            where += [c.span == (1 if step % 60 else 60), c.minute.between(first, last)]
            tenant_id = asked.tenant_id
            if asked.key_id:
                where.append(c.key_id == asked.key_id)
                # Rows are ordered by tenant, so an issued key's are found without a scan.
                owner = select(api_keys.c.tenant_id).filter_by(
                    id=asked.key_id, project_id=asked.project_id
                )
                if not tenant_id and (owner_id := await connection.scalar(owner)):
                    where.append(c.tenant_id.in_([owner_id, ""]))
            if tenant_id or not asked.key_id:
                where.append(c.tenant_id == (tenant_id or EVERYONE))
            at = c.minute - c.minute % literal_column(str(step), BigInteger)
            steps = select(at).where(*where).distinct()
            total = None
            if paging.total_count:
                total = await connection.scalar(select(func.count()).select_from(steps.subquery()))
            next_steps = steps.where(c.minute >= after).order_by(at)
            starts = (await connection.scalars(next_steps.limit(page_size(paging.limit) + 1))).all()
            rows = {start: UsageRow(at=moment(start * MINUTE_MS)) for start in starts}
            sums = select(at, c.denied_by, *map(func.sum, (c.allowed, c.denied, c.units))).where(
                *where, c.minute.between(after, starts[-1] + step - 1 if starts else -1)
            )
            found = await connection.execute(sums.group_by(at, c.denied_by))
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

    def _minutes(self, asked: UsageQuery) -> tuple[int, int]:
        """The first and last minute of the steps that overlap the period."""
        if asked.start and asked.end and asked.start > asked.end:
            raise invalid("from", "must not be after `to`")
        end = asked.end or moment(self._clock() + 1)
        first = milliseconds(asked.start or end - _DEFAULT_PERIOD) // MINUTE_MS
        last = (milliseconds(end) - 1) // MINUTE_MS
        step = asked.step_minutes
        return first - first % step, last - last % step + step - 1


def _cursor(row: UsageRow) -> str:
    return write_cursor("usage", milliseconds(row.at) // MINUTE_MS)

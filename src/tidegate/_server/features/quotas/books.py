"""Reads and writes the books: each quota's use in each period, and the credits that are spent.

Rows are created first and then locked, each in the order of their ids, so no two writers deadlock.
"""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Table, bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.limits import Quota
from tidegate._core.quotas import REQUESTS
from tidegate._server.db.engines import upsert
from tidegate._server.features.quotas.figures import (
    NO_SPENDING,
    NO_USE,
    Figures,
    Sources,
    billed,
    read_sources,
)
from tidegate._server.features.quotas.tables import credit_balances, quota_periods
from tidegate._server.time_sharing import in_steps

ROWS_PER_STEP = 128
_REVIEW_AFTER_MS = 2_000

_UNUSED, _UNSPENT = Sources(NO_USE, NO_USE), Sources(NO_SPENDING, NO_SPENDING)


class Payer(NamedTuple):
    """A tenant in one env."""

    workspace_id: str
    project_id: str
    env: str
    tenant_id: str


class Entry(msgspec.Struct, gc=False):
    """News of one period of a quota or, with no period, of its credits."""

    payer: Payer
    quota: Quota
    period_start: int | None = None
    period_end: int = 0
    generation: int = 0
    reported: Figures | None = None
    observed: Figures | None = None
    ingested: int = 0
    """The part of `reported` that the store surely never saw."""
    largest_size: int = 0
    """The largest quota that the checks in `reported` were charged to."""
    is_running: bool = False
    """Whether `quota` is the one that is in force in this period."""
    sources: Sources = _UNUSED
    """What the books hold, after `post` or `look_up`."""
    notified: int = 0
    """The highest percentage that was announced, or the sum of grants that last ran out."""
    id: bytes = b""

    def __post_init__(self) -> None:
        _, project_id, env, tenant_id = self.payer
        name = f"{project_id} {env} {tenant_id} {self.quota.unit or REQUESTS}"
        if self.period_start is None:
            self.sources = _UNSPENT
        else:
            name += f" {self.quota.period} {self.period_start} {self.generation}"
        self.id = hashlib.blake2b(name.encode(), digest_size=16).digest()


class _Statements:
    def __init__(self, table: Table, *columns: str) -> None:
        self.table, named = table, table.c.id.in_(bindparam("ids", expanding=True))
        self.existing = select(table.c.id).where(named)
        self.read = select(table.c.id, table.c.sources, *table.c[columns]).where(named)
        self.lock = self.read.order_by(table.c.id).with_for_update()
        self.update = table.update().where(table.c.id == bindparam("row"))


_PERIODS = _Statements(quota_periods, "notified_percent", "size")
_BALANCES = _Statements(credit_balances, "exhausted_at")


async def look_up(connection: AsyncConnection, entries: Collection[Entry]) -> None:
    """Fills in a few entries from the books, and changes nothing."""
    for statements, own in _by_table(entries):
        found = await connection.execute(statements.read, {"ids": [each.id for each in own]})
        sources = {row.id: read_sources(row.sources) for row in found}
        for entry in own:
            entry.sources = sources.get(entry.id, entry.sources)


async def post(connection: AsyncConnection, entries: Collection[Entry], now: int) -> None:
    """Adds the entries to the books, and fills them in. Their rows stay locked."""
    for statements, own in _by_table(entries):
        own.sort(key=lambda entry: entry.id)
        async for step in in_steps(own, ROWS_PER_STEP):
            await _create_rows(connection, statements, step, now)
        async for step in in_steps(own, ROWS_PER_STEP):
            await _update_rows(connection, statements, step)


async def note_announced(connection: AsyncConnection, entries: Collection[Entry]) -> None:
    """Stores `notified`, for entries that were posted in this transaction."""
    for statements, own in _by_table(entries):
        column = "notified_percent" if statements is _PERIODS else "exhausted_at"
        await connection.execute(
            statements.update, [{"row": e.id, column: e.notified} for e in own]
        )


def _by_table(entries: Collection[Entry]) -> list[tuple[_Statements, list[Entry]]]:
    periods = [each for each in entries if each.period_start is not None]
    balances = [each for each in entries if each.period_start is None]
    return [pair for pair in ((_PERIODS, periods), (_BALANCES, balances)) if pair[1]]


async def _create_rows(
    connection: AsyncConnection, statements: _Statements, entries: Sequence[Entry], now: int
) -> None:
    if news := {each.id: each for each in entries if each.reported or each.observed}:
        for known in await connection.scalars(statements.existing, {"ids": list(news)}):
            del news[known]
    if news:
        insert = upsert(connection, statements.table).on_conflict_do_nothing()
        await connection.execute(insert, [_new_row(each, now) for each in news.values()])


def _new_row(entry: Entry, now: int) -> dict[str, Any]:
    row = entry.payer._asdict() | {"id": entry.id, "unit": entry.quota.unit or REQUESTS}
    if entry.period_start is None:
        del row["workspace_id"]
        return row | {"sources": _UNSPENT.text(), "exhausted_at": 0}
    return row | {
        "period": entry.quota.period,
        "period_start": entry.period_start,
        "period_end": entry.period_end,
        "generation": entry.generation,
        "size": entry.quota.limit,
        "sources": _UNUSED.text(),
        "review_at": entry.period_end + _REVIEW_AFTER_MS if entry.period_end > now else None,
        **dict.fromkeys(("used", "credits_used", "overage", "notified_percent"), 0),
    }


async def _update_rows(
    connection: AsyncConnection, statements: _Statements, entries: Sequence[Entry]
) -> None:
    found = await connection.execute(statements.lock, {"ids": [each.id for each in entries]})
    rows: dict[bytes, Any] = {row_id: (read_sources(text), *rest) for row_id, text, *rest in found}
    changed: dict[bytes, dict[str, Any]] = {}
    for entry in entries:
        if entry.id not in rows:
            continue
        before, entry.notified, *sizes = rows[entry.id]
        with_ingested = before.with_ingested(entry.ingested) if entry.ingested else before
        entry.sources = with_ingested.updated(entry.reported, entry.observed)
        if entry.largest_size:
            entry.sources = entry.sources.with_included_up_to(entry.largest_size)
        new_sizes = [entry.quota.limit] if sizes and entry.is_running else sizes
        if entry.sources != before or new_sizes != sizes:
            # Two quotas of one unit share a balance, so a row can have a second entry.
            rows[entry.id] = (entry.sources, entry.notified, *new_sizes)
            row = changed[entry.id] = {"row": entry.id, "sources": entry.sources.text()}
            for size in new_sizes:
                row["size"] = size
                row["used"], row["credits_used"], row["overage"] = billed(entry.sources, size)
    if changed:
        await connection.execute(statements.update, list(changed.values()))

"""Reads and writes the books: each quota's use in each period, and the credits that are spent.

A transaction takes periods before balances. Of each, it creates all of its rows and then locks
them, both in the order of their ids, so no two writers deadlock.
"""

from collections.abc import AsyncIterator, Collection, Sequence
from hashlib import blake2b
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Table
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.limits import Quota
from tidegate._core.quotas import REQUESTS
from tidegate._server.db.bulk import insert_rows, read_rows, update_rows
from tidegate._server.features.quotas.figures import (
    NO_USE,
    UNSPENT,
    UNUSED,
    Figures,
    Move,
    Sources,
    billed,
    included_in,
)
from tidegate._server.features.quotas.tables import credit_balances, quota_periods
from tidegate._server.time_sharing import in_steps

ROWS_PER_STEP = 500
_REVIEW_AFTER_MS = 2_000

_OWNER = "id", "project_id", "env", "tenant_id", "unit", "sources"
_BILLED = "used", "credits_used", "overage"
_NEW_PERIOD = (
    *(*_OWNER, "workspace_id", "period", "period_start", "period_end", "generation", "size"),
    *("review_at", "notified_percent", *_BILLED),
)

StoredPeriod = tuple[Sources, int, int]
"""A period's sources, the highest percentage that was announced, and its quota's size."""
StoredBalance = tuple[Sources, int]
"""A balance's sources, and the sum of grants that last ran out."""

_encode = msgspec.json.Encoder().encode
_decode_periods = msgspec.json.Decoder(dict[str, StoredPeriod]).decode
_decode_balances = msgspec.json.Decoder(dict[str, StoredBalance]).decode
_decode_ids = msgspec.json.Decoder(dict[str, tuple[()]]).decode


class Payer(NamedTuple):
    """A tenant in one env."""

    workspace_id: str
    project_id: str
    env: str
    tenant_id: str


class PeriodEntry(msgspec.Struct, gc=False):
    """News of one period of a quota. The fields from `sources` on are filled in from the books."""

    payer: Payer
    quota: Quota
    period_start: int
    period_end: int
    generation: int
    reported: Figures | None = None
    observed: Figures | None = None
    largest_size: int = 0
    """The largest quota that the checks in `reported` were charged to."""
    moves: Sequence[Move] = ()
    ingested: int = 0
    """The part of `reported` that the store surely never saw."""
    is_running: bool = False
    """Whether `quota` is the one that is in force in this period."""
    sources: Sources = UNUSED
    before: Sources = UNUSED
    known: Figures = NO_USE
    notified: int = 0
    """The highest percentage that was announced."""
    id: str = ""

    def __post_init__(self) -> None:
        unit, period = self.quota.unit or REQUESTS, self.quota.period
        self.id = period_id(self.payer, unit, period, self.period_start, self.generation)


class BalanceEntry(msgspec.Struct, gc=False):
    """News of the credits that a tenant has spent of one unit. The books fill in the rest."""

    payer: Payer
    unit: str
    reported: Figures | None = None
    observed: Figures | None = None
    sources: Sources = UNSPENT
    notified: int = 0
    """`credits.exhausted` is sent again only for a sum of grants above this."""
    id: str = ""

    def __post_init__(self) -> None:
        self.id = balance_id(self.payer, self.unit)


def period_id(payer: Payer, unit: str, period: str | None, start: int, generation: int) -> str:
    _, project_id, env, tenant_id = payer
    name = f"{project_id} {env} {tenant_id} {unit} {period} {start} {generation}"
    return blake2b(name.encode(), digest_size=16).hexdigest()


def balance_id(payer: Payer, unit: str) -> str:
    _, project_id, env, tenant_id = payer
    return blake2b(f"{project_id} {env} {tenant_id} {unit}".encode(), digest_size=16).hexdigest()


async def read_periods(
    connection: AsyncConnection, ids: Collection[str], *, lock: bool
) -> dict[str, StoredPeriod]:
    columns = "sources", "notified_percent", "size"
    return _decode_periods(await read_rows(connection, quota_periods, ids, columns, lock=lock))


async def read_balances(
    connection: AsyncConnection, ids: Collection[str], *, lock: bool
) -> dict[str, StoredBalance]:
    columns = "sources", "exhausted_at"
    return _decode_balances(await read_rows(connection, credit_balances, ids, columns, lock=lock))


def period_row(id: str, sources: Sources, known: Figures, size: int) -> tuple[Any, ...]:
    """Returns what `write_periods` takes. `known` is `sources.known()`."""
    return id, _text(sources), size, *billed(sources, known, size)


async def write_periods(connection: AsyncConnection, rows: Sequence[tuple[Any, ...]]) -> None:
    await update_rows(connection, quota_periods, ("id", "sources", "size", *_BILLED), rows)


async def write_balances(connection: AsyncConnection, changed: dict[str, Sources]) -> None:
    rows = [(id, _text(sources)) for id, sources in changed.items()]
    await update_rows(connection, credit_balances, ("id", "sources"), rows)


async def look_up(
    connection: AsyncConnection, periods: Sequence[PeriodEntry], balances: Sequence[BalanceEntry]
) -> None:
    """Fills in the `sources` of a few entries, and changes nothing."""
    rows = await read_periods(connection, _ids(periods), lock=False)
    for period in periods:
        period.sources = rows[period.id][0] if period.id in rows else UNUSED
    spent = await read_balances(connection, _ids(balances), lock=False)
    for balance in balances:
        balance.sources = spent[balance.id][0] if balance.id in spent else UNSPENT


async def post_periods(
    connection: AsyncConnection, entries: Collection[PeriodEntry], now: int
) -> None:
    """Adds the entries to the books, and fills them in. Their rows stay locked."""
    in_order = sorted(entries, key=attrgetter("id"))
    async for missing in _missing(connection, quota_periods, in_order):
        rows = [_new_period(each, now) for each in missing]
        await insert_rows(connection, quota_periods, _NEW_PERIOD, rows)
    async for step in in_steps(in_order, ROWS_PER_STEP):
        stored = await read_periods(connection, _ids(step), lock=True)
        rows = [row for each in step if (row := _posted_period(each, stored.get(each.id)))]
        await write_periods(connection, rows)


async def post_balances(connection: AsyncConnection, entries: Collection[BalanceEntry]) -> None:
    """Does the same for balances. Two quotas of one unit can each have an entry for one row."""
    in_order = sorted(entries, key=attrgetter("id"))
    async for missing in _missing(connection, credit_balances, in_order):
        rows = [(each.id, *each.payer[1:], each.unit, _text(UNSPENT), 0) for each in missing]
        await insert_rows(connection, credit_balances, (*_OWNER, "exhausted_at"), rows)
    async for step in in_steps(in_order, ROWS_PER_STEP):
        stored, changed = await read_balances(connection, _ids(step), lock=True), {}
        for entry in step:
            entry.sources, entry.notified = stored.get(entry.id) or (UNSPENT, 0)
            if entry.reported or entry.observed:
                before = entry.sources
                entry.sources = before.updated(entry.reported, entry.observed)
                if entry.sources != before:
                    stored[entry.id] = entry.sources, entry.notified
                    changed[entry.id] = entry.sources
        await write_balances(connection, changed)


async def store_notified(
    connection: AsyncConnection, periods: Sequence[PeriodEntry], balances: Sequence[BalanceEntry]
) -> None:
    """Stores `notified`, for entries that were posted in this transaction."""
    rows = [(each.id, each.notified) for each in periods]
    await update_rows(connection, quota_periods, ("id", "notified_percent"), rows)
    rows = [(each.id, each.notified) for each in balances]
    await update_rows(connection, credit_balances, ("id", "exhausted_at"), rows)


async def _missing(
    connection: AsyncConnection, table: Table, entries: Sequence[Any]
) -> AsyncIterator[list[Any]]:
    """Yields, in steps, the entries that have news and no row."""
    with_news = [each for each in entries if each.reported or each.observed]
    async for step in in_steps(with_news, ROWS_PER_STEP):
        existing = _decode_ids(await read_rows(connection, table, _ids(step)))
        if missing := [each for each in step if each.id not in existing]:
            yield missing


def _new_period(entry: PeriodEntry, now: int) -> tuple[Any, ...]:
    quota, end = entry.quota, entry.period_end
    owner = entry.id, *entry.payer[1:], quota.unit or REQUESTS, _text(UNUSED), entry.payer[0]
    period = quota.period, entry.period_start, end, entry.generation, quota.limit
    return *owner, *period, end + _REVIEW_AFTER_MS if end > now else None, 0, 0, 0, 0


def _posted_period(entry: PeriodEntry, stored: StoredPeriod | None) -> tuple[Any, ...] | None:
    """Fills in an entry, and returns its row's new values if they differ."""
    if stored is None:
        return None
    before, entry.notified, stored_size = stored
    sources = before.with_ingested(entry.ingested) if entry.ingested else before
    sources = sources.updated(entry.reported, entry.observed)
    for move in entry.moves:
        sources = sources.with_move(move)
    known = sources.known()
    by_checks = min(included_in(known), entry.largest_size)
    sources = sources.with_included(max(by_checks, included_in(entry.observed or NO_USE)))
    entry.before, entry.sources, entry.known = before, sources, known
    size = entry.quota.limit if entry.is_running else stored_size
    if sources == before and size == stored_size:
        return None
    return period_row(entry.id, sources, known, size)


def _ids(entries: Sequence[PeriodEntry] | Sequence[BalanceEntry]) -> list[str]:
    return [each.id for each in entries]


def _text(sources: Sources) -> str:
    return _encode(sources).decode()

"""Sends `quota.threshold` and `credits.exhausted` from the books, so each is sent by one node."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.limits import Quota
from tidegate._core.periods import time_text
from tidegate._core.quotas import Billing
from tidegate._server.db.engines import lock_ledger, upsert
from tidegate._server.features.events.ledger import Event, Ledger, own_event
from tidegate._server.features.events.tables import limit_notices
from tidegate._server.features.quotas.books import BalanceEntry, Payer, PeriodEntry, store_notified
from tidegate._server.features.quotas.bought import read_current
from tidegate._server.features.quotas.figures import USED
from tidegate._server.time_sharing import in_steps, one_by_one

_ANNOUNCED_AFTER_END_MS = 60_000
_KEPT_AFTER_PERIOD_MS = 86_400_000

_Threshold = tuple[PeriodEntry, Quota, int]


async def announce(
    connection: AsyncConnection,
    ledger: Ledger,
    workspace_id: str,
    periods: Sequence[PeriodEntry],
    balances: Sequence[tuple[BalanceEntry, Quota, Billing]],
    now: int,
) -> None:
    """Takes entries that were just posted, each balance with the quota that it extends."""
    recent = now - _ANNOUNCED_AFTER_END_MS
    periods = [
        entry
        for entry in periods
        if entry.period_end > recent
        and due_percents(entry.quota, entry.known[USED], entry.notified)
    ]
    balances = [
        (entry, quota, billing)
        for entry, quota, billing in balances
        if _mark_of(entry, billing.granted_for(quota)) != entry.notified
    ]
    if not (periods or balances):
        return
    payers = [each.payer for each in periods] + [each[0].payer for each in balances]
    current = await read_current(connection, payers)
    thresholds: list[_Threshold] = []
    for entry in periods:
        quota = entry.quota
        if entry.period_end > now and (entry.payer, quota.id) in current:
            quota, _ = current[entry.payer, quota.id]
        for percent in due_percents(quota, entry.known[USED], entry.notified):
            thresholds.append((entry, quota, percent))
            entry.notified = percent
    exhausted, marks = [], {}
    for balance, quota, _ in balances:
        if (found := current.get((balance.payer, quota.id))) and balance.id not in marks:
            mark = _mark_of(balance, found[1].granted.get(balance.unit, 0))
            if mark > balance.notified:
                exhausted.append(balance)
            balance.notified, marks[balance.id] = mark, balance
    await store_notified(connection, periods, [*marks.values()])
    first = await _not_yet_sent(connection, workspace_id, thresholds)
    events = [_threshold_event(*each) async for each in one_by_one(first)]
    async for balance in one_by_one(exhausted):
        events.append(_event("credits.exhausted", balance.payer, balance.unit or None, {}))
    if events:
        await ledger.append(connection, workspace_id, events)


def due_percents(quota: Quota, used: int, notified: int) -> Sequence[int]:
    """Returns the percentages that this use has reached, above the last that was announced."""
    if not quota.notify:
        return ()
    return [n for n in quota.notify if n > notified and used * 100 >= max(n * quota.limit, 1)]


def next_mark(spent: int, granted: int, notified: int) -> int:
    """Returns a balance's next `notified`, which rises if it has just run out."""
    if notified < granted <= spent:
        return spent  # After a correction, a grant that only covers the gap is no new balance.
    return granted if spent < granted < notified else notified


def _mark_of(balance: BalanceEntry, granted: int) -> int:
    return next_mark(balance.sources.known()[0], granted, balance.notified)


async def _not_yet_sent(
    connection: AsyncConnection, workspace_id: str, thresholds: Sequence[_Threshold]
) -> list[_Threshold]:
    """A reset gives a period a new row in the books, so a notice is recorded apart from that."""
    first = []
    names = "project_id", "env", "subject_id", "start_ms", "limit_id"
    insert = upsert(connection, limit_notices).on_conflict_do_nothing()
    async for step in in_steps(thresholds):
        await lock_ledger(connection, workspace_id)
        by_name = {
            (*entry.payer[1:], entry.period_start, f"{quota.id} {percent}%"): (
                entry,
                quota,
                percent,
            )
            for entry, quota, percent in step
        }
        rows = [
            dict(zip(names, name, strict=True), expires_ms=entry.period_end + _KEPT_AFTER_PERIOD_MS)
            for name, (entry, _, _) in by_name.items()
        ]
        found = await connection.execute(insert.returning(*limit_notices.c[names]), rows)
        inserted = set(map(tuple, found))
        first += [threshold for name, threshold in by_name.items() if name in inserted]
    return first


def _threshold_event(entry: PeriodEntry, quota: Quota, percent: int) -> Event:
    data = {
        "period": quota.period,
        "percent": percent,
        "used": entry.known[USED],
        "limit": quota.limit,
        "period_end": time_text(entry.period_end),
    }
    return _event("quota.threshold", entry.payer, quota.unit, data)


def _event(name: str, payer: Payer, unit: str | None, data: dict[str, Any]) -> Event:
    return own_event(name, payer.project_id, payer.tenant_id, payer.env, {"unit": unit} | data)

"""Sends `quota.threshold` and `credits.exhausted` from the books, so each is sent by one node."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.periods import time_text
from tidegate._core.quotas import REQUESTS
from tidegate._server.db.engines import lock_ledger, upsert
from tidegate._server.features.events.ledger import Event, Ledger, own_event
from tidegate._server.features.events.tables import limit_notices
from tidegate._server.features.quotas.books import Entry, note_announced
from tidegate._server.features.tenants.billing import read_billing

_KEPT_AFTER_PERIOD_MS = 86_400_000


async def announce(
    connection: AsyncConnection,
    ledger: Ledger,
    periods: Sequence[Entry],
    balances: Sequence[tuple[Entry, int]],
) -> None:
    """Takes one workspace's entries that were just posted, each balance with its sum of grants."""
    events, announced = [], []
    for entry in periods:
        used, size = entry.sources.known()[0], entry.quota.limit
        due = [n for n in entry.quota.notify if n > entry.notified and used * 100 >= n * size]
        if due and used > 0:
            entry.notified = due[-1]
            announced.append(entry)
            events += [_threshold(entry, n) for n in due if await _is_first(connection, entry, n)]
    for entry, granted in balances:
        spent = entry.sources.known()[0]
        if granted < entry.notified or entry.notified < granted <= spent:
            # The operation may have been made just before a grant or a correction.
            billing = (await read_billing(connection, entry.payer.tenant_id))[entry.payer.env]
            granted = billing.granted.get(entry.quota.unit or REQUESTS, 0)
            if entry.notified < granted <= spent:
                events.append(_event("credits.exhausted", entry, {}))
            if granted <= spent:
                entry.notified = granted
                announced.append(entry)
    await note_announced(connection, announced)
    if events:
        await ledger.append(connection, announced[0].payer.workspace_id, events)


async def _is_first(connection: AsyncConnection, entry: Entry, percent: int) -> bool:
    """A reset gives a period a new row in the books, so the notice is recorded apart from that."""
    await lock_ledger(connection, entry.payer.workspace_id)
    notice = upsert(connection, limit_notices).on_conflict_do_nothing()
    row = {
        "project_id": entry.payer.project_id,
        "env": entry.payer.env,
        "subject_id": entry.payer.tenant_id,
        "start_ms": entry.period_start,
        "limit_id": f"{entry.quota.id} {percent}%",
        "expires_ms": entry.period_end + _KEPT_AFTER_PERIOD_MS,
    }
    inserted = await connection.execute(notice.returning(limit_notices.c.env), row)
    return inserted.first() is not None


def _threshold(entry: Entry, percent: int) -> Event:
    data = {
        "period": entry.quota.period,
        "percent": percent,
        "used": entry.sources.known()[0],
        "limit": entry.quota.limit,
        "period_end": time_text(entry.period_end),
    }
    return _event("quota.threshold", entry, data)


def _event(name: str, entry: Entry, data: dict[str, Any]) -> Event:
    _, project_id, env, tenant_id = entry.payer
    return own_event(name, project_id, tenant_id, env, {"unit": entry.quota.unit} | data)

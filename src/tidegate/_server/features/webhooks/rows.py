"""A registration's row, as changes need it."""

from typing import Any

from sqlalchemy import select

from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.rows import not_found
from tidegate._server.db.schema import milliseconds
from tidegate._server.features.changes.service import Change
from tidegate._server.features.webhooks.tables import webhooks
from tidegate._server.outbound.wakeups import Wakeups

TOPIC = "webhooks"

Row = dict[str, Any]


async def lock_webhook(change: Change, webhook_id: str) -> Row:
    await lock_ledger(change.connection, change.workspace_id)
    query = select(webhooks).filter_by(id=webhook_id, workspace_id=change.workspace_id)
    row = (await change.connection.execute(query.with_for_update())).first()
    if row is None:
        raise not_found("webhook")
    return row._asdict()


async def update_webhook(change: Change, row: Row, values: Row) -> Row:
    await change.connection.execute(webhooks.update().filter_by(id=row["id"]), values)
    return row | values


def starting_afresh(change: Change, row: Row, wakeups: Wakeups) -> Row:
    """The values that end any wait and begin the retry schedule again."""
    wakeups.wake_after_commit(change.connection, TOPIC)
    # Whoever holds the lease reads the row again after its attempt.
    return {"failures": 0} | ({} if row["lease"] else {"due_ms": milliseconds(change.now)})

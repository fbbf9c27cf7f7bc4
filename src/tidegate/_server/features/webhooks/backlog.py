"""Lists, redelivers and skips a webhook's deliveries, and adds a test event to them."""

from typing import Any

from sqlalchemy import select

from tidegate._core.errors import TidegateError, invalid
from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.db.rows import not_found, owned_row
from tidegate._server.db.schema import milliseconds
from tidegate._server.features.changes.service import Actor, Change, Changes
from tidegate._server.features.events.ledger import Ledger, own_event
from tidegate._server.features.webhooks.attempts import read_attempts
from tidegate._server.features.webhooks.fan_out import GROW_BACKLOG
from tidegate._server.features.webhooks.service import (
    Row,
    lock_webhook,
    reset_retries,
    update_webhook,
)
from tidegate._server.features.webhooks.shapes import Delivery, Redelivering, Redelivery, Status
from tidegate._server.features.webhooks.tables import (
    TOPIC,
    deliveries,
    of_event,
    oldest_pending,
    webhooks,
)
from tidegate._server.outbound.wakeups import Wakeups

TEST_EVENT_TYPE = "webhook.test"

_DELIVERIES = select(
    *deliveries.c["sequence", "status", "attempts"],
    of_event("id").label("event_id"),
    of_event("type").label("event_type"),
)


class Backlog:
    def __init__(self, changes: Changes, wakeups: Wakeups) -> None:
        self._changes = changes
        self._wakeups = wakeups

    async def page(
        self,
        workspace_id: str,
        webhook_id: str,
        paging: Paging,
        *,
        status: Status | None = None,
        newest_first: bool = False,
    ) -> Page:
        query = _DELIVERIES.where(deliveries.c.webhook_id == webhook_id)
        order = [deliveries.c.sequence]
        async with self._changes.database.read() as connection:
            row = await owned_row(connection, webhooks, workspace_id, webhook_id, "webhook")
            if status:
                query = query.where(deliveries.c.status == status)
            if status == "pending":
                query = query.where(deliveries.c.sequence >= row.next_sequence)
            return await read_page(
                connection, query, order, "deliveries", paging, _shown, newest_first=newest_first
            )

    async def is_sending(self, workspace_id: str, webhook_id: str) -> bool:
        """Returns whether a worker has an attempt under way, which nothing can call back."""
        async with self._changes.database.read() as connection:
            row = await owned_row(connection, webhooks, workspace_id, webhook_id, "webhook")
        return bool(row.lease and row.due_ms > self._changes.clock())

    async def send_test(self, actor: Actor, webhook_id: str) -> int:
        """Adds a test event to the end of this one webhook's backlog. Returns its sequence."""
        async with self._changes.make(actor) as change:
            connection, row = change.connection, await lock_webhook(change, webhook_id)
            _require_active(row)
            owners = row["project_id"], row["tenant_id"], row["env"]
            event = own_event(TEST_EVENT_TYPE, *owners, {"webhook_id": webhook_id})
            # This ledger has no hooks, so no other webhook or workflow gets the event.
            await Ledger(self._changes.clock).append(connection, actor.workspace_id, [event])
            sequence: int = row["last_sequence"] + 1
            delivery = {"webhook_id": webhook_id, "sequence": sequence, "status": "pending"}
            delivery |= {"workspace_id": actor.workspace_id, "event_position": event.position}
            await connection.execute(deliveries.insert(), delivery)
            grown = {"webhook": webhook_id, "added": 1, "now": milliseconds(change.now)}
            await connection.execute(GROW_BACKLOG, grown)
            self._wakeups.wake_after_commit(connection, TOPIC)
            details = {"sequence": sequence, "event_id": event.id}
            await change.record("webhook.tested", webhook_id, row["project_id"], details)
        return sequence

    async def redeliver(
        self, actor: Actor, webhook_id: str, redelivery: Redelivery
    ) -> Redelivering:
        """Closes the circuit and sends the backlog, with every delivery from `from_sequence` on.

        Pending deliveries before `from_sequence` still go first. Only a skip passes one by.
        """
        async with self._changes.make(actor) as change:
            row = await lock_webhook(change, webhook_id)
            _require_active(row)
            after = reset_retries(change, row, self._wakeups) | {"circuit_opened_at": None}
            if (start := redelivery.from_sequence) is not None:
                if start > row["last_sequence"] + 1:
                    raise invalid("from_sequence", f"the last delivery is {row['last_sequence']}")
                again = deliveries.update().filter_by(webhook_id=webhook_id)
                again = again.where(
                    deliveries.c.sequence >= start, deliveries.c.status != "pending"
                )
                if count := (
                    await change.connection.execute(again, {"status": "pending"})
                ).rowcount:
                    after |= {"pending": row["pending"] + count, "turn": row["turn"] + 1}
                    after["next_sequence"] = min(start, row["next_sequence"])
            row = await update_webhook(change, row, after)
            result = Redelivering(from_sequence=await _head(change, row), pending=row["pending"])
            await change.record("webhook.redelivered", webhook_id, row["project_id"], dict(result))
        return result

    async def skip(self, actor: Actor, webhook_id: str, sequence: int) -> Delivery:
        """Marks a pending delivery as skipped. An open circuit stays open."""
        async with self._changes.make(actor) as change:
            row = await lock_webhook(change, webhook_id)
            if not 1 <= sequence <= row["last_sequence"]:
                raise not_found("delivery")
            this = (deliveries.c.webhook_id == webhook_id) & (deliveries.c.sequence == sequence)
            found = (await change.connection.execute(_DELIVERIES.where(this))).first()
            if found is None:
                raise not_found("delivery")
            if found.status == "delivered":
                raise TidegateError("CONFLICT", f"Delivery {sequence} was already delivered.")
            if found.status == "pending":
                after = {"pending": row["pending"] - 1}
                if sequence == await _head(change, row):
                    after |= reset_retries(change, row, self._wakeups)
                    after |= {"next_sequence": sequence + 1, "turn": row["turn"] + 1}
                skipping = deliveries.update().where(this).values(status="skipped")
                await change.connection.execute(skipping)
                await update_webhook(change, row, after)
                details = {"sequence": sequence, "event_id": found.event_id}
                await change.record("webhook.skipped", webhook_id, row["project_id"], details)
        return _shown(found).model_copy(update={"status": "skipped"})


def _require_active(row: Row) -> None:
    if not row["active"]:
        raise TidegateError("CONFLICT", "The webhook is inactive. Set active to true first.")


async def _head(change: Change, row: Row) -> int | None:
    oldest = select(oldest_pending().scalar_subquery()).where(webhooks.c.id == row["id"])
    head: int | None = await change.connection.scalar(oldest)
    return head


def _shown(row: Any) -> Delivery:
    return Delivery(**row._asdict() | {"attempts": read_attempts(row.attempts)})

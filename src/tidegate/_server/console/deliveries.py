"""Reads a webhook's deliveries for `deliveries.html`, and skips one."""

from typing import Any

from pydantic import TypeAdapter

from tidegate._server.console.page_context import PageContext
from tidegate._server.db.pages import Paging
from tidegate._server.features.webhooks.shapes import Delivery, Status, Webhook

SKIP_NOTICES = {
    "skipped": "The delivery was skipped.",
    "skipped-in-flight": "The delivery was skipped while being sent, so it may still arrive.",
}

_STATUS = TypeAdapter[Status](Status)


async def deliveries_of(ctx: PageContext, webhook: Webhook) -> dict[str, Any]:
    """Returns the values that `deliveries.html` needs."""
    backlog, status = ctx.services.backlog, ctx.query("status", _STATUS)
    page = await backlog.page(
        ctx.workspace_id, webhook.id, ctx.paging(), status=status, newest_first=status != "pending"
    )
    return {
        "webhook": webhook,
        "deliveries": page.body,
        "status": status,
        "head": await _head(ctx, webhook),
        "is_sending": await backlog.is_sending(ctx.workspace_id, webhook.id),
    }


async def skip(ctx: PageContext, webhook: Webhook, sequence: int) -> str:
    """Skips a delivery, and returns the name of the notice that says what came of it."""
    backlog, notice = ctx.services.backlog, "skipped"

    async def note_attempt() -> None:
        nonlocal notice
        head = await _head(ctx, webhook)
        if head and head.sequence == sequence:
            is_sending = await backlog.is_sending(ctx.workspace_id, webhook.id)
            notice = "skipped-in-flight" if is_sending else notice

    await backlog.skip(ctx.actor(note_attempt), webhook.id, sequence)
    return notice


async def _head(ctx: PageContext, webhook: Webhook) -> Delivery | None:
    page = await ctx.services.backlog.page(
        ctx.workspace_id, webhook.id, Paging(1), status="pending"
    )
    return next(iter(page.body["data"]), None)

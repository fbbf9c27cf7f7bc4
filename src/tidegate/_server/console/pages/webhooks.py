"""Serves the pages of webhooks and their deliveries."""

from typing import Annotated

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._server.console.context import Context
from tidegate._server.console.routing import project_router
from tidegate._server.db.pages import Paging
from tidegate._server.features.webhooks.shapes import Circuit, Redelivery, Status, Webhook
from tidegate._server.web.fields import Uuid

_CIRCUIT = TypeAdapter[Circuit](Circuit)
_STATUS = TypeAdapter[Status](Status)

router = project_router("/webhooks")


async def _webhook(ctx: Context, webhook_id: Uuid) -> Webhook:
    webhook = await ctx.services.webhooks.get(ctx.workspace_id, webhook_id)
    ctx.require_own("webhook", webhook.project_id, webhook.env)
    return webhook


_CurrentWebhook = Annotated[Webhook, Depends(_webhook)]


@router.get("")
async def webhooks_page(ctx: Context) -> Response:
    circuit = ctx.query("circuit", _CIRCUIT)
    page = await ctx.services.webhooks.page(
        ctx.workspace_id,
        ctx.paging(),
        project_id=ctx.project.id,
        env=ctx.env,
        circuit=circuit,
    )
    tenants = await ctx.tenants_of(page.body["data"])
    return ctx.render(
        "webhooks.html", "/webhooks", webhooks=page.body, tenants=tenants, circuit=circuit
    )


@router.get("/{webhook_id}")
async def webhook_page(ctx: Context, webhook: _CurrentWebhook) -> Response:
    backlog, status = ctx.services.backlog, ctx.query("status", _STATUS)
    deliveries = await backlog.page(
        ctx.workspace_id,
        webhook.id,
        ctx.paging(),
        status=status,
        newest_first=status != "pending",
    )
    oldest = await backlog.page(ctx.workspace_id, webhook.id, Paging(1), status="pending")
    return ctx.render(
        "webhook.html",
        f"/webhooks/{webhook.id}",
        webhook=webhook,
        tenants=await ctx.tenants_of([webhook]),
        deliveries=deliveries.body,
        head=next(iter(oldest.body["data"]), None),
        status=status,
    )


@router.post("/{webhook_id}/redeliver")
async def redeliver(ctx: Context, webhook: _CurrentWebhook) -> Response:
    with ctx.form.attempt("redeliver"):
        redelivery = ctx.form.body(Redelivery, from_sequence=ctx.form.number("from_sequence"))
        await ctx.services.backlog.redeliver(ctx.session, webhook.id, redelivery)
        return ctx.redirect("redelivering", f"/webhooks/{webhook.id}")
    return await webhook_page(ctx, webhook)


@router.post("/{webhook_id}/deliveries/{sequence}/skip")
async def skip_delivery(ctx: Context, webhook: _CurrentWebhook, sequence: int) -> Response:
    await ctx.services.backlog.skip(ctx.session, webhook.id, sequence)
    return ctx.redirect("skipped", f"/webhooks/{webhook.id}")

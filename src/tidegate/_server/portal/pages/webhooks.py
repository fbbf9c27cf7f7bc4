"""Registers and changes the tenant's webhooks, and shows their deliveries.

A signing secret appears in the response to its form, and nowhere else.
"""

from collections.abc import Callable
from functools import partial

from fastapi import Response

from tidegate._server.console import states
from tidegate._server.console.forms import State
from tidegate._server.features.changes.service import Actor
from tidegate._server.features.webhooks.shapes import Redelivery, Webhook, WebhookEdit
from tidegate._server.portal.context import Context, PortalContext
from tidegate._server.portal.routing import session_router
from tidegate._server.web.fields import Uuid

router = session_router("webhooks")


@router.get("")
async def webhooks_page(ctx: Context) -> Response:
    return ctx.render("webhooks.html", "/webhooks", webhooks=await ctx.scope.webhooks(ctx.paging()))


@router.post("")
async def register_webhook(ctx: Context) -> Response:
    with ctx.form.attempt("new-webhook"):
        url, event_types = ctx.form.text("url"), ctx.form.names("event_types")
        made = await ctx.scope.create_webhook(ctx.actor(), url, event_types)
        return await _page(ctx, made.id, made.secret)
    return await webhooks_page(ctx)


@router.get("/{webhook_id}")
async def webhook_page(ctx: Context, webhook_id: Uuid) -> Response:
    return await _page(ctx, webhook_id)


@router.post("/{webhook_id}/edit")
async def edit_webhook(ctx: Context, webhook_id: Uuid) -> Response:
    form = ctx.form
    with form.attempt("edit"):
        actor = await _actor_on(ctx, webhook_id, states.webhook_details)
        url = states.edited_url(form, await ctx.scope.webhook(webhook_id))
        edit = form.body(WebhookEdit, event_types=form.names("event_types"), **url)
        await ctx.scope.edit_webhook(actor, webhook_id, edit)
        return ctx.back("webhook-saved", f"/webhooks/{webhook_id}")
    return await _page(ctx, webhook_id)


@router.post("/{webhook_id}/pause")
@router.post("/{webhook_id}/resume")
async def pause_or_resume_webhook(ctx: Context, webhook_id: Uuid) -> Response:
    action = ctx.request.url.path.rpartition("/")[2]
    with ctx.form.attempt(action):
        actor = await _actor_on(ctx, webhook_id, states.switch)
        await ctx.scope.edit_webhook(actor, webhook_id, WebhookEdit(active=action == "resume"))
        return ctx.back("webhook-saved", f"/webhooks/{webhook_id}")
    return await _page(ctx, webhook_id)


@router.post("/{webhook_id}/rotate-secret")
async def rotate_secret(ctx: Context, webhook_id: Uuid) -> Response:
    secret = None
    with ctx.form.attempt("rotate-secret"):
        actor = await _actor_on(ctx, webhook_id, states.signing_secret)
        secret = (await ctx.scope.rotate_webhook_secret(actor, webhook_id)).secret
    return await _page(ctx, webhook_id, secret)


@router.post("/{webhook_id}/delete")
async def delete_webhook(ctx: Context, webhook_id: Uuid) -> Response:
    with ctx.form.attempt("delete"):
        actor = await _actor_on(ctx, webhook_id, states.webhook_details)
        await ctx.scope.delete_webhook(actor, webhook_id)
        return ctx.redirect("webhook-deleted", "/webhooks")
    return await _page(ctx, webhook_id)


@router.post("/{webhook_id}/test")
async def send_test_event(ctx: Context, webhook_id: Uuid) -> Response:
    with ctx.form.attempt("test"):
        await ctx.scope.test_webhook(ctx.actor(), webhook_id)
        return ctx.redirect("test-queued", f"/webhooks/{webhook_id}")
    return await _page(ctx, webhook_id)


@router.post("/{webhook_id}/redeliver")
async def redeliver(ctx: Context, webhook_id: Uuid) -> Response:
    with ctx.form.attempt("redeliver"):
        redelivery = ctx.form.body(Redelivery, from_sequence=ctx.form.number("from_sequence"))
        await ctx.scope.redeliver(ctx.actor(), webhook_id, redelivery)
        return ctx.back("redelivered", f"/webhooks/{webhook_id}")
    return await _page(ctx, webhook_id)


@router.post("/{webhook_id}/deliveries/{sequence}/skip")
async def skip_delivery(ctx: Context, webhook_id: Uuid, sequence: int) -> Response:
    with ctx.form.attempt(f"skip-{sequence}"):
        notice = await ctx.scope.skip_delivery(webhook_id, sequence)
        return ctx.back(notice, f"/webhooks/{webhook_id}")
    return await _page(ctx, webhook_id)


async def _actor_on(
    ctx: PortalContext, webhook_id: str, state_of: Callable[[Webhook], State]
) -> Actor:
    return await ctx.actor_on(partial(ctx.scope.webhook, webhook_id), state_of)


async def _page(ctx: PortalContext, webhook_id: str, secret: str | None = None) -> Response:
    values = await ctx.scope.deliveries(webhook_id)
    return ctx.render("webhook.html", f"/webhooks/{webhook_id}", secret=secret, **values)

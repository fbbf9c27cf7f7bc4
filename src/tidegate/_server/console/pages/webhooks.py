"""Serves the pages of webhooks and their deliveries."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Literal

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._server.console import states
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.deliveries import deliveries_of, skip
from tidegate._server.console.forms import State
from tidegate._server.console.names import links_to, told_apart
from tidegate._server.console.routing import project_router
from tidegate._server.console.search import tenant_filter, tenant_in_form
from tidegate._server.features.changes.service import Actor
from tidegate._server.features.webhooks.shapes import NewWebhook, Redelivery, Webhook, WebhookEdit
from tidegate._server.web.fields import Uuid
from tidegate._server.web.routing import also_for

_Circuit = Literal["open", "retrying", "closed"]
_CIRCUIT = TypeAdapter[_Circuit](_Circuit)

router = project_router("/webhooks")


async def _webhook(ctx: Context, webhook_id: Uuid) -> Webhook:
    webhook = await ctx.services.webhooks.get(ctx.workspace_id, webhook_id)
    ctx.require_own("webhook", webhook.project_id, webhook.env)
    return webhook


_CurrentWebhook = Annotated[Webhook, Depends(_webhook)]


@router.get("")
async def webhooks_page(ctx: Context) -> Response:
    circuit, tenant = ctx.query("circuit", _CIRCUIT), await tenant_filter(ctx)
    page, _ = await ctx.services.webhooks.page(
        ctx.workspace_id,
        ctx.paging(),
        project_id=ctx.project.id,
        tenant_id=tenant.id,
        env=ctx.env,
        circuit=None if circuit == "retrying" else circuit,
        only_retrying=circuit == "retrying",
    )
    links = told_apart("webhook", page["data"], ctx.env)
    links |= await links_to(ctx, tenant=(each.tenant_id for each in page["data"]))
    return ctx.render(
        "webhooks.html", "/webhooks", webhooks=page, links=links, circuit=circuit, tenant=tenant
    )


@router.post("")
async def create_webhook(ctx: Context) -> Response:
    form = ctx.form
    async with ctx.attempt("new-webhook"):
        new = form.body(
            NewWebhook,
            "url",
            tenant_id=await tenant_in_form(ctx) if form.text("tenant") else None,
            project_id=ctx.project.id,
            env=ctx.env,
            event_types=form.names("event_types"),
        )
        made = await ctx.services.webhooks.create(ctx.actor(), new)
        return await _page(ctx, made, made.secret)
    return await webhooks_page(ctx)


@router.get("/{webhook_id}")
async def webhook_page(ctx: Context, webhook: _CurrentWebhook) -> Response:
    return await _page(ctx, webhook)


@router.post("/{webhook_id}/edit")
async def edit_webhook(ctx: Context, webhook: _CurrentWebhook) -> Response:
    form = ctx.form
    async with ctx.attempt("edit"):
        actor = await _actor_on(ctx, webhook, states.webhook_details)
        url = states.edited_url(form, await _webhook(ctx, webhook.id))
        edit = form.body(WebhookEdit, event_types=form.names("event_types"), **url)
        await ctx.services.webhooks.update(actor, webhook.id, edit)
        return ctx.back("saved", f"/webhooks/{webhook.id}")
    return await _page(ctx, webhook)


@router.post("/{webhook_id}/pause")
@router.post("/{webhook_id}/resume")
async def pause_or_resume_webhook(ctx: Context, webhook: _CurrentWebhook) -> Response:
    action = ctx.request.url.path.rpartition("/")[2]
    async with ctx.attempt(action):
        actor = await _actor_on(ctx, webhook, states.switch)
        await ctx.services.webhooks.update(
            actor, webhook.id, WebhookEdit(active=action == "resume")
        )
        return ctx.back("saved", f"/webhooks/{webhook.id}")
    return await _page(ctx, webhook)


@router.post("/{webhook_id}/rotate-secret")
async def rotate_secret(ctx: Context, webhook: _CurrentWebhook) -> Response:
    async with ctx.attempt("rotate-secret"):
        actor = await _actor_on(ctx, webhook, states.signing_secret)
        rotated = await ctx.services.webhooks.rotate_secret(actor, webhook.id)
        return await _page(ctx, rotated, rotated.secret)
    return await _page(ctx, webhook)


@router.post("/{webhook_id}/delete")
async def delete_webhook(ctx: Context, webhook: _CurrentWebhook) -> Response:
    async with ctx.attempt("delete"):
        actor = await _actor_on(ctx, webhook, states.webhook_details)
        await ctx.services.webhooks.delete(actor, webhook.id)
        return ctx.redirect("webhook-deleted", "/webhooks")
    return await _page(ctx, webhook)


@router.post("/{webhook_id}/test")
async def send_test_event(ctx: Context, webhook: _CurrentWebhook) -> Response:
    async with ctx.attempt("test"):
        await ctx.services.backlog.send_test(ctx.actor(), webhook.id)
        return ctx.redirect("test-queued", f"/webhooks/{webhook.id}")
    return await _page(ctx, webhook)


@router.post("/{webhook_id}/redeliver")
@also_for("support")
async def redeliver(ctx: Context, webhook: _CurrentWebhook) -> Response:
    async with ctx.attempt("redeliver"):
        redelivery = ctx.form.body(Redelivery, from_sequence=ctx.form.number("from_sequence"))
        await ctx.services.backlog.redeliver(ctx.actor(), webhook.id, redelivery)
        return ctx.back("redelivered", f"/webhooks/{webhook.id}")
    return await _page(ctx, webhook)


@router.post("/{webhook_id}/deliveries/{sequence}/skip")
@also_for("support")
async def skip_delivery(ctx: Context, webhook: _CurrentWebhook, sequence: int) -> Response:
    async with ctx.attempt(f"skip-{sequence}"):
        return ctx.back(await skip(ctx, webhook, sequence), f"/webhooks/{webhook.id}")
    return await _page(ctx, webhook)


def _actor_on(
    ctx: RequestContext, webhook: Webhook, state_of: Callable[[Webhook], State]
) -> Awaitable[Actor]:
    return ctx.actor_on(partial(_webhook, ctx, webhook.id), state_of)


async def _page(ctx: RequestContext, webhook: Webhook, secret: str | None = None) -> Response:
    return ctx.render(
        "webhook.html",
        f"/webhooks/{webhook.id}",
        links=await links_to(ctx, tenant=[webhook.tenant_id]),
        secret=secret,
        **await deliveries_of(ctx, webhook),
    )

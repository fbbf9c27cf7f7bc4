"""Serves the routes for webhooks and deliveries."""

from typing import Literal

from fastapi import APIRouter, Response

from tidegate._core.api_keys import Env
from tidegate._server.features.tenants.scopes import TenantFilter
from tidegate._server.features.webhooks import shapes
from tidegate._server.features.webhooks.backlog import Backlog
from tidegate._server.features.webhooks.service import Webhooks
from tidegate._server.features.webhooks.shapes import Delivery, Webhook, WebhookWithSecret
from tidegate._server.web.fields import Uuid
from tidegate._server.web.lists import ListOf, Paged, list_response
from tidegate._server.web.routing import Authenticated, also_for, api_router


def webhook_routes(webhooks: Webhooks) -> APIRouter:
    router = api_router("Webhooks")

    @router.post("/webhooks", status_code=201)
    async def create_webhook(caller: Authenticated, new: shapes.NewWebhook) -> WebhookWithSecret:
        return await webhooks.create(caller, new)

    @router.get("/webhooks", response_model=ListOf[Webhook])
    async def list_webhooks(
        caller: Authenticated,
        paging: Paged,
        tenant_id: TenantFilter = None,
        project_id: Uuid | None = None,
        env: Env | None = None,
        circuit: shapes.Circuit | None = None,
    ) -> Response:
        page = await webhooks.page(
            caller.workspace_id,
            paging,
            tenant_id=tenant_id,
            project_id=project_id,
            env=env,
            circuit=circuit,
        )
        return list_response(page)

    @router.get("/webhooks/{webhook_id}")
    async def get_webhook(caller: Authenticated, webhook_id: Uuid) -> Webhook:
        return await webhooks.get(caller.workspace_id, webhook_id)

    @router.patch("/webhooks/{webhook_id}")
    async def update_webhook(
        caller: Authenticated, webhook_id: Uuid, edit: shapes.WebhookEdit
    ) -> Webhook:
        """Change a webhook. A new URL gets the backlog. An open circuit needs a redelivery."""
        return await webhooks.update(caller, webhook_id, edit)

    @router.delete("/webhooks/{webhook_id}", status_code=204)
    async def delete_webhook(caller: Authenticated, webhook_id: Uuid) -> None:
        """Delete a webhook, with its deliveries."""
        await webhooks.delete(caller, webhook_id)

    @router.post("/webhooks/{webhook_id}/rotate-secret")
    async def rotate_webhook_secret(caller: Authenticated, webhook_id: Uuid) -> WebhookWithSecret:
        """Make a new signing secret. The old one also signs for 24 hours."""
        return await webhooks.rotate_secret(caller, webhook_id)

    return router


def delivery_routes(backlog: Backlog) -> APIRouter:
    router = api_router("Webhooks")

    @router.get("/webhooks/{webhook_id}/deliveries", response_model=ListOf[Delivery])
    async def list_deliveries(
        caller: Authenticated,
        paging: Paged,
        webhook_id: Uuid,
        status: shapes.Status | None = None,
        order: Literal["oldest", "newest"] = "oldest",
    ) -> Response:
        page = await backlog.page(
            caller.workspace_id, webhook_id, paging, status=status, newest_first=order == "newest"
        )
        return list_response(page)

    @router.post("/webhooks/{webhook_id}/redeliver", status_code=202)
    @also_for("support")
    async def redeliver(
        caller: Authenticated, webhook_id: Uuid, asked: shapes.Redelivery | None = None
    ) -> shapes.Redelivering:
        """Close the circuit and send the backlog, in order."""
        return await backlog.redeliver(caller, webhook_id, asked or shapes.Redelivery())

    @router.post("/webhooks/{webhook_id}/deliveries/{sequence}/skip")
    @also_for("support")
    async def skip_delivery(caller: Authenticated, webhook_id: Uuid, sequence: int) -> Delivery:
        """Step past one pending delivery. An open circuit stays open until a redelivery."""
        return await backlog.skip(caller, webhook_id, sequence)

    return router

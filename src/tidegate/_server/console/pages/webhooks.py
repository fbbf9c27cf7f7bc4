"""Registrations, and the deliveries of each."""

from typing import Annotated

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._server.console.routing import project_router
from tidegate._server.console.visit import Visiting
from tidegate._server.db.pages import Paging
from tidegate._server.features.webhooks.shapes import Circuit, Redelivery, Status, Webhook
from tidegate._server.web.fields import Uuid

_CIRCUIT = TypeAdapter[Circuit](Circuit)
_STATUS = TypeAdapter[Status](Status)

router = project_router("/webhooks")


async def _webhook(visit: Visiting, webhook_id: Uuid) -> Webhook:
    webhook = await visit.services.webhooks.get(visit.workspace_id, webhook_id)
    visit.require_own("webhook", webhook.project_id, webhook.env)
    return webhook


_Viewed = Annotated[Webhook, Depends(_webhook)]


@router.get("")
async def webhooks_page(visit: Visiting) -> Response:
    circuit = visit.asked("circuit", _CIRCUIT)
    page = await visit.services.webhooks.page(
        visit.workspace_id,
        visit.paging(),
        project_id=visit.project.id,
        env=visit.env,
        circuit=circuit,
    )
    tenants = await visit.tenants_of(page.body["data"])
    return visit.show(
        "webhooks.html", "/webhooks", webhooks=page.body, tenants=tenants, circuit=circuit
    )


@router.get("/{webhook_id}")
async def webhook_page(visit: Visiting, webhook: _Viewed) -> Response:
    backlog, status = visit.services.backlog, visit.asked("status", _STATUS)
    deliveries = await backlog.page(
        visit.workspace_id,
        webhook.id,
        visit.paging(),
        status=status,
        newest_first=status != "pending",
    )
    oldest = await backlog.page(visit.workspace_id, webhook.id, Paging(1), status="pending")
    return visit.show(
        "webhook.html",
        f"/webhooks/{webhook.id}",
        webhook=webhook,
        tenants=await visit.tenants_of([webhook]),
        deliveries=deliveries.body,
        head=next(iter(oldest.body["data"]), None),
        status=status,
    )


@router.post("/{webhook_id}/redeliver")
async def redeliver(visit: Visiting, webhook: _Viewed) -> Response:
    with visit.form.attempt("redeliver"):
        asked = visit.form.body(Redelivery, from_sequence=visit.form.number("from_sequence"))
        await visit.services.backlog.redeliver(visit.session, webhook.id, asked)
        return visit.done("redelivering", f"/webhooks/{webhook.id}")
    return await webhook_page(visit, webhook)


@router.post("/{webhook_id}/deliveries/{sequence}/skip")
async def skip_delivery(visit: Visiting, webhook: _Viewed, sequence: int) -> Response:
    await visit.services.backlog.skip(visit.session, webhook.id, sequence)
    return visit.done("skipped", f"/webhooks/{webhook.id}")

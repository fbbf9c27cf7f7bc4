"""Defines `tidegate webhook`."""

import os
from typing import Annotated, Any

import typer

from tidegate._cli.client import Client
from tidegate._cli.options import (
    Env,
    OnlyTenant,
    Project,
    Tenant,
    Yes,
    checked_id,
    confirm,
    present,
    type_list,
)
from tidegate._cli.output import AsJson, show_record, show_table, warn
from tidegate._core.events import type_warnings
from tidegate._core.json_input import raw_json

app = typer.Typer(help="Manage webhooks and their deliveries.", no_args_is_help=True)

_WebhookId = Annotated[str, typer.Argument(help="A webhook's id.")]
_Types = Annotated[
    str | None,
    typer.Option(
        help="The events to send, such as invoice.paid,user.created. Default: all of yours."
    ),
]


def _path(webhook_id: str) -> str:
    return f"/webhooks/{checked_id(webhook_id, 'WEBHOOK_ID')}"


@app.command()
def create(
    tenant: Annotated[str, typer.Argument(help="A tenant's id or external id, or '*' for all.")],
    url: Annotated[str, typer.Argument(help="Where its events are posted.")],
    event_types: _Types = None,
    env: Env = "live",
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Register a URL to receive a tenant's events.

    Its signing secret is shown only now.
    """
    client = Client()
    body = present(url=url, env=env, event_types=type_list(event_types))
    body |= client.owner(None if tenant == "*" else tenant, project)
    _show(client.call("POST", "/webhooks", body), as_json)


@app.command("list")
def list_(
    tenant: OnlyTenant = None,
    circuit: Annotated[
        str | None,
        typer.Option(help="Only those whose circuit is open (stopped) or closed (sending)."),
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """List webhooks."""
    client = Client()
    query = present(circuit=circuit) | client.owner(tenant, project)
    columns = ("id", "env", "active", "circuit", "pending", "tenant_id", "url")
    show_table(client.rows("/webhooks", query), columns, as_json)


@app.command()
def show(webhook_id: _WebhookId, as_json: AsJson = False) -> None:
    """Show one webhook, without its secret."""
    _show(Client().call("GET", _path(webhook_id)), as_json)


@app.command()
def update(
    webhook_id: _WebhookId,
    url: Annotated[str | None, typer.Option(help="Where its events are posted.")] = None,
    event_types: _Types = None,
    active: Annotated[
        bool | None,
        typer.Option("--active/--inactive", help="While inactive, it gets no new events."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change a webhook."""
    body = present(url=url, event_types=type_list(event_types), active=active)
    _show(Client().call("PATCH", _path(webhook_id), body), as_json)


@app.command()
def rotate_secret(webhook_id: _WebhookId, as_json: AsJson = False) -> None:
    """Make a new signing secret.

    The old one also signs for 24 hours.
    """
    show_record(Client().call("POST", f"{_path(webhook_id)}/rotate-secret"), as_json)


@app.command()
def delete(webhook_id: _WebhookId, yes: Yes = False, as_json: AsJson = False) -> None:
    """Delete a webhook, with its deliveries."""
    client = Client()
    webhook = client.call("GET", _path(webhook_id))
    confirm(f"delete the webhook, with {webhook['pending']:,} pending deliveries", yes)
    client.call("DELETE", _path(webhook_id))
    show_record({"deleted": webhook["id"]}, as_json)


@app.command()
def publish(
    tenant: Tenant,
    event_type: Annotated[str, typer.Argument(help="The event's type, such as invoice.paid.")],
    data: Annotated[str, typer.Argument(help="The event's data, as JSON.")] = "{}",
    event_id: Annotated[
        str | None,
        typer.Option("--id", help="Your own id for the event, so that a repeat sends nothing."),
    ] = None,
    env: Env = "live",
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Send an event to a tenant's webhooks."""
    client = Client()
    body = present(tenant_id=client.tenant(tenant, project), type=event_type, env=env, id=event_id)
    body["data"] = raw_json(os.fsencode(data), "DATA")
    show_record(client.call("POST", "/events", body), as_json)


@app.command()
def deliveries(
    webhook_id: _WebhookId,
    status: Annotated[
        str | None, typer.Option(help="Only those that are pending, delivered or skipped.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List a webhook's deliveries, oldest first.

    With --json, each has all of its attempts.
    """
    rows = Client().rows(f"{_path(webhook_id)}/deliveries", present(status=status))
    columns = ("sequence", "event_id", "event_type", "status", "attempts", "last_at", "last_result")
    show_table(rows if as_json else map(_summary, rows), columns, as_json)


@app.command()
def redeliver(
    webhook_id: _WebhookId,
    from_sequence: Annotated[
        int | None,
        typer.Option(help="Also send the delivery with this number, and every later one, again."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Resume a webhook that has stopped after failures.

    This closes its circuit, and sends the pending deliveries in order.
    """
    body = present(from_sequence=from_sequence)
    show_record(Client().call("POST", f"{_path(webhook_id)}/redeliver", body), as_json)


@app.command()
def skip(
    webhook_id: _WebhookId,
    sequence: Annotated[int, typer.Argument(help="The delivery's number.")],
    as_json: AsJson = False,
) -> None:
    """Give up on one pending delivery.

    A webhook that has stopped after failures stays stopped until you redeliver.
    """
    delivery = Client().call("POST", f"{_path(webhook_id)}/deliveries/{sequence}/skip")
    show_record(delivery if as_json else _summary(delivery), as_json)


def _show(webhook: dict[str, Any], as_json: bool) -> None:
    show_record(webhook, as_json)
    warn(type_warnings(webhook["event_types"]))


def _summary(delivery: dict[str, Any]) -> dict[str, Any]:
    last = delivery["attempts"][-1] if delivery["attempts"] else {}
    return delivery | {
        "attempts": len(delivery["attempts"]),
        "last_at": last.get("at"),
        "last_result": last.get("status") or last.get("error"),
    }

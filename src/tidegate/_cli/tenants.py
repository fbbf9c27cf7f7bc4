"""`tidegate tenant`."""

import os
from typing import Annotated
from urllib.parse import quote

import typer

from tidegate._cli.client import Client
from tidegate._cli.options import (
    Limits,
    Name,
    Project,
    Tenant,
    Yes,
    confirm,
    edit,
    limits_given,
    present,
)
from tidegate._cli.output import AsJson, show_record, show_table

app = typer.Typer(help="Manage tenants: your customers.", no_args_is_help=True)

_Plan = Annotated[str | None, typer.Option(help="One of the policy's plans.")]
_ExternalId = Annotated[str | None, typer.Option(help="Your own id for it, unique in the project.")]
_MaxKeys = Annotated[int | None, typer.Option(help="Its own cap on active keys.")]


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="The customer's name.")],
    plan: _Plan = None,
    external_id: _ExternalId = None,
    limits: Limits = None,
    max_keys: _MaxKeys = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Create a tenant."""
    client = Client()
    body = present(name=name, plan=plan, external_id=external_id, limits=limits_given(limits))
    body |= {"project_id": client.project(project), "caps": present(api_keys=max_keys)}
    show_record(client.call("POST", "/tenants", body), as_json)


@app.command("list")
def list_(
    search: Annotated[str | None, typer.Option(help="Part of a name or external id.")] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """List the project's tenants."""
    client = Client()
    rows = client.rows("/tenants", present(project_id=client.project(project), search=search))
    show_table(rows, ("id", "name", "external_id", "plan", "limits", "disabled"), as_json)


@app.command()
def show(tenant: Tenant, project: Project = None, as_json: AsJson = False) -> None:
    """Show one tenant."""
    client = Client()
    show_record(client.call("GET", f"/tenants/{client.tenant(tenant, project)}"), as_json)


@app.command()
def update(
    tenant: Tenant,
    name: Name = None,
    plan: _Plan = None,
    external_id: _ExternalId = None,
    limits: Limits = None,
    max_keys: _MaxKeys = None,
    disabled: Annotated[
        bool | None,
        typer.Option("--disable/--enable", help="Refuse all of its keys, or stop doing so."),
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Change a tenant. An empty value, as in --plan '', clears a field."""
    client = Client()
    path = f"/tenants/{client.tenant(tenant, project)}"
    body = edit(
        name=name,
        plan=plan,
        external_id=external_id,
        limits=limits_given(limits),
        disabled=disabled,
    )
    if max_keys is not None:
        body["caps"] = (client.call("GET", path)["caps"] or {}) | {"api_keys": max_keys}
    show_record(client.call("PATCH", path, body), as_json)


@app.command()
def delete(
    tenant: Tenant, yes: Yes = False, project: Project = None, as_json: AsJson = False
) -> None:
    """Delete a tenant, with its keys, webhooks and workflows."""
    client = Client()
    found = client.call("GET", f"/tenants/{client.tenant(tenant, project)}")
    confirm(f"delete {found['name']!r}, with its keys, webhooks and workflows", yes)
    client.call("DELETE", f"/tenants/{found['id']}")
    show_record({"deleted": found["id"]}, as_json)


@app.command()
def clients(
    tenant: Tenant,
    add: Annotated[
        list[str] | None, typer.Option(help="A client's id. It may be repeated.")
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(help="A client's id. It may be repeated.")
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """List, add or remove the clients that a tenant's partner keys may act for."""
    client = Client()
    path = f"/tenants/{client.tenant(tenant, project)}/clients"
    for method, names in (("PUT", add), ("DELETE", remove)):
        for name in names or ():
            client.call(method, f"{path}/{_segment(name)}")
    show_table(client.rows(path, {}), ("client_id", "created_at"), as_json)


def _segment(name: str) -> str:
    # Unescaped, `..` would be resolved before sending, and name the tenant itself.
    return quote(os.fsencode(name), safe="").replace(".", "%2E")

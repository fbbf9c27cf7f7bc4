"""Defines `tidegate tenant`."""

import os
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any
from urllib.parse import quote

import typer

from tidegate._cli.billing import status
from tidegate._cli.client import Client
from tidegate._cli.options import (
    Env,
    Limits,
    Metadata,
    Name,
    Project,
    Tenant,
    Yes,
    confirm,
    edit,
    limits_given,
    metadata_given,
    present,
)
from tidegate._cli.output import AsJson, show_record, show_table
from tidegate._cli.portal import portal_link
from tidegate._core.errors import invalid

app = typer.Typer(help="Manage tenants: your customers.", no_args_is_help=True)

_Plan = Annotated[str | None, typer.Option(help="One of the policy's plans.")]
_ExternalId = Annotated[str | None, typer.Option(help="Your own id for it, unique in the project.")]
_MaxKeys = Annotated[
    int | None, typer.Option(metavar="N", help="A cap on active keys, in place of the plan's.")
]
_Quotas = Annotated[
    str | None,
    typer.Option(
        metavar="RATES",
        help="Quotas in place of the plan's: '1,000,000/month; 50,000 tokens/day', JSON, "
        "or '[]' for none.",
    ),
]
_BillingAnchor = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="When its billing periods start: a time, or a date for its midnight in UTC.",
    ),
]
_DURATION = re.compile(r"(?i)\s*([0-9]{1,5}(?:\.[0-9]+)?)\s*([a-z]+)\s*")
_TIME_UNITS = ("seconds", "minutes", "hours", "days", "weeks")


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="The customer's name.")],
    plan: _Plan = None,
    external_id: _ExternalId = None,
    limits: Limits = None,
    quotas: _Quotas = None,
    billing_anchor: _BillingAnchor = None,
    max_keys: _MaxKeys = None,
    metadata: Metadata = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Create a tenant."""
    client = Client()
    body = present(name=name, plan=plan, external_id=external_id, limits=limits_given(limits))
    body |= {"project_id": client.project(project), "caps": present(api_keys=max_keys)}
    body |= edit(metadata=metadata_given(metadata)) | _billing(quotas, billing_anchor)
    show_record(client.call("POST", "/tenants", body), as_json)


@app.command("list")
def list_(
    search: Annotated[
        str | None, typer.Option(help="Only tenants with this text in their name or external id.")
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """List the project's tenants."""
    client = Client()
    rows = client.rows("/tenants", present(project_id=client.project(project), search=search))
    show_table(rows, ("id", "name", "external_id", "plan", "limits", "quotas", "disabled"), as_json)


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
    quotas: _Quotas = None,
    billing_anchor: _BillingAnchor = None,
    max_keys: _MaxKeys = None,
    metadata: Metadata = None,
    disabled: Annotated[
        bool | None,
        typer.Option("--disable/--enable", help="Refuse all of its keys, or stop doing so."),
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Change a tenant.

    An empty value, as in --plan '', clears a field.
    """
    client = Client()
    path = f"/tenants/{client.tenant(tenant, project)}"
    body = edit(
        name=name,
        plan=plan,
        external_id=external_id,
        limits=limits_given(limits),
        disabled=disabled,
        metadata=metadata_given(metadata),
    ) | _billing(quotas, billing_anchor)
    if max_keys is not None:
        body["caps"] = (client.call("GET", path)["caps"] or {}) | {"api_keys": max_keys}
    show_record(client.call("PATCH", path, body), as_json)


def _billing(quotas: str | None, anchor: str | None) -> dict[str, Any]:
    if anchor and re.fullmatch(r"\s*[0-9]{4}-[0-9]{2}-[0-9]{2}\s*", anchor):
        anchor = f"{anchor.strip()}T00:00:00Z"
    return edit(quotas=limits_given(quotas, "--quotas"), billing_anchor=anchor)


app.command()(status)
app.command()(portal_link)


@app.command()
def reset(
    tenant: Tenant,
    env: Env = "live",
    quotas: Annotated[
        bool, typer.Option("--quotas", help="Also forget this period's use of its quotas.")
    ] = False,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Forget what a tenant has used of its limits.

    This includes the limits of all of its keys. Usage reports don't change.
    """
    client = Client()
    tenant_id = client.tenant(tenant, project)
    client.call("POST", f"/tenants/{tenant_id}/reset", {"env": env, "quotas": quotas})
    show_record({"reset": tenant_id, "env": env, "quotas": quotas}, as_json)


@app.command()
def boost(
    tenant: Tenant,
    factor: Annotated[int | None, typer.Option(help="What to multiply its limits by.")] = None,
    length: Annotated[
        str | None,
        typer.Option("--for", metavar="LENGTH", help="How long it lasts, such as 30m, 2h or 7d."),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="When it ends, such as 2030-01-31T12:00:00Z.")
    ] = None,
    end: Annotated[bool, typer.Option("--end", help="End its boost now.")] = False,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Multiply a tenant's limits for a time.

    Give --factor with either --for or --until. Quotas are not multiplied.
    """
    if end and present(factor=factor, length=length, until=until):
        raise invalid("--end", "can't go with --factor, --for or --until")
    if not end and (factor is None or (length is None) == (until is None)):
        raise invalid("--factor", "is needed, with either --for or --until; or else pass --end")
    wanted = None if end else {"factor": factor, "until": until or _time_after(length or "")}
    client = Client()
    path = f"/tenants/{client.tenant(tenant, project)}"
    show_record(client.call("PATCH", path, {"boost": wanted}), as_json)


def _time_after(length: str) -> str:
    if found := _DURATION.fullmatch(length):
        word = {"hr": "h", "hrs": "h", "mins": "m", "secs": "s"}.get(found[2].lower(), found[2])
        for unit in _TIME_UNITS:
            if unit.startswith(word.lower()):
                return (datetime.now(UTC) + timedelta(**{unit: float(found[1])})).isoformat()
    raise invalid("--for", "must be a length of time, such as 30m, 2h or 7d")


@app.command()
def delete(
    tenant: Tenant, yes: Yes = False, project: Project = None, as_json: AsJson = False
) -> None:
    """Delete a tenant and everything that it owns.

    Its keys, webhooks and workflows go with it. This can't be undone.
    """
    client = Client()
    found = client.call("GET", f"/tenants/{client.tenant(tenant, project)}")
    confirm(f"delete {found['name']!r}, with its keys, webhooks and workflows", yes)
    client.call("DELETE", f"/tenants/{found['id']}")
    show_record({"deleted": found["id"]}, as_json)


@app.command()
def clients(
    tenant: Tenant,
    add: Annotated[
        list[str] | None,
        typer.Option(metavar="CLIENT", help="The id of a client to add. It may be repeated."),
    ] = None,
    remove: Annotated[
        list[str] | None,
        typer.Option(metavar="CLIENT", help="The id of a client to remove. It may be repeated."),
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Manage whom a tenant's partner keys may act for.

    It lists the tenant's clients, after any --add and --remove.
    """
    client = Client()
    path = f"/tenants/{client.tenant(tenant, project)}/clients"
    for method, names in (("PUT", add), ("DELETE", remove)):
        for name in names or ():
            client.call(method, f"{path}/{_segment(name)}")
    show_table(client.rows(path, {}), ("client_id", "created_at"), as_json)


def _segment(name: str) -> str:
    # Unescaped, `..` would be resolved before sending, and name the tenant itself.
    return quote(os.fsencode(name), safe="").replace(".", "%2E")

"""Defines `tidegate key`."""

import sys
from typing import Annotated, Any

import typer

from tidegate._cli.client import Client
from tidegate._cli.key_cells import read_permissions
from tidegate._cli.key_import import import_keys
from tidegate._cli.options import (
    Env,
    Limits,
    Metadata,
    Name,
    OnlyTenant,
    Project,
    Tenant,
    Yes,
    checked_id,
    confirm,
    edit,
    limits_given,
    metadata_given,
    present,
)
from tidegate._cli.output import AsJson, show_record, show_table
from tidegate._core.errors import invalid

app = typer.Typer(help="Manage tenants' API keys.", no_args_is_help=True)

_KeyId = Annotated[str, typer.Argument(help="A key's id, not its secret.")]
_Expiry = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="When the key expires, such as 2030-01-31T12:00:00Z."),
]
_Permissions = Annotated[
    str | None,
    typer.Option(
        help="What the key may do, such as read,write, or [] for nothing. Default: anything."
    ),
]


def _path(key_id: str) -> str:
    return f"/keys/{checked_id(key_id, 'KEY_ID')}"


def _show_key(record: dict[str, Any], as_json: bool) -> None:
    # A table would show both null and an empty list as nothing, and they are opposites.
    if not (as_json or (held := record.get("permissions"))):
        record["permissions"] = "(unrestricted)" if held is None else "(none)"
    show_record(record, as_json)


def _permissions(text: str | None) -> list[str] | str | None:
    try:
        return text and read_permissions(text)
    except ValueError as problem:
        raise invalid("--permissions", str(problem)) from None


@app.command()
def create(
    tenant: Tenant,
    name: Name = None,
    env: Env = "live",
    partner: Annotated[
        bool, typer.Option("--partner", help="Let the key act for the tenant's clients.")
    ] = False,
    expires_at: _Expiry = None,
    limits: Limits = None,
    permissions: _Permissions = None,
    metadata: Metadata = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Create an API key for a tenant.

    The key is shown only now.
    """
    client = Client()
    body = present(name=name, env=env, expires_at=expires_at, limits=limits_given(limits))
    # An empty value, as from an unset variable, must not make a key that may do anything.
    body |= present(permissions=[] if permissions == "" else _permissions(permissions))
    body |= edit(metadata=metadata_given(metadata))
    body |= {"tenant_id": client.tenant(tenant, project), "kind": "partner" if partner else None}
    _show_key(client.call("POST", "/keys", body), as_json)


app.command("import")(import_keys)


@app.command("list")
def list_(
    tenant: OnlyTenant = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """List the project's keys, or one tenant's."""
    client = Client()
    columns = ("id", "hint", "name", "kind", "status", "expires_at", "last_used_at", "tenant_id")
    show_table(client.rows("/keys", client.owner(tenant, project)), columns, as_json)


@app.command()
def show(key_id: _KeyId, as_json: AsJson = False) -> None:
    """Show one key, without its secret."""
    _show_key(Client().call("GET", _path(key_id)), as_json)


@app.command()
def update(
    key_id: _KeyId,
    name: Name = None,
    expires_at: _Expiry = None,
    limits: Limits = None,
    permissions: _Permissions = None,
    metadata: Metadata = None,
    as_json: AsJson = False,
) -> None:
    """Change a key.

    An empty value, as in --expires-at '', clears a field.
    """
    body = edit(name=name, expires_at=expires_at, limits=limits_given(limits))
    body |= edit(permissions=_permissions(permissions), metadata=metadata_given(metadata))
    _show_key(Client().call("PATCH", _path(key_id), body), as_json)


@app.command()
def rotate(
    key_id: _KeyId,
    grace_seconds: Annotated[int, typer.Option(help="How long the old secret still works.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Give a key a new secret.

    The new secret is shown only now. The key keeps its id and its usage.
    """
    body = {"grace_seconds": grace_seconds}
    _show_key(Client().call("POST", f"{_path(key_id)}/rotate", body), as_json)


@app.command()
def revoke(key_id: _KeyId, yes: Yes = False, as_json: AsJson = False) -> None:
    """Revoke a key. This can't be undone."""
    client = Client()
    key = client.call("GET", _path(key_id))
    confirm(f"revoke {key['hint']} for good", yes)
    client.call("DELETE", _path(key_id))
    _show_key(client.call("GET", _path(key_id)), as_json)


@app.command()
def reset(key_id: _KeyId, as_json: AsJson = False) -> None:
    """Forget what a key has used of its own limits.

    The limits that it shares with its tenant's other keys are left alone.
    """
    client = Client()
    key = client.call("GET", _path(key_id))
    client.call("POST", f"/tenants/{key['tenant_id']}/reset", {"key_id": key["id"]})
    show_record({"reset": key["id"]}, as_json)


@app.command()
def verify(
    key: Annotated[str, typer.Argument(help="The API key, or - to read it from standard input.")],
    cost: Annotated[int, typer.Option(help="What to charge to its limits. 0 only looks.")] = 0,
    amount: Annotated[
        list[str] | None,
        typer.Option(
            metavar="UNIT=N", help="An amount to charge, such as tokens=500. It may be repeated."
        ),
    ] = None,
    client_id: Annotated[
        str | None, typer.Option(help="The client that a partner key acts for.")
    ] = None,
    env: Env = "live",
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Ask whether a key would be let in.

    The exit status is 1 if it would be refused.
    """
    client = Client()
    body = present(key=sys.stdin.read() if key == "-" else key, cost=cost, client_id=client_id)
    body |= {"env": env, "project_id": client.project(project)}
    if amount:
        body["amounts"] = dict(map(_unit_and_amount, amount))
    result = client.call("POST", "/keys/verify", body)
    verdict = result["verdict"] or {}
    if not as_json:
        del result["verdict"]
        result |= {name: verdict.get(name) for name in ("allowed", "denied_by", "retry_after_ms")}
        result["remaining"] = {each["id"]: each["remaining"] for each in verdict.get("limits", ())}
        if skipped := verdict.get("skipped"):
            result["skipped"] = ", ".join(skipped)
    _show_key(result, as_json)
    raise typer.Exit(0 if verdict.get("allowed") else 1)


def _unit_and_amount(text: str) -> tuple[str, int]:
    unit, _, number = text.partition("=")
    try:
        return unit.strip().lower(), int(number.replace(",", ""))
    except ValueError:
        raise invalid(
            "--amount", f"{text!r} must be a unit and an integer, such as tokens=500"
        ) from None

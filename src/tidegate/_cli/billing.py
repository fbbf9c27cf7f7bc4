"""Defines `tidegate tenant status`, `tidegate credits` and `tidegate statements`."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from tidegate._cli.client import Client
from tidegate._cli.options import Env, Project, Tenant, TenantOption, present
from tidegate._cli.output import (
    AsCsv,
    AsJson,
    Format,
    chosen_format,
    show_json,
    show_record,
    show_report,
    warn,
)
from tidegate._core.errors import invalid

credits = typer.Typer(help="Grant and list prepaid credits.", no_args_is_help=True)

_AMOUNT = re.compile(r"\s*[+-]?([0-9]{1,30}|[0-9]{1,3}([,_][0-9]{3}){1,9})\s*")
_STATUS_COLUMNS = (
    "id",
    "limit",
    "used",
    "remaining",
    "credits",
    "overage",
    "period_start",
    "period_end",
)
_GRANT_COLUMNS = ("id", "env", "unit", "amount", "note", "created_at")
_STATEMENT_COLUMNS = (
    "tenant_id",
    "external_id",
    "unit",
    "period_start",
    "period_end",
    "closed",
    "used",
    "included",
    "credits_used",
    "overage",
)
_UNMETERED = "The counter store has failed, so no limits are shown, and quotas may be behind."


def status(
    tenant: Tenant,
    env: Env = "live",
    project: Project = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Show what a tenant has left.

    It lists the tenant's quotas, its credits and the limits that its keys share.
    """
    form, client = chosen_format(as_json, as_csv), Client()
    path = f"/tenants/{client.tenant(tenant, project)}/status"
    found = client.call("GET", path, fields={"env": env})
    if form == "json":
        show_json(found)
    else:
        show_report([*found["quotas"], *map(_like_a_quota, found["limits"])], _STATUS_COLUMNS, form)
    if not found["metered"]:
        warn([_UNMETERED])


def _like_a_quota(limit: dict[str, Any]) -> dict[str, Any]:
    size = limit.get("burst", limit["limit"])
    return limit | {"limit": size, "used": max(size - limit["remaining"], 0)}


# Without this setting, a negative amount would be read as an option.
@credits.command(context_settings={"ignore_unknown_options": True})
def grant(
    tenant: Tenant,
    amount: Annotated[
        str, typer.Argument(help="How many, such as 50,000. A negative amount corrects a grant.")
    ],
    grant_id: Annotated[
        str, typer.Option("--id", help="Your own id for this grant, such as a payment's id.")
    ],
    unit: Annotated[
        str | None, typer.Option(help="What they pay for, such as tokens. Default: requests.")
    ] = None,
    note: Annotated[str | None, typer.Option(help="Why it was granted.")] = None,
    env: Env = "live",
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Give a tenant prepaid credits.

    Credits are spent once the quota is used up. Repeating the command with the same --id adds
    nothing.
    """
    if not _AMOUNT.fullmatch(amount):
        raise invalid("AMOUNT", f"{amount!r} must be a whole number, such as 50000 or -1,000")
    client = Client()
    body = present(id=grant_id, amount=int(amount.replace(",", "")), unit=unit, note=note, env=env)
    path = f"/tenants/{client.tenant(tenant, project)}"
    made = client.call("POST", f"{path}/credits", body)
    show_record(_with_unit(made, chosen_format(as_json, False)), as_json)
    quotas = client.call("GET", f"{path}/status", fields={"env": env})["quotas"]
    if made["amount"] > 0 and all(quota["unit"] != made["unit"] for quota in quotas):
        what = made["unit"] or "requests"
        warn([f"The tenant has no quota on {what}, so nothing spends these credits until it has."])


@credits.command("list")
def list_(
    tenant: Tenant,
    env: Annotated[
        str | None, typer.Option(help="The environment: live or test. Default: both.")
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List a tenant's grants and corrections.

    `tidegate tenant status` shows the balance.
    """
    form, client = chosen_format(as_json, as_csv), Client()
    rows = client.rows(f"/tenants/{client.tenant(tenant, project)}/credits", present(env=env))
    show_report(_with_units(rows, form), _GRANT_COLUMNS, form)


def statements(
    tenant: TenantOption = None,
    env: Env = "live",
    start: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="TIME", help="Only periods that start at this time or date, or later."
        ),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Only periods that start before this time or date."),
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Show what to bill for each period.

    Each row splits a tenant's use of one unit into what its quota included, what credits paid for,
    and overage.
    """
    form, client = chosen_format(as_json, as_csv), Client()
    query = present(project_id=client.project(project), env=env, to=to, **{"from": start})
    if tenant is not None:
        query["tenant_id"] = client.tenant(tenant, query["project_id"])
    show_report(_with_units(client.rows("/statements", query), form), _STATEMENT_COLUMNS, form)


def _with_units(rows: Iterable[dict[str, Any]], form: Format) -> Iterator[dict[str, Any]]:
    return (_with_unit(row, form) for row in rows)


def _with_unit(row: dict[str, Any], form: Format) -> dict[str, Any]:
    """Names the unit `requests` in a table. JSON and CSV stay as the server gives them."""
    return row | {"unit": row["unit"] or "requests"} if form == "table" else row

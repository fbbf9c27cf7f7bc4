"""Defines `tidegate usage` and `tidegate audit`."""

import re
from typing import Annotated, Any

import typer

from tidegate._cli.client import Client
from tidegate._cli.options import Env, Project, TenantOption, present
from tidegate._cli.output import AsCsv, AsJson, chosen_format, show_record, show_report, warn
from tidegate._core.audit_chain import AuditEntry, ChainCheck
from tidegate._core.errors import invalid

audit = typer.Typer(help="Check the workspace's audit log.", no_args_is_help=True)

_USAGE_COLUMNS = ("at", "allowed", "denied", "units", "denied_by", "amounts", "shadow_denied_by")
_GROUP_COLUMNS: dict[str | None, tuple[str, ...]] = {
    "tenant": ("tenant_id", "external_id"),
    "key": ("key_id",),
    "route": ("route",),
}
_PRUNED = (
    "Some figures for this range are no longer kept, so the report may be short. Whole hours in "
    "UTC are kept for longer than minutes."
)


def usage(
    tenant: TenantOption = None,
    key_id: Annotated[str | None, typer.Option(help="Only this key's calls.")] = None,
    env: Env = "live",
    start: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="TIME",
            help="The start: a time, or a date for its midnight in UTC. Default: 24 hours ago.",
        ),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="The end, which is not included, such as 2030-02-01 or 2030-01-31T12:00:00Z.",
        ),
    ] = None,
    step: Annotated[
        str | None,
        typer.Option(
            help="The time that each row covers, such as minute, 6h or day. "
            "Default: hour, or the whole range with --group-by."
        ),
    ] = None,
    group_by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Show a row for each tenant, key or route.")
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Show how many calls were allowed and denied."""
    form, client = chosen_format(as_json, as_csv), Client()
    query = present(key_id=key_id, env=env, to=to, step=step, group_by=group_by, **{"from": start})
    query["project_id"] = client.project(project)
    if tenant is not None:
        query["tenant_id"] = client.tenant(tenant, query["project_id"])
    columns = (*_GROUP_COLUMNS.get(group_by, ()), *_USAGE_COLUMNS)
    meta: dict[str, Any] = {}
    show_report(client.rows("/usage", query, meta), columns, form)
    if meta.get("pruned"):
        warn([_PRUNED])


@audit.command()
def verify(
    head: Annotated[
        str | None,
        typer.Option(
            metavar="HASH",
            help="The head that an earlier run printed. "
            "With it, entries removed from the end are found too.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check that the audit log has not been altered.

    It fetches every entry and recomputes the chain of hashes here. The exit status is 1 if the
    chain is broken.
    """
    if head is not None:
        head = head.strip().lower()
        # Empty, as from an unset variable, it would pass any chain. Mistyped, it would fail any.
        if not re.fullmatch("[0-9a-f]{64}", head):
            raise invalid("--head", "must be 64 hex digits, as an earlier run printed them")
    check = ChainCheck(head)
    for row in Client().rows("/audit", {}):
        check.add(AuditEntry(*(row[name] for name in AuditEntry.__struct_fields__)))
    result = check.result()
    show_record(result, as_json)
    raise typer.Exit(0 if result["ok"] else 1)

"""Defines `tidegate workflow`."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from tidegate._cli.client import Client
from tidegate._cli.options import (
    Env,
    Name,
    OnlyTenant,
    Project,
    Tenant,
    Yes,
    checked_id,
    confirm,
    edit,
    present,
    type_list,
)
from tidegate._cli.output import AsJson, show_record, show_table, warn
from tidegate._core.events import type_warnings

app = typer.Typer(help="Manage tenants' workflows.", no_args_is_help=True)

WorkflowId = Annotated[str, typer.Argument(help="A workflow's id.")]
_Schedule = Annotated[
    str | None,
    typer.Option(help="When to run it, as a cron expression such as '30 9 * * MON-FRI'."),
]
_Zone = Annotated[str | None, typer.Option(help="The schedule's time zone, such as Europe/Berlin.")]
_Types = Annotated[
    str | None, typer.Option(help="The events that start it, such as invoice.paid,user.created.")
]
_OnLimit = Annotated[
    str | None,
    typer.Option(
        metavar="ACTION", help="What to do with a run over the tenant's budget: reject or defer."
    ),
]

# The first three fields of a schedule: what each counts, within what, and how many values it has.
_STEPPED_FIELDS = (("minutes", "hour", 60), ("hours", "day", 24), ("days", "month", 31))


def workflow_path(workflow_id: str) -> str:
    return f"/workflows/{checked_id(workflow_id, 'WORKFLOW_ID')}"


@app.command()
def create(
    tenant: Tenant,
    name: Annotated[str, typer.Argument(help="A name to show in lists and in the console.")],
    url: Annotated[str, typer.Argument(help="Where its runs are posted.")],
    mode: Annotated[
        str, typer.Option(help="Whether a caller waits for the run (sync) or not (async).")
    ] = "async",
    schedule: _Schedule = None,
    timezone: _Zone = None,
    event_types: _Types = None,
    on_limit: _OnLimit = None,
    env: Env = "live",
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Create a workflow for a tenant.

    Its signing secret, and the token in the URL that starts its runs, are shown only now.
    """
    client = Client()
    body = present(name=name, url=url, mode=mode, env=env, schedule=schedule, timezone=timezone)
    body |= present(event_types=type_list(event_types), on_limit=on_limit)
    body["tenant_id"] = client.tenant(tenant, project)
    _show(client.call("POST", "/workflows", body), as_json)


@app.command("list")
def list_(tenant: OnlyTenant = None, project: Project = None, as_json: AsJson = False) -> None:
    """List workflows."""
    client = Client()
    columns = ("id", "name", "mode", "env", "on_limit", "schedule", "next_run_at", "tenant_id")
    show_table(client.rows("/workflows", client.owner(tenant, project)), columns, as_json)


@app.command()
def show(workflow_id: WorkflowId, as_json: AsJson = False) -> None:
    """Show one workflow, without its secrets."""
    _show(Client().call("GET", workflow_path(workflow_id)), as_json)


@app.command()
def update(
    workflow_id: WorkflowId,
    name: Name = None,
    url: Annotated[str | None, typer.Option(help="Where its runs are posted.")] = None,
    mode: Annotated[
        str | None,
        typer.Option(help="The mode, sync or async. Each has its own URL for starting runs."),
    ] = None,
    schedule: _Schedule = None,
    timezone: _Zone = None,
    event_types: _Types = None,
    on_limit: _OnLimit = None,
    as_json: AsJson = False,
) -> None:
    """Change a workflow.

    An empty value, as in --schedule '', clears a field.
    """
    body = edit(name=name, url=url, schedule=schedule, timezone=timezone, on_limit=on_limit)
    body |= present(mode=mode, event_types=type_list(event_types))
    _show(Client().call("PATCH", workflow_path(workflow_id), body), as_json)


@app.command()
def rotate_token(workflow_id: WorkflowId, as_json: AsJson = False) -> None:
    """Replace the URL that starts a workflow's runs.

    The old URL stops working at once.
    """
    show_record(Client().call("POST", f"{workflow_path(workflow_id)}/rotate-token"), as_json)


@app.command()
def rotate_secret(workflow_id: WorkflowId, as_json: AsJson = False) -> None:
    """Make a new signing secret.

    The old one also signs for 24 hours.
    """
    show_record(Client().call("POST", f"{workflow_path(workflow_id)}/rotate-secret"), as_json)


@app.command()
def delete(workflow_id: WorkflowId, yes: Yes = False, as_json: AsJson = False) -> None:
    """Delete a workflow, with its runs."""
    client = Client()
    workflow = client.call("GET", workflow_path(workflow_id))
    confirm(f"delete {workflow['name']!r} and all its runs", yes)
    client.call("DELETE", workflow_path(workflow_id))
    show_record({"deleted": workflow["id"]}, as_json)


def _show(workflow: dict[str, Any], as_json: bool) -> None:
    show_record(workflow, as_json)
    warn([*type_warnings(workflow["event_types"]), *_step_warnings(workflow["schedule"] or "")])


def _step_warnings(schedule: str) -> Iterator[str]:
    """Warns of a step such as `*/90` minutes, which cron accepts but can't count up to."""
    for field, (unit, whole, size) in zip(schedule.split(), _STEPPED_FIELDS, strict=False):
        if (step := re.search("/([0-9]+)", field)) and int(step[1]) > size:
            yield (
                f"{field} does not mean every {step[1]} {unit}. A step starts again each {whole}, "
                f"so this matches once in each {whole}."
            )

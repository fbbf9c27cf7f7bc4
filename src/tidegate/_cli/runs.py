"""Defines `tidegate run`."""

import os
from typing import Annotated

import typer

from tidegate._cli.client import JSON_BODY, Client
from tidegate._cli.options import OnlyTenant, Project, checked_id, present
from tidegate._cli.output import AsJson, show_record, show_table
from tidegate._cli.workflows import WorkflowId, workflow_path
from tidegate._core.json_input import raw_json

app = typer.Typer(help="List, start and retry the runs of workflows.", no_args_is_help=True)
_RunId = Annotated[str, typer.Argument(help="A run's id.")]


@app.command("list")
def list_runs(
    tenant: OnlyTenant = None,
    workflow: Annotated[
        str | None, typer.Option(help="Only the runs of the workflow with this id.")
    ] = None,
    status: Annotated[
        str | None, typer.Option(help="Only runs that are queued, running, succeeded or failed.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(help="Only runs from this source: webhook, manual, schedule or event."),
    ] = None,
    limit: Annotated[
        int, typer.Option(min=0, max=500, help="How many runs to list. 0 lists them all.")
    ] = 50,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    client = Client()
    query = present(status=status, source=source, workflow_id=workflow)
    if tenant is not None or workflow is None:
        query |= client.owner(tenant, project)
    page = client.call("GET", "/runs", fields=query | {"limit": str(limit or 1)})
    columns = ("id", "created_at", "workflow_name", "tenant_name", "source", "status", "reason")
    show_table(page["data"] if limit else client.rows("/runs", query), columns, as_json)
    if limit and page["meta"]["hasMore"]:
        typer.echo(f"These are the newest {limit}. --limit 0 lists them all.", err=True)
    if unrecorded := page["meta"]["unrecordedRefusals"]:
        typer.echo(f"{unrecorded:,} more runs were refused, and only counted.", err=True)


@app.command("show")
def show_run(run_id: _RunId, as_json: AsJson = False) -> None:
    """Show one run, with its input and output."""
    run = Client().call("GET", f"/runs/{checked_id(run_id, 'RUN_ID')}")
    results = (str(each["status"] or each["error"]) for each in run["attempts"])
    show_record(run if as_json else run | {"attempts": "; ".join(results) or None}, as_json)


@app.command()
def start(
    workflow_id: WorkflowId,
    input: Annotated[str, typer.Argument(help="The run's input, as JSON.")] = "{}",
    as_json: AsJson = False,
) -> None:
    """Start a run by hand.

    It counts against the tenant's budget of async runs.
    """
    body = os.fsencode(input)
    raw_json(body, "INPUT")
    started = Client().call(
        "POST", f"{workflow_path(workflow_id)}/runs", body=body, headers=JSON_BODY
    )
    show_record(started, as_json)


@app.command()
def retry(run_id: _RunId, as_json: AsJson = False) -> None:
    """Queue a failed run again, under the same id."""
    show_record(Client().call("POST", f"/runs/{checked_id(run_id, 'RUN_ID')}/retry"), as_json)

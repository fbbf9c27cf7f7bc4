"""The tree of commands."""

import typer

from tidegate._cli import (
    database,
    demo,
    keys,
    move,
    outbox,
    policy,
    reports,
    serve,
    tenants,
    webhooks,
    workflows,
)

app = typer.Typer(
    help="The limits layer for multi-tenant APIs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(demo.demo)
app.command()(database.migrate)
app.command()(move.move_to_postgres)
app.add_typer(database.workspace, name="workspace")
app.add_typer(policy.app, name="policy")
app.add_typer(tenants.app, name="tenant")
app.add_typer(keys.app, name="key")
app.command()(reports.usage)
app.add_typer(reports.audit, name="audit")
app.add_typer(webhooks.app, name="webhook")
app.add_typer(workflows.app, name="workflow")
app.add_typer(workflows.runs, name="run")
app.add_typer(outbox.app, name="outbox")

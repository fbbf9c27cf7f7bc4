"""The tree of commands."""

from pkgutil import resolve_name

import typer

_COMMANDS = {
    "serve": "serve:serve",
    "demo": "demo:demo",
    "migrate": "database:migrate",
    "move-to-postgres": "database:move_to_postgres",
    "usage": "reports:usage",
    "statements": "billing:statements",
    "workspace": "database:workspace",
    "policy": "policy:app",
    "tenant": "tenants:app",
    "key": "keys:app",
    "credits": "billing:credits",
    "audit": "reports:audit",
    "webhook": "webhooks:app",
    "workflow": "workflows:app",
    "run": "workflows:runs",
    "outbox": "outbox:app",
}


def command_line(first_word: str = "") -> typer.Typer:
    """Only the command that is named, if any is: importing the server takes seconds."""
    app = typer.Typer(
        help="The limits layer for multi-tenant APIs.",
        callback=lambda: None,  # Without one, a lone command would lose its name.
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        command = resolve_name(f"{__package__}.{_COMMANDS[name]}")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app

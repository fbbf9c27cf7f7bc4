"""Builds the tree of commands."""

from pkgutil import resolve_name
from typing import Any

import typer
from typer.core import TyperGroup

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
    "run": "runs:app",
    "outbox": "outbox:app",
}

_HELP = """The limits layer for multi-tenant APIs.

Start with `tidegate demo` to look around, or `tidegate serve` to run a server.

Most other commands call that server. They need its secret key in TIDEGATE_SECRET_KEY, and its
address in TIDEGATE_URL unless that is http://127.0.0.1:8470.
"""


class _RootGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _name_values(self)


def _name_values(command: Any) -> None:
    """Makes help show `--plan PLAN` and `TENANT`, where Typer would show a Python type."""
    for each in command.params:
        if each.param_type_name == "option" and not each.is_flag:
            each.metavar = each.metavar or each.opts[0].rpartition("-")[2].upper()
        elif each.param_type_name == "argument":
            each.metavar = each.metavar or each.name.upper()
            each.display_type_rich = lambda ctx: None
    for inner in getattr(command, "commands", {}).values():
        _name_values(inner)


def command_line(first_word: str = "") -> typer.Typer:
    """Builds the commands, or only the one that is named, since importing the server is slow."""
    app = typer.Typer(
        cls=_RootGroup,
        help=_HELP,
        rich_markup_mode=None,  # Typer's rich help shows every flag as if it took a value.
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

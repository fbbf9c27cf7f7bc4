"""Defines the options that several commands share, and turns their values into fields."""

import os
import sys
from typing import Annotated, Any

import typer

from tidegate._cli.output import warn
from tidegate._core.errors import invalid
from tidegate._core.json_input import parse_json
from tidegate._core.rates import rate_warning
from tidegate._core.subjects import is_uuid


def _warn_of_rates(text: str | None) -> str | None:
    if text and (warning := rate_warning(text)):
        warn([warning])
    return text


Project = Annotated[
    str | None,
    typer.Option(
        envvar="TIDEGATE_PROJECT_ID",
        help="The project's id. It is needed only if you have several.",
    ),
]
Tenant = Annotated[str, typer.Argument(help="A tenant's id or external id.")]
OnlyTenant = Annotated[str | None, typer.Argument(help="Only this tenant: an id or external id.")]
Env = Annotated[str, typer.Option(help="The environment: live or test.")]
Name = Annotated[str | None, typer.Option(help="A name to show in lists and in the console.")]
Limits = Annotated[
    str | None,
    typer.Option(
        metavar="RATES",
        help="Limits in place of the plan's: '10/second; 500/hour', 'unlimited', or JSON.",
        callback=_warn_of_rates,
    ),
]
TenantOption = Annotated[str | None, typer.Option(help="Only this tenant: an id or external id.")]
Metadata = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="A JSON object of your own, which handlers can read."),
]
Yes = Annotated[
    bool, typer.Option("--yes", help="Don't ask for confirmation. A script needs this.")
]


def checked_id(text: str, place: str) -> str:
    if not is_uuid(text.strip()):
        raise invalid(place, "must be a UUID, with hyphens")
    return text.strip()


def present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def edit(**fields: Any) -> dict[str, Any]:
    """Builds a PATCH body, in which an absent option changes nothing and an empty one clears."""
    return {name: None if value == "" else value for name, value in present(**fields).items()}


def limits_given(text: str | None, option: str = "--limits") -> Any:
    """Reads an option that holds rates, or JSON for what a rate can't express."""
    is_json = text is not None and text.lstrip().startswith(("[", "{"))
    return parse_json(os.fsencode(text or ""), option) if is_json else text


def metadata_given(text: str | None) -> Any:
    return text and parse_json(os.fsencode(text), "--metadata")


def type_list(types: str | None) -> list[str] | None:
    return None if types is None else types.replace(",", " ").split()


def confirm(action: str, yes: bool) -> None:
    """Asks before an action that can't be undone, such as `revoke the key`, unless `yes` is set.

    A pipe is never read, since it may never answer.
    """
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise invalid("--yes", f"is needed to {action}, since there is no terminal to ask on")
    typer.confirm(f"Really {action}?", abort=True, err=True)

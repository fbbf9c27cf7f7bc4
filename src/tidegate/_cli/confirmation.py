"""Asking before a command does what can't be undone."""

import sys
from typing import Annotated

import typer

from tidegate._core.errors import invalid

Yes = Annotated[bool, typer.Option("--yes", help="Don't ask first. A script needs this.")]


def confirm(action: str, yes: bool) -> None:
    """`action` is such as `revoke the key`. A pipe is never read, since it may never answer."""
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise invalid("--yes", f"is needed to {action}, since there is no terminal to ask on")
    typer.confirm(f"Really {action}?", abort=True, err=True)

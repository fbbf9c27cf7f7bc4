"""`tidegate move-to-postgres`."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from sqlalchemy.exc import DBAPIError

import tidegate._server.app  # noqa: F401  (it imports every feature's tables)
from tidegate._cli.output import AsJson, progress, show_table
from tidegate._core.errors import TidegateError, invalid
from tidegate._server.db import move
from tidegate._server.db.urls import check_database_url, sqlite_path
from tidegate._server.settings import load_settings


def move_to_postgres(
    url: Annotated[str, typer.Argument(help="The postgresql:// URL of an empty database.")],
    as_json: AsJson = False,
) -> None:
    """Copy everything from this deployment's SQLite database. Stop the server first."""
    try:
        if sqlite_path(check_database_url(url)):
            raise ValueError("must start with postgresql://")
    except ValueError as problem:
        raise invalid("url", str(problem)) from None
    source = sqlite_path(load_settings().database)
    if source is None:
        raise invalid("TIDEGATE_DATABASE_URL", "must be unset, or name the SQLite file to move")
    counts = _move(source, url)
    rows = [{"table": table, "rows": count} for table, count in counts.items()]
    show_table(rows, ["table", "rows"], as_json)
    if not as_json:
        print("\nDone. Set TIDEGATE_DATABASE_URL to that URL, and start the server.")


def _move(source: Path, url: str) -> dict[str, int]:
    try:
        return asyncio.run(move.move_to_postgres(source, url, partial(progress, "rows", at_once=0)))
    except (DBAPIError, ValueError) as error:  # The driver's, for options that it can't parse.
        raise _failure("CONFLICT", error) from None
    except TidegateError as error:
        if error.__cause__ is None:
            raise
        # With its cause, it would come with advice about the source's settings.
        raise _failure(error.code, error.__cause__) from None


def _failure(code: str, error: BaseException) -> TidegateError:
    cause = getattr(error, "orig", error)
    return TidegateError(
        code,
        f"The move failed: {str(cause) or type(cause).__name__}. "
        "The URL must name an empty database, and a user who may create tables in it.",
    )

"""Defines the commands that work on the database directly, not through a server."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from pydantic import TypeAdapter
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection

import tidegate._server.app  # noqa: F401  (it imports every feature's tables)
from tidegate._cli.output import AsJson, progress, show_record, show_table
from tidegate._core.errors import TidegateError, invalid
from tidegate._counters.clock import now_ms
from tidegate._server.db import migrate as schema
from tidegate._server.db import move
from tidegate._server.db.database import Database
from tidegate._server.db.urls import check_database_url, sqlite_path
from tidegate._server.features.changes.service import CommandLine, begin_change
from tidegate._server.features.workspaces.secret_keys import NewSecretKey, add_secret_key
from tidegate._server.features.workspaces.service import create_workspace, find_workspace
from tidegate._server.settings import Settings, load_settings
from tidegate._server.web.fields import Name, validate

T = TypeVar("T")

workspace = typer.Typer(
    help="Manage workspaces and their secret keys.\n\n"
    "A workspace holds your projects. These commands need no server: they use the database in "
    "TIDEGATE_DATABASE_URL or TIDEGATE_DATA_DIR.",
    no_args_is_help=True,
)


def in_transaction(settings: Settings, work: Callable[[AsyncConnection], Awaitable[T]]) -> T:
    """Migrates the database, then does `work` and commits."""

    async def run() -> T:
        async with Database(settings.database) as database:
            await schema.migrate(database)
            async with database.write() as connection:
                return await work(connection)

    return asyncio.run(run())


def migrate(as_json: AsJson = False) -> None:
    """Bring the database's schema up to this release.

    It uses TIDEGATE_DATABASE_URL or TIDEGATE_DATA_DIR. `tidegate serve` also does this as it
    starts.
    """

    async def run() -> tuple[str | None, str | None]:
        async with Database(load_settings().database) as database:
            return await schema.migrate(database)

    before, after = asyncio.run(run())
    show_record({"previous_version": before, "version": after}, as_json)


@workspace.command()
def create(
    name: Annotated[str, typer.Argument(help="The workspace's name.")], as_json: AsJson = False
) -> None:
    """Create a workspace, with a project and a secret key.

    The key is an admin's, and is shown only now.
    """
    validate(TypeAdapter(Name), name, "name")
    made = in_transaction(load_settings(), lambda connection: create_workspace(connection, name))
    show_record(made._asdict(), as_json)


@workspace.command()
def add_key(
    which: Annotated[
        str | None,
        typer.Argument(
            metavar="WORKSPACE", help="The workspace's id or name, if there are several."
        ),
    ] = None,
    role: Annotated[
        str, typer.Option(help="What the key may do: admin, runtime, support or portal.")
    ] = "admin",
    name: Annotated[str | None, typer.Option(help="What the key is for.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a secret key, such as when you have lost yours.

    The key is shown only now.
    """
    new = validate(TypeAdapter(NewSecretKey), {"role": role, "name": name})

    async def add(connection: AsyncConnection) -> dict[str, str]:
        actor = CommandLine(await find_workspace(connection, which))
        key = await add_secret_key(await begin_change(connection, actor, now_ms), new)
        return {"workspace_id": actor.workspace_id, "id": key.id, "secret_key": key.key}

    show_record(in_transaction(load_settings(), add), as_json)


def move_to_postgres(
    url: Annotated[str, typer.Argument(help="The postgresql:// URL of an empty database.")],
    as_json: AsJson = False,
) -> None:
    """Copy the SQLite database to PostgreSQL.

    Stop the server first. The SQLite database keeps its data.
    """
    try:
        if sqlite_path(url := check_database_url(url)):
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
    except DBAPIError as error:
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

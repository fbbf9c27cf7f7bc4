"""Commands that work on the database directly, with or without a running server."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer
from pydantic import TypeAdapter
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._cli.output import AsJson, show_record
from tidegate._counters.clock import now_ms
from tidegate._server.db import migrate as schema
from tidegate._server.db.database import Database
from tidegate._server.features.changes.service import CommandLine, begin_change
from tidegate._server.features.workspaces.secret_keys import NewSecretKey, add_secret_key
from tidegate._server.features.workspaces.service import create_workspace, find_workspace
from tidegate._server.settings import Settings, load_settings
from tidegate._server.web.fields import Name, validate

T = TypeVar("T")

workspace = typer.Typer(help="Manage workspaces, directly in the database.", no_args_is_help=True)


def in_transaction(settings: Settings, work: Callable[[AsyncConnection], Awaitable[T]]) -> T:
    """Migrate, then do `work` and commit."""

    async def run() -> T:
        async with Database(settings.database) as database:
            await schema.migrate(database)
            async with database.write() as connection:
                return await work(connection)

    return asyncio.run(run())


def migrate(as_json: AsJson = False) -> None:
    """Bring the database's schema up to this release."""

    async def run() -> tuple[str | None, str | None]:
        async with Database(load_settings().database) as database:
            return await schema.migrate(database)

    before, after = asyncio.run(run())
    show_record({"previous_version": before, "version": after}, as_json)


@workspace.command()
def create(
    name: Annotated[str, typer.Argument(help="The workspace's name.")], as_json: AsJson = False
) -> None:
    """Create a workspace with a project and an admin secret key, which is shown only now."""
    validate(TypeAdapter(Name), name, "name")
    made = in_transaction(load_settings(), lambda connection: create_workspace(connection, name))
    show_record(made._asdict(), as_json)


@workspace.command()
def add_key(
    which: Annotated[
        str | None,
        typer.Argument(metavar="[WORKSPACE]", help="An id or name, if there are several."),
    ] = None,
    role: Annotated[str, typer.Option(help="admin or runtime.")] = "admin",
    name: Annotated[str | None, typer.Option(help="What the key is for.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a secret key, which is shown only now. This recovers from a lost one."""
    new = validate(TypeAdapter(NewSecretKey), {"role": role, "name": name})

    async def add(connection: AsyncConnection) -> dict[str, str]:
        actor = CommandLine(await find_workspace(connection, which))
        key = await add_secret_key(await begin_change(connection, actor, now_ms), new)
        return {"workspace_id": actor.workspace_id, "id": key.id, "secret_key": key.key}

    show_record(in_transaction(load_settings(), add), as_json)

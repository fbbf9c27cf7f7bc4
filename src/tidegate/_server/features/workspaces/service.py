"""Creates and finds workspaces. They are made from the command line, never over HTTP."""

import uuid
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.errors import TidegateError
from tidegate._counters.clock import Clock, now_ms
from tidegate._server.db.database import Database
from tidegate._server.features.changes.service import CommandLine, begin_change
from tidegate._server.features.workspaces.projects import add_project
from tidegate._server.features.workspaces.secret_keys import NewSecretKey, add_secret_key
from tidegate._server.features.workspaces.tables import (
    LIMITED_MARK,
    ROLE,
    projects,
    secret_keys,
    workspaces,
)
from tidegate._server.web.secret_keys import Principal

_NAMED_IN_AN_ERROR = 20


class NewWorkspace(NamedTuple):
    workspace_id: str
    project_id: str
    secret_key: str


async def create_workspace(
    connection: AsyncConnection, name: str, clock: Clock = now_ms, project: str = "default"
) -> NewWorkspace:
    """Creates a workspace with a first project and an admin key."""
    workspace_id = str(uuid.uuid4())
    change = await begin_change(connection, CommandLine(workspace_id), clock)
    await connection.execute(
        workspaces.insert().values(id=workspace_id, name=name, created_at=change.now)
    )
    await change.record("workspace.created", workspace_id, None, {"name": name})
    first = await add_project(change, project)
    key = await add_secret_key(change, NewSecretKey(role="admin"))
    return NewWorkspace(workspace_id, first.id, key.key)


async def find_workspace(connection: AsyncConnection, wanted: str | None) -> str:
    """Returns the id of the workspace with this id or name or, with None, of the only one."""
    query = select(workspaces.c.id, workspaces.c.name).order_by(workspaces.c.created_at)
    known = (await connection.execute(query)).all()
    found = [
        row for row in known if wanted is None or wanted == row.name or wanted.lower() == row.id
    ]
    if len(found) == 1:
        return str(found[0].id)
    if not known:
        raise TidegateError("NOT_FOUND", "The database has no workspace. Create one first.")
    listed = ", ".join(f"{row.id} ({row.name})" for row in (found or known)[:_NAMED_IN_AN_ERROR])
    if found:
        raise TidegateError("CONFLICT", f"Name the workspace by its id: {listed}.")
    raise TidegateError("NOT_FOUND", f"There is no such workspace. There are: {listed}.")


async def has_workspace(connection: AsyncConnection) -> bool:
    return await connection.scalar(select(workspaces.c.id).limit(1)) is not None


async def oldest_project_id(connection: AsyncConnection) -> str | None:
    found: str | None = await connection.scalar(
        select(projects.c.id).order_by(projects.c.created_at).limit(1)
    )
    return found


async def find_secret_keys(database: Database, digests: Sequence[bytes]) -> dict[bytes, Principal]:
    """Returns the bearer of each of these keys that exists and is not revoked."""
    plain = {digest + mark: digest for digest in digests for mark in (b"", LIMITED_MARK)}
    query = select(*secret_keys.c["digest", "workspace_id", "id"], ROLE).where(
        secret_keys.c.digest.in_(plain), secret_keys.c.revoked_at.is_(None)
    )
    async with database.read_for_traffic() as connection:
        found = await connection.execute(query)
    return {plain[stored]: Principal(*fields) for stored, *fields in found}

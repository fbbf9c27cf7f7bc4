import asyncio
from collections.abc import Callable
from functools import lru_cache

import msgspec
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.policy import BUILT_IN_POLICY, Policy, parse_policy
from tidegate._core.policy_changes import policy_changes
from tidegate._server.db.engines import upsert
from tidegate._server.features.changes.service import Actor, Changes
from tidegate._server.features.policies.tables import policies
from tidegate._server.features.workspaces.projects import find_project

_CHANGES_IN_AN_AUDIT_ENTRY = 100


async def read_policy(connection: AsyncConnection, project_id: str) -> Policy:
    query = select(policies.c.document).where(policies.c.project_id == project_id)
    document = await connection.scalar(query)
    return BUILT_IN_POLICY if document is None else _parsed(document)


@lru_cache(maxsize=64)
def _parsed(document: str) -> Policy:
    return Policy.from_dict(msgspec.json.decode(document))


class Policies:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    async def get(self, workspace_id: str, project_id: str) -> Policy:
        async with self._changes.database.read() as connection:
            await find_project(connection, workspace_id, project_id)
            return await read_policy(connection, project_id)

    async def put(
        self,
        actor: Actor,
        project_id: str,
        file: bytes,
        precondition: Callable[[Policy], None] = lambda _: None,
    ) -> Policy:
        """`file` is TOML or JSON. Hooks on `policy.updated` refuse what their rows don't fit.

        `precondition` gets the policy in force, under the workspace's lock, and raises to keep it.
        """
        policy = await asyncio.to_thread(parse_policy, file)
        row = {"document": msgspec.json.encode(policy.document()).decode()}
        async with self._changes.make(actor) as change:
            connection = change.connection
            await find_project(connection, actor.workspace_id, project_id)
            in_force = await read_policy(connection, project_id)
            precondition(in_force)
            differences = policy_changes(in_force, policy)
            if differences:
                insert = upsert(connection, policies).values(project_id=project_id, **row)
                await connection.execute(
                    insert.on_conflict_do_update(index_elements=["project_id"], set_=row)
                )
                details = {
                    "changes": differences[:_CHANGES_IN_AN_AUDIT_ENTRY],
                    "total_changes": len(differences),
                }
                await change.record("policy.updated", project_id, project_id, details)
                await change.publish(project_id, "policy", project_id)
        return policy

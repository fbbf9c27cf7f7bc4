"""Reads and replaces a project's policy, and keeps recent ones parsed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
from sqlalchemy import bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.policy import BUILT_IN_POLICY, Policy, parse_policy
from tidegate._core.policy_changes import policy_changes
from tidegate._server.db.engines import upsert
from tidegate._server.features.changes.service import Actor, Changes
from tidegate._server.features.policies.tables import policies
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.time_sharing import ITEMS_PER_STEP, off_loop, off_loop_if_large

_CHANGES_IN_AN_AUDIT_ENTRY = 100
_CACHED_POLICIES = 64
_DOCUMENT = select(policies.c.document).where(policies.c.project_id == bindparam("project_id"))

T = TypeVar("T")

_parsed: dict[str, Policy] = {}  # By document, the least recently used first.


async def read_policy(connection: AsyncConnection, project_id: str) -> Policy:
    """Returns a project's policy. A large one that is not cached is parsed in a thread."""
    document = await connection.scalar(_DOCUMENT, {"project_id": project_id})
    if document is None:
        return BUILT_IN_POLICY
    policy = _parsed.pop(document, None) or await off_loop_if_large(len(document), _parse, document)
    _parsed[document] = policy
    if len(_parsed) > _CACHED_POLICIES:
        del _parsed[next(iter(_parsed))]
    return policy


def _parse(document: str) -> Policy:
    return Policy.from_dict(msgspec.json.decode(document))


async def document_of(policy: Policy) -> dict[str, Any]:
    """Returns `policy.document()`, from a thread if the policy is large."""
    return await _work_on([policy], policy.document)


async def _work_on(given: Sequence[Policy], work: Callable[[], T]) -> T:
    is_large = any(len(each.routes) + len(each.plans) > ITEMS_PER_STEP for each in given)
    return await off_loop(work) if is_large else work()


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
        *,
        dry_run: bool = False,
    ) -> Policy:
        """Replaces the policy with a TOML or JSON file. A hook on `policy.updated` may refuse it.

        `precondition` gets the policy in force, under the workspace's lock, and raises to keep it.
        A dry run does all the same work and then rolls it back, so it raises the same errors.
        """
        policy = await off_loop(parse_policy, file)
        row = {"document": msgspec.json.encode(await document_of(policy)).decode()}

        def compare(in_force: Policy) -> Sequence[object]:
            precondition(in_force)
            return policy_changes(in_force, policy)

        async with self._changes.make(actor, dry_run=dry_run) as change:
            connection = change.connection
            await find_project(connection, actor.workspace_id, project_id)
            in_force = await read_policy(connection, project_id)
            differences = await _work_on([in_force, policy], partial(compare, in_force))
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

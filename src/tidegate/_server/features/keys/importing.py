"""Imports keys that another system issued, by their hashes. A batch is all or none."""

import uuid
from collections import Counter
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.api_keys import API_KEY_PREFIXES, imported_digest
from tidegate._server.db.schema import moment
from tidegate._server.features.changes.service import Actor, Change, Changes
from tidegate._server.features.keys import rules
from tidegate._server.features.keys.digests import own_forms, stored_digest
from tidegate._server.features.keys.import_owners import Owner, find_owners, row_error
from tidegate._server.features.keys.shapes import (
    Imported,
    ImportedKey,
    ImportPreview,
    KeyImport,
    TenantRoom,
)
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.tenants.bulk import add_tenants
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.time_sharing import in_steps, one_by_one

_ROWS_PER_STEP = 125
_COMMON_DIGITS = 2
_COPIED = ("env", "name", "expires_at", "permissions")


class _NewKey(NamedTuple):
    place: int
    """Its index in the batch."""
    key: ImportedKey
    owner: Owner


class KeyImports:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    async def run(self, actor: Actor, batch: KeyImport) -> Imported:
        """Imports the keys that are new. It writes one audit entry, and sends no events."""
        async with self._changes.make(actor) as change:
            new = await _new_keys(change.connection, actor.workspace_id, batch, change.now)
            await _check_caps(change.connection, new, change.now, exactly=False)
            counts = Imported(imported=len(new), existing=len(batch.keys) - len(new))
            if new:
                owners = {each.owner.tenant.id: each.owner for each in new}.values()
                created = [owner.tenant for owner in owners if owner.is_new]
                await add_tenants(change, created)
                await _insert(change, batch.project_id, new)
                details = dict(counts) | {"tenants": len(owners), "tenants_created": len(created)}
                await change.record("keys.imported", batch.project_id, batch.project_id, details)
        return counts

    async def preview(self, workspace_id: str, batch: KeyImport) -> ImportPreview:
        """Raises what `run` would, and changes nothing."""
        now = moment(self._changes.clock())
        async with self._changes.database.read() as connection:
            new = await _new_keys(connection, workspace_id, batch, now)
            tenants = await _check_caps(connection, new, now, exactly=True)
        return ImportPreview(
            imported=len(new), existing=len(batch.keys) - len(new), tenants=tenants
        )


async def _new_keys(
    connection: AsyncConnection, workspace_id: str, batch: KeyImport, now: datetime
) -> list[_NewKey]:
    await find_project(connection, workspace_id, batch.project_id)
    owners = await find_owners(connection, batch, now)
    holders = await _holders(connection, batch)
    new = []
    async for place, key in one_by_one(enumerate(batch.keys), _ROWS_PER_STEP):
        holder = owners[place].tenant.id, key.env
        if key.hash not in holders:
            holders[key.hash] = holder
            new.append(_NewKey(place, key, owners[place]))
        elif holders[key.hash] != holder:
            whose = "env" if holders[key.hash][0] == holder[0] else "tenant"
            raise row_error("CONFLICT", place, f"the hash is that of a key of another {whose}")
    return new


async def _holders(connection: AsyncConnection, batch: KeyImport) -> dict[bytes, tuple[str, str]]:
    """Returns the tenant and env of each hash that the project has, imported or of its own."""
    c, project_id, holders = api_keys.c, batch.project_id, dict[bytes, tuple[str, str]]()
    async for keys in in_steps(batch.keys, _ROWS_PER_STEP):
        hashes = [key.hash for key in keys]
        own = {form: each for each in hashes for form in own_forms(each)}
        forms = own | {
            stored_digest(imported_digest(each, env), project_id, restricted=True): each
            for each in hashes
            for env in API_KEY_PREFIXES
        }
        # Projects are compared here, or SQLite might scan their keys and skip the digests' indexes.
        for column, wanted in ((c.digest, forms), (c.previous_digest, own)):
            query = select(column, c.tenant_id, c.env, c.project_id).where(column.in_(wanted))
            rows = await connection.execute(query)
            holders |= {wanted[row[0]]: row[1:3] for row in rows if row.project_id == project_id}
        rotated = select(c.imported_hash, c.tenant_id, c.env).where(
            c.project_id == project_id, c.imported_hash.in_(hashes)
        )
        holders |= {row[0]: row[1:3] for row in await connection.execute(rotated)}
    return holders


async def _check_caps(
    connection: AsyncConnection, new: list[_NewKey], now: datetime, *, exactly: bool
) -> list[TenantRoom]:
    """Raises API_KEY_LIMIT_REACHED, or else returns the room of each tenant that gains keys.

    Unless `exactly`, a tenant's dead keys are told from the rest only if that matters. Counting
    all of them reads just an index, which keeps a long import for one tenant fast.
    """
    active = [each for each in new if rules.status_of(each.key.expires_at, None, now) == "active"]
    needed = Counter(each.owner.tenant.id for each in active)
    firsts = {each.owner.tenant.id: each for each in reversed(new)}
    held = await _count_keys(connection, [i for i in firsts if not firsts[i].owner.is_new])
    unsure = [i for i in held if exactly or held[i] + needed[i] > firsts[i].owner.cap]
    held |= await _count_keys(connection, unsure, rules.has_status("active", now))
    rooms = []
    async for tenant_id, (place, _, owner) in one_by_one(reversed(firsts.items()), _ROWS_PER_STEP):
        free = max(owner.cap - held.get(tenant_id, 0), 0)
        if needed[tenant_id] > free:
            excess = [each for each in active if each.owner.tenant.id == tenant_id][free]
            problem = f"its tenant may have {owner.cap:,} active keys, so raise caps.api_keys"
            raise row_error("API_KEY_LIMIT_REACHED", excess.place, problem, limit=owner.cap)
        rooms.append(
            TenantRoom(
                tenant_id=None if owner.is_new else tenant_id,
                external_id=owner.tenant.external_id,
                first_index=place,
                needed=needed[tenant_id],
                free=free,
            )
        )
    return rooms


async def _count_keys(
    connection: AsyncConnection, tenant_ids: list[str], *conditions: Any
) -> dict[str, int]:
    counts, owner = dict.fromkeys(tenant_ids, 0), api_keys.c.tenant_id
    async for some in in_steps(tenant_ids, 2 * _ROWS_PER_STEP):
        query = select(owner, func.count()).where(owner.in_(some), *conditions).group_by(owner)
        counts |= dict((await connection.execute(query)).all())
    return counts


async def _insert(change: Change, project_id: str, new: list[_NewKey]) -> None:
    shared: dict[str, Any] = {"workspace_id": change.workspace_id, "project_id": project_id}
    shared |= {"kind": "standard", "position": change.position, "created_at": change.now}
    # The keys share a position and are then listed by id, so sorted ids keep them in order.
    # With a common start they fill a few pages of each index, and don't change a page apiece.
    start = str(uuid.uuid4())[:_COMMON_DIGITS]
    fresh = one_by_one(new, 2 * _ROWS_PER_STEP)
    ids = sorted([start + str(uuid.uuid4())[_COMMON_DIGITS:] async for _ in fresh])
    published = []
    async for some in in_steps(zip(ids, new, strict=True), _ROWS_PER_STEP):
        rows = []
        for key_id, (_, key, owner) in some:
            digest = imported_digest(key.hash, key.env)
            published.append((key_id, digest))
            rows.append(
                {
                    "id": key_id,
                    "tenant_id": owner.tenant.id,
                    "digest": stored_digest(digest, project_id, restricted=True),
                    "hint": f"imported {key_id[:8]}",
                    "metadata": key.metadata or None,
                    **{name: getattr(key, name) for name in _COPIED},
                    **shared,
                }
            )
        await change.connection.execute(api_keys.insert(), rows)
    await change.publish_all(project_id, "key", published)

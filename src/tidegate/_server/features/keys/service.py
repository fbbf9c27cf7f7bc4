"""Creates, lists, changes, rotates and revokes tenants' API keys."""

import uuid
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.api_keys import API_KEY_PREFIXES, api_key_digest
from tidegate._core.credentials import key_hint, new_key
from tidegate._core.errors import TidegateError
from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.db.rows import owned_row
from tidegate._server.db.schema import moment
from tidegate._server.features.changes.service import Actor, Change, Changes
from tidegate._server.features.keys import rules
from tidegate._server.features.keys.digests import imported_hash, plain_digest, stored_digest
from tidegate._server.features.keys.shapes import IssuedKey, Key, KeyEdit, NewKey, Rotation, Status
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.tenants.scopes import scope_of
from tidegate._server.features.tenants.service import find_tenant
from tidegate._server.web.fields import given

_Row = dict[str, Any]

_SHOWN = (
    *(name for name in Key.model_fields if name in api_keys.c),
    "position",
    "digest",
    "imported_hash",
)


async def active_keys_of(
    connection: AsyncConnection, tenant_ids: Iterable[str], env: str, now: datetime, most: int
) -> list[Key]:
    query = select(api_keys).where(
        api_keys.c.tenant_id.in_(list(tenant_ids)),
        api_keys.c.env == env,
        rules.has_status("active", now),
    )
    found = await connection.execute(query.order_by(api_keys.c.position).limit(most))
    return [_shown(row._asdict(), now) for row in found]


class Keys:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._database = changes.database

    async def create(self, actor: Actor, new: NewKey) -> IssuedKey:
        secret, hidden = _new_secret(new.env)
        async with self._changes.make(actor) as change:
            connection = change.connection
            tenant = await find_tenant(connection, actor.workspace_id, new.tenant_id)
            limits = await rules.checked_limits(connection, tenant, new.kind, new.limits)
            if rules.status_of(new.expires_at, None, change.now) == "active":
                await rules.check_key_cap(change, tenant)
            details = dict(new) | {"limits": limits}
            row = dict.fromkeys(api_keys.c.keys()) | details | hidden
            row |= {"id": str(uuid.uuid4()), "position": change.position, "created_at": change.now}
            row |= {"workspace_id": actor.workspace_id, "project_id": tenant.project_id}
            row |= _stored_digests(row)
            await connection.execute(api_keys.insert(), row)
            await _report(change, "key.created", row, details)
        return IssuedKey(key=secret, **dict(_shown(row, change.now)))

    async def get(self, workspace_id: str, key_id: str) -> Key:
        async with self._database.read() as connection:
            row = await _find(connection, workspace_id, key_id)
        return _shown(row, moment(self._changes.clock()))

    async def page(
        self,
        workspace_id: str,
        paging: Paging,
        *,
        tenant_id: str | None = None,
        project_id: str | None = None,
        env: str | None = None,
        status: Status | None = None,
    ) -> Page:
        now = moment(self._changes.clock())
        query = select(*api_keys.c[_SHOWN])
        if status:
            query = query.where(rules.has_status(status, now))
        order = api_keys.c["position", "id"].values()
        async with self._database.read() as connection:
            scope = await scope_of(connection, workspace_id, project_id, tenant_id, env)
            query = query.where(*scope.by_narrowest_owner(api_keys))
            return await read_page(
                connection, query, order, "keys", paging, lambda row: _shown(row._asdict(), now)
            )

    async def update(self, actor: Actor, key_id: str, edit: KeyEdit) -> Key:
        async with self._changes.make(actor) as change:
            connection, now = change.connection, change.now
            old = _unrevoked(await _find(connection, actor.workspace_id, key_id))
            tenant = await find_tenant(connection, actor.workspace_id, old["tenant_id"])
            row = old | given(edit)
            row["limits"] = await rules.checked_limits(
                connection, tenant, row["kind"], row["limits"]
            )
            if (_shown(old, now).status, _shown(row, now).status) == ("expired", "active"):
                await rules.check_key_cap(change, tenant)
            if after := {name: value for name, value in row.items() if value != old[name]}:
                details = {"before": {name: old[name] for name in after}, "after": after}
                await _store(change, "key.updated", old, after, details)
        return _shown(row, now)

    async def rotate(self, actor: Actor, key_id: str, rotation: Rotation) -> IssuedKey:
        async with self._changes.make(actor) as change:
            old = _unrevoked(await _find(change.connection, actor.workspace_id, key_id))
            if _shown(old, change.now).status == "expired":
                message = "The key has expired, so a new secret would not work. Extend it first."
                raise TidegateError("CONFLICT", message)
            secret, after = _new_secret(old["env"])
            grace = timedelta(seconds=rotation.grace_seconds)
            after["imported_hash"] = _imported_hash(old)
            after["previous_digest"] = old["digest"]
            after["previous_expires_at"] = change.now + grace if grace else None
            await _store(change, "key.rotated", old, after, dict(rotation))
        return IssuedKey(key=secret, **dict(_shown(old | after, change.now)))

    async def revoke(self, actor: Actor, key_id: str) -> None:
        async with self._changes.make(actor) as change:
            old = await _find(change.connection, actor.workspace_id, key_id)
            if old["revoked_at"] is None:
                await _store(change, "key.revoked", old, {"revoked_at": change.now}, {})


def _new_secret(env: str) -> tuple[str, _Row]:
    secret = new_key(API_KEY_PREFIXES[env])
    return secret, {"digest": api_key_digest(secret, env), "hint": key_hint(secret)}


def _stored_digests(row: _Row) -> _Row:
    """Returns the row's digests in the form that its permissions call for."""
    restricted = row["permissions"] is not None
    return {
        name: stored_digest(plain_digest(row[name]), row["project_id"], restricted=restricted)
        for name in ("digest", "previous_digest")
        if row[name] is not None
    }


async def _find(connection: AsyncConnection, workspace_id: str, key_id: str) -> _Row:
    row = await owned_row(connection, api_keys, workspace_id, key_id, "key")
    return row._asdict() | {"metadata": row.metadata or {}}


def _unrevoked(row: _Row) -> _Row:
    if row["revoked_at"] is not None:
        raise TidegateError("CONFLICT", "The key is revoked, which is final. Create a new one.")
    return row


async def _store(change: Change, action: str, old: _Row, after: _Row, details: _Row) -> None:
    update = api_keys.update().where(api_keys.c.id == old["id"])
    after = after | _stored_digests(old | after)
    await change.connection.execute(update.values(after))
    await _report(change, action, old | after, details)


async def _report(change: Change, action: str, row: _Row, details: _Row) -> None:
    whose = {"tenant_id": row["tenant_id"], "env": row["env"]}
    await change.record(action, row["id"], row["project_id"], whose | details)
    await change.publish(row["project_id"], "key", row["id"], plain_digest(row["digest"]))


def _imported_hash(row: Mapping[str, Any]) -> bytes | None:
    remembered: bytes | None = row["imported_hash"]
    return remembered or imported_hash(row["digest"])


def _shown(row: Mapping[str, Any], now: datetime) -> Key:
    status = rules.status_of(row["expires_at"], row["revoked_at"], now)
    return Key(status=status, imported=_imported_hash(row) is not None, **row)

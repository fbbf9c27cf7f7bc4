"""Creates, lists and revokes a workspace's secret keys."""

import uuid
from collections.abc import Callable
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import select

from tidegate._core.credentials import SECRET_KEY_PREFIX, key_digest, key_hint, new_key
from tidegate._core.errors import TidegateError
from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.db.rows import not_found, owned_row
from tidegate._server.features.changes.service import Actor, Change, Changes
from tidegate._server.features.workspaces.tables import LIMITED_MARK, secret_keys
from tidegate._server.web.fields import Name, NewBody
from tidegate._server.web.secret_keys import TRAFFIC_ROLES, Role

_IN_USE = secret_keys.c.revoked_at.is_(None)


class NewSecretKey(NewBody):
    role: Role
    name: Name | None = None


class SecretKey(BaseModel):
    id: str
    role: Role
    name: str | None
    hint: str
    created_at: datetime


class IssuedSecretKey(SecretKey):
    key: str = Field(repr=False, description="Shown only now.")


async def add_secret_key(change: Change, new: NewSecretKey) -> IssuedSecretKey:
    key = new_key(SECRET_KEY_PREFIX)
    made = SecretKey(id=str(uuid.uuid4()), hint=key_hint(key), created_at=change.now, **dict(new))
    hidden: dict[str, Any] = {
        "workspace_id": change.workspace_id,
        "position": change.position,
        "digest": key_digest(key, SECRET_KEY_PREFIX),
    }
    if new.role not in TRAFFIC_ROLES:
        hidden["digest"] += LIMITED_MARK
        hidden |= {"role": "runtime", "limited_role": new.role}
    await change.connection.execute(secret_keys.insert(), dict(made) | hidden)
    await change.record("secret_key.created", made.id, None, dict(new))
    return IssuedSecretKey(key=key, **dict(made))


class SecretKeys:
    def __init__(self, changes: Changes, forget: Callable[[bytes], None]) -> None:
        self._changes = changes
        self._forget = forget

    async def create(self, actor: Actor, new: NewSecretKey) -> IssuedSecretKey:
        async with self._changes.make(actor) as change:
            return await add_secret_key(change, new)

    async def page(self, workspace_id: str, paging: Paging) -> Page:
        query = select(secret_keys).where(secret_keys.c.workspace_id == workspace_id, _IN_USE)
        order = secret_keys.c["position", "id"].values()
        async with self._changes.database.read() as connection:
            return await read_page(connection, query, order, "secret-keys", paging, _shown)

    async def revoke(self, actor: Actor, key_id: str) -> None:
        async with self._changes.make(actor) as change:
            connection, workspace_id = change.connection, actor.workspace_id
            row = await owned_row(connection, secret_keys, workspace_id, key_id, "secret key")
            if row.revoked_at:
                raise not_found("secret key")
            other_admins = select(secret_keys.c.id).where(
                secret_keys.c.workspace_id == workspace_id,
                secret_keys.c.role == "admin",
                secret_keys.c.id != key_id,
                _IN_USE,
            )
            if row.role == "admin" and not await connection.scalar(other_admins.limit(1)):
                raise TidegateError("CONFLICT", "This is the last admin key. Create another first.")
            await connection.execute(
                secret_keys.update().where(secret_keys.c.id == key_id).values(revoked_at=change.now)
            )
            details = {"role": _shown(row).role, "name": row.name}
            await change.record("secret_key.revoked", key_id, None, details)
            digest = row.digest.removesuffix(LIMITED_MARK) if row.limited_role else row.digest
            change.after_commit.append(lambda: self._forget(digest))


def _shown(row: Any) -> SecretKey:
    return SecretKey(**{**row._mapping, "role": row.limited_role or row.role})

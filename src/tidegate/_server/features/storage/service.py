"""Bounds one kind of stored bytes for each tenant and env.

A write adds to the count in its own transaction. Nothing subtracts from it: a background task
counts again, from the rows themselves, once a tenant is halfway to the bound. So no way of
deleting rows can leave the count wrong for long.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import ScalarSelect, bindparam, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError
from tidegate._server.db.database import Database
from tidegate._server.db.engines import upsert
from tidegate._server.db.removal import delete_orphans
from tidegate._server.features.storage.tables import stored_bytes
from tidegate._server.features.tenants.tables import tenants

RECOUNT_SECONDS = 60
_ROWS_PER_STEP = 500

Owner = tuple[str, str]
"""A tenant's id and an env."""

_c = stored_bytes.c
_HELD = select(_c.tenant_id, _c.env, _c.added - _c.freed).where(
    _c.tenant_id.in_(bindparam("tenants", expanding=True)), _c.kind == bindparam("kind")
)


class StorageBound:
    """Counts one `kind` of bytes, which is also its name in a refusal.

    `actual` selects the true sum for the tenant and env of a row of `stored_bytes`.
    """

    def __init__(self, kind: str, max_bytes: int, actual: ScalarSelect[Any]) -> None:
        self.max_bytes = max_bytes
        self._kind = kind
        self._actual = func.coalesce(actual, 0)

    async def held(
        self, connection: AsyncConnection, tenant_ids: Collection[str]
    ) -> Counter[Owner]:
        rows = await connection.execute(_HELD, {"tenants": list(tenant_ids), "kind": self._kind})
        return Counter({(tenant_id, env): size for tenant_id, env, size in rows})

    async def add(self, connection: AsyncConnection, sizes: Mapping[Owner, int]) -> None:
        if rows := [
            {"tenant_id": tenant_id, "env": env, "kind": self._kind, "added": size}
            for (tenant_id, env), size in sizes.items()
            if size
        ]:
            insert = upsert(connection, stored_bytes)
            adding = insert.on_conflict_do_update(
                index_elements=list(stored_bytes.primary_key),
                set_={"added": _c.added + insert.excluded.added},
            )
            await connection.execute(adding, rows)

    def refusal(self) -> TidegateError:
        message = (
            f"The tenant has {self.max_bytes // MB:,} MB of {self._kind}, the most that it may."
        )
        return TidegateError("STORAGE_LIMIT_REACHED", message, {"maxBytes": self.max_bytes})

    async def recount(self, database: Database) -> None:
        """Gives back the room of whatever has been delivered or deleted since the last count."""
        halfway = select(*stored_bytes.primary_key).where(
            _c.kind == self._kind, _c.added - _c.freed >= self.max_bytes // 2
        )
        async with database.read() as connection:
            owners = (await connection.execute(halfway)).mappings().all()
        for owner in owners:
            async with database.read() as connection:
                # One statement, so that the count and the rows are from the same moment.
                freed = await connection.scalar(select(_c.added - self._actual).filter_by(**owner))
            async with database.write() as connection:
                setting = stored_bytes.update().filter_by(**owner)
                await connection.execute(setting.values(freed=int(freed or 0)))


async def recount_storage(database: Database, bounds: Collection[StorageBound]) -> None:
    """Counts again under each bound, and forgets the tenants that were deleted."""
    await delete_orphans(database, _c.tenant_id, tenants, _ROWS_PER_STEP)
    for bound in bounds:
        await bound.recount(database)

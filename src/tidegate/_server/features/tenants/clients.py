"""Keeps the clients that a tenant's partner keys may act for. A client is any id."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Row, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.api_keys import client_name
from tidegate._core.errors import TidegateError
from tidegate._server.db.engines import upsert
from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.features.changes.service import Actor, Changes
from tidegate._server.features.tenants.service import find_tenant
from tidegate._server.features.tenants.shapes import Client
from tidegate._server.features.tenants.tables import tenant_clients

MAX_CLIENTS_PER_PRACTICE = 10_000


async def clients_of(
    connection: AsyncConnection, tenant_ids: Iterable[str], most: int
) -> Sequence[Row[*tuple[Any, ...]]]:
    query = select(tenant_clients).where(tenant_clients.c.tenant_id.in_(list(tenant_ids)))
    return (await connection.execute(query.order_by(*tenant_clients.primary_key).limit(most))).all()


class Clients:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    async def add(self, actor: Actor, tenant_id: str, client: str) -> None:
        details = {"client_id": client_name(client)}
        async with self._changes.make(actor) as change:
            connection = change.connection
            tenant = await find_tenant(connection, actor.workspace_id, tenant_id)
            insert = upsert(connection, tenant_clients).values(
                tenant_id=tenant_id, position=change.position, created_at=change.now, **details
            )
            if not (await connection.execute(insert.on_conflict_do_nothing())).rowcount:
                return
            count = select(func.count()).where(tenant_clients.c.tenant_id == tenant_id)
            if (await connection.execute(count)).scalar_one() > MAX_CLIENTS_PER_PRACTICE:
                message = f"A tenant may have at most {MAX_CLIENTS_PER_PRACTICE:,} clients."
                raise TidegateError("CONFLICT", message, {"limit": MAX_CLIENTS_PER_PRACTICE})
            await change.record("client.added", tenant_id, tenant.project_id, details)
            await change.publish(tenant.project_id, "tenant", tenant_id)

    async def remove(self, actor: Actor, tenant_id: str, client: str) -> None:
        details = {"client_id": client_name(client)}
        async with self._changes.make(actor) as change:
            tenant = await find_tenant(change.connection, actor.workspace_id, tenant_id)
            delete = tenant_clients.delete().filter_by(tenant_id=tenant_id, **details)
            if (await change.connection.execute(delete)).rowcount:
                await change.record("client.removed", tenant_id, tenant.project_id, details)
                await change.publish(tenant.project_id, "tenant", tenant_id)

    async def page(self, workspace_id: str, tenant_id: str, paging: Paging) -> Page:
        query = select(tenant_clients).where(tenant_clients.c.tenant_id == tenant_id)
        order = [tenant_clients.c.position]
        async with self._changes.database.read() as connection:
            await find_tenant(connection, workspace_id, tenant_id)
            return await read_page(
                connection, query, order, "clients", paging, lambda row: Client(**row._mapping)
            )

"""Serves the routes for tenants and their clients."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import TypeAdapter

from tidegate._core.errors import TidegateError, invalid
from tidegate._server.features.tenants.clients import Clients
from tidegate._server.features.tenants.service import Tenants
from tidegate._server.features.tenants.shapes import Client, NewTenant, Tenant, TenantEdit
from tidegate._server.web.fields import Name, Uuid, validate
from tidegate._server.web.lists import ListOf, Paged, list_response
from tidegate._server.web.routing import Authenticated, also_for, api_router

_CLIENT = TypeAdapter(Name)


def tenant_routes(tenants: Tenants, clients: Clients) -> APIRouter:
    router = api_router("Tenants")

    @router.post("/tenants", status_code=201)
    async def create_tenant(caller: Authenticated, new: NewTenant) -> Tenant:
        return await tenants.create(caller, new)

    @router.get("/tenants", response_model=ListOf[Tenant])
    async def list_tenants(
        caller: Authenticated,
        paging: Paged,
        project_id: Uuid | None = None,
        external_id: Name | None = None,
        search: Annotated[Name | None, Query(description="Part of a name or external id.")] = None,
    ) -> Response:
        page = await tenants.page(
            caller.workspace_id,
            paging,
            project_id=project_id,
            external_id=external_id,
            search=search,
        )
        return list_response(page)

    @router.get("/tenants/{tenant_id}")
    async def get_tenant(caller: Authenticated, tenant_id: Uuid) -> Tenant:
        return await tenants.get(caller.workspace_id, tenant_id)

    @router.patch("/tenants/{tenant_id}")
    @also_for("support")
    async def update_tenant(caller: Authenticated, tenant_id: Uuid, edit: TenantEdit) -> Tenant:
        """Change a tenant. A limit keeps its usage if only its size changes.

        A support key may change only `boost`.
        """
        if caller.role == "support" and edit.model_fields_set != {"boost"}:
            raise TidegateError("FORBIDDEN", "A support key may change only a tenant's boost.")
        return await tenants.update(caller, tenant_id, edit)

    @router.delete("/tenants/{tenant_id}", status_code=204)
    async def delete_tenant(caller: Authenticated, tenant_id: Uuid) -> None:
        """Delete a tenant, with its keys, webhooks and workflows."""
        await tenants.delete(caller, tenant_id)

    @router.get("/tenants/{tenant_id}/clients", response_model=ListOf[Client])
    async def list_clients(caller: Authenticated, tenant_id: Uuid, paging: Paged) -> Response:
        return list_response(await clients.page(caller.workspace_id, tenant_id, paging))

    @router.put("/tenants/{tenant_id}/clients/{client_id:path}", status_code=204)
    async def add_client(caller: Authenticated, tenant_id: Uuid, client_id: str) -> None:
        """Let the tenant's partner keys act for this client."""
        await clients.add(caller, tenant_id, _checked_client(client_id))

    @router.delete("/tenants/{tenant_id}/clients/{client_id:path}", status_code=204)
    async def remove_client(caller: Authenticated, tenant_id: Uuid, client_id: str) -> None:
        await clients.remove(caller, tenant_id, _checked_client(client_id))

    return router


def _checked_client(client_id: str) -> str:
    # That is what other bytes in a path arrive as, which would make two clients one.
    if "\N{REPLACEMENT CHARACTER}" in client_id:
        raise invalid("client_id", "must be percent-encoded UTF-8")
    return validate(_CLIENT, client_id, "client_id")

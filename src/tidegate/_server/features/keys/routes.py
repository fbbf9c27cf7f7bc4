"""Serves the routes for API keys."""

from fastapi import APIRouter, Response

from tidegate._core.api_keys import Env
from tidegate._server.features.keys.importing import KeyImports
from tidegate._server.features.keys.resets import Resets, TenantReset
from tidegate._server.features.keys.service import Keys
from tidegate._server.features.keys.shapes import (
    Imported,
    ImportPreview,
    IssuedKey,
    Key,
    KeyEdit,
    KeyImport,
    NewKey,
    Rotation,
    Status,
)
from tidegate._server.features.tenants.scopes import TenantFilter
from tidegate._server.web.fields import Uuid
from tidegate._server.web.lists import ListOf, Paged, list_response
from tidegate._server.web.routing import Authenticated, also_for, api_router


def key_routes(keys: Keys, imports: KeyImports) -> APIRouter:
    router = api_router("API keys")

    @router.post("/keys", status_code=201)
    async def create_key(caller: Authenticated, new: NewKey) -> IssuedKey:
        """Create an API key. Over the tenant's cap, the answer is 409 `API_KEY_LIMIT_REACHED`."""
        return await keys.create(caller, new)

    @router.post("/keys/import")
    async def import_keys(caller: Authenticated, batch: KeyImport) -> Imported:
        """Import another system's keys by their hashes, all or none. It is safe to send again."""
        return await imports.run(caller, batch)

    @router.post("/keys/import/dry-run")
    async def preview_import(caller: Authenticated, batch: KeyImport) -> ImportPreview:
        """Fails as the import would, or says what it would do."""
        return await imports.preview(caller.workspace_id, batch)

    @router.get("/keys", response_model=ListOf[Key])
    async def list_keys(
        caller: Authenticated,
        paging: Paged,
        tenant_id: TenantFilter = None,
        project_id: Uuid | None = None,
        env: Env | None = None,
        status: Status | None = None,
    ) -> Response:
        page = await keys.page(
            caller.workspace_id,
            paging,
            tenant_id=tenant_id,
            project_id=project_id,
            env=env,
            status=status,
        )
        return list_response(page)

    @router.get("/keys/{key_id}")
    async def get_key(caller: Authenticated, key_id: Uuid) -> Key:
        return await keys.get(caller.workspace_id, key_id)

    @router.patch("/keys/{key_id}")
    async def update_key(caller: Authenticated, key_id: Uuid, edit: KeyEdit) -> Key:
        """Change a key. An edit that revives an expired key needs room under the tenant's cap."""
        return await keys.update(caller, key_id, edit)

    @router.post("/keys/{key_id}/rotate")
    async def rotate_key(
        caller: Authenticated, key_id: Uuid, rotation: Rotation | None = None
    ) -> IssuedKey:
        """Give a key a new secret. It keeps its id and usage, and at most one earlier secret."""
        return await keys.rotate(caller, key_id, rotation or Rotation())

    @router.delete("/keys/{key_id}", status_code=204)
    async def revoke_key(caller: Authenticated, key_id: Uuid) -> None:
        """Revoke a key. It stays in lists, as revoked."""
        await keys.revoke(caller, key_id)

    return router


def reset_routes(resets: Resets) -> APIRouter:
    router = api_router("Tenants")

    @router.post("/tenants/{tenant_id}/reset", status_code=204)
    @also_for("support")
    async def reset_tenant(
        caller: Authenticated, tenant_id: Uuid, asked: TenantReset | None = None
    ) -> None:
        """Forget what the tenant has used of its limits. Usage reports keep it."""
        await resets.reset(caller, tenant_id, asked or TenantReset())

    return router

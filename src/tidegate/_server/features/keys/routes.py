from fastapi import APIRouter, Response

from tidegate._core.api_keys import Env
from tidegate._server.features.keys.service import Keys
from tidegate._server.features.keys.shapes import IssuedKey, Key, KeyEdit, NewKey, Rotation, Status
from tidegate._server.web.fields import Uuid
from tidegate._server.web.lists import ListOf, Paged, list_response
from tidegate._server.web.routing import Authenticated, api_router


def key_routes(keys: Keys) -> APIRouter:
    router = api_router("API keys")

    @router.post("/keys", status_code=201)
    async def create_key(caller: Authenticated, new: NewKey) -> IssuedKey:
        """Over the tenant's cap of active keys, this is a 409 `API_KEY_LIMIT_REACHED`."""
        return await keys.create(caller, new)

    @router.get("/keys", response_model=ListOf[Key])
    async def list_keys(
        caller: Authenticated,
        paging: Paged,
        tenant_id: Uuid | None = None,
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
        """An edit that revives an expired key needs a place under the cap."""
        return await keys.update(caller, key_id, edit)

    @router.post("/keys/{key_id}/rotate")
    async def rotate_key(
        caller: Authenticated, key_id: Uuid, rotation: Rotation | None = None
    ) -> IssuedKey:
        """A new secret, with the same id and counters. Only one earlier secret stays valid."""
        return await keys.rotate(caller, key_id, rotation or Rotation())

    @router.delete("/keys/{key_id}", status_code=204)
    async def revoke_key(caller: Authenticated, key_id: Uuid) -> None:
        """The key stays listed, as revoked."""
        await keys.revoke(caller, key_id)

    return router

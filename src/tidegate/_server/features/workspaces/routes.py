"""Serves the routes for projects and secret keys."""

from fastapi import APIRouter, Response

from tidegate._server.features.workspaces.projects import NewProject, Project, Projects
from tidegate._server.features.workspaces.secret_keys import (
    IssuedSecretKey,
    NewSecretKey,
    SecretKey,
    SecretKeys,
)
from tidegate._server.web.fields import Uuid
from tidegate._server.web.lists import ListOf, Paged, list_response
from tidegate._server.web.routing import Authenticated, api_router


def secret_key_routes(secret_keys: SecretKeys) -> APIRouter:
    router = api_router("Secret keys")

    @router.post("/secret-keys", status_code=201)
    async def create_secret_key(caller: Authenticated, new: NewSecretKey) -> IssuedSecretKey:
        return await secret_keys.create(caller, new)

    @router.get("/secret-keys", response_model=ListOf[SecretKey])
    async def list_secret_keys(caller: Authenticated, paging: Paged) -> Response:
        return list_response(await secret_keys.page(caller.workspace_id, paging))

    @router.delete("/secret-keys/{secret_key_id}", status_code=204)
    async def revoke_secret_key(caller: Authenticated, secret_key_id: Uuid) -> None:
        """Revoke a secret key. The last admin key can't be revoked."""
        await secret_keys.revoke(caller, secret_key_id)

    return router


def project_routes(projects: Projects) -> APIRouter:
    router = api_router("Projects")

    @router.post("/projects", status_code=201)
    async def create_project(caller: Authenticated, new: NewProject) -> Project:
        """Create a project. It starts with the built-in policy."""
        return await projects.create(caller, new)

    @router.get("/projects", response_model=ListOf[Project])
    async def list_projects(caller: Authenticated, paging: Paged) -> Response:
        return list_response(await projects.page(caller.workspace_id, paging))

    @router.get("/projects/{project_id}")
    async def get_project(caller: Authenticated, project_id: Uuid) -> Project:
        return await projects.get(caller.workspace_id, project_id)

    @router.delete("/projects/{project_id}", status_code=204)
    async def delete_project(caller: Authenticated, project_id: Uuid) -> None:
        """Delete a project, with its policy, tenants, keys and usage."""
        await projects.delete(caller, project_id)

    return router

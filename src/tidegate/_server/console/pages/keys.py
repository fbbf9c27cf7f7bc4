"""A tenant's keys. A new secret is in the answer to its form, and nowhere else."""

from datetime import timedelta
from typing import Annotated

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._core.bounds import Range
from tidegate._server.console.pages.tenant import Viewed, tenant_page, typed_limits
from tidegate._server.console.routing import project_router
from tidegate._server.console.visit import Visiting
from tidegate._server.db.rows import not_found
from tidegate._server.db.schema import moment
from tidegate._server.features.keys.shapes import Key, NewKey, Rotation
from tidegate._server.web.fields import Uuid, validate, within

_DAYS = TypeAdapter[int](Annotated[int, *within(Range(1, 3_650))])

router = project_router("/tenants/{tenant_id}/keys")


async def _key(visit: Visiting, tenant: Viewed, key_id: Uuid) -> Key:
    key = await visit.services.keys.get(visit.workspace_id, key_id)
    if key.tenant_id != tenant.id:
        raise not_found("key")
    return key


_Chosen = Annotated[Key, Depends(_key)]


@router.post("")
async def create_key(visit: Visiting, tenant: Viewed) -> Response:
    form, issued, expires_at = visit.form, None, None
    with form.attempt("new-key"):
        if form.text("days"):
            days = validate(_DAYS, form.number("days"), "days")
            expires_at = moment(visit.services.clock()) + timedelta(days)
        given = {"tenant_id": tenant.id, "env": visit.env, "expires_at": expires_at}
        new = form.body(NewKey, "name", "kind", limits=typed_limits(form, "limits"), **given)
        issued = await visit.services.keys.create(visit.session, new)
    return await tenant_page(visit, tenant, issued)


@router.post("/{key_id}/rotate")
async def rotate_key(visit: Visiting, tenant: Viewed, key: _Chosen) -> Response:
    rotation = visit.form.body(Rotation, grace_seconds=visit.form.number("grace_seconds"))
    issued = await visit.services.keys.rotate(visit.session, key.id, rotation)
    return await tenant_page(visit, tenant, issued)


@router.post("/{key_id}/revoke")
async def revoke_key(visit: Visiting, tenant: Viewed, key: _Chosen) -> Response:
    await visit.services.keys.revoke(visit.session, key.id)
    return visit.done("key-revoked", f"/tenants/{tenant.id}")

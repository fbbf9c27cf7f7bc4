"""Creates, rotates and revokes a tenant's keys.

A new secret appears in the response to its form, and nowhere else.
"""

from datetime import timedelta
from typing import Annotated

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._core.bounds import Range
from tidegate._server.console.context import Context
from tidegate._server.console.pages.tenant import CurrentTenant, limits_input, tenant_page
from tidegate._server.console.routing import project_router
from tidegate._server.db.rows import not_found
from tidegate._server.db.schema import moment
from tidegate._server.features.keys.shapes import Key, NewKey, Rotation
from tidegate._server.web.fields import Uuid, validate, within

_DAYS = TypeAdapter[int](Annotated[int, *within(Range(1, 3_650))])

router = project_router("/tenants/{tenant_id}/keys")


async def _key(ctx: Context, tenant: CurrentTenant, key_id: Uuid) -> Key:
    key = await ctx.services.keys.get(ctx.workspace_id, key_id)
    if key.tenant_id != tenant.id:
        raise not_found("key")
    return key


_CurrentKey = Annotated[Key, Depends(_key)]


@router.post("")
async def create_key(ctx: Context, tenant: CurrentTenant) -> Response:
    form, issued, expires_at = ctx.form, None, None
    with form.attempt("new-key"):
        if form.text("days"):
            days = validate(_DAYS, form.number("days"), "days")
            expires_at = moment(ctx.services.clock()) + timedelta(days)
        given = {"tenant_id": tenant.id, "env": ctx.env, "expires_at": expires_at}
        new = form.body(NewKey, "name", "kind", limits=limits_input(form, "limits"), **given)
        issued = await ctx.services.keys.create(ctx.session, new)
    return await tenant_page(ctx, tenant, issued)


@router.post("/{key_id}/rotate")
async def rotate_key(ctx: Context, tenant: CurrentTenant, key: _CurrentKey) -> Response:
    rotation = ctx.form.body(Rotation, grace_seconds=ctx.form.number("grace_seconds"))
    issued = await ctx.services.keys.rotate(ctx.session, key.id, rotation)
    return await tenant_page(ctx, tenant, issued)


@router.post("/{key_id}/revoke")
async def revoke_key(ctx: Context, tenant: CurrentTenant, key: _CurrentKey) -> Response:
    await ctx.services.keys.revoke(ctx.session, key.id)
    return ctx.redirect("key-revoked", f"/tenants/{tenant.id}")

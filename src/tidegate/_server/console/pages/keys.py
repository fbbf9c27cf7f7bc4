"""Creates, edits, rotates and revokes a tenant's keys.

A new secret appears in the response to its form, and nowhere else.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Response
from pydantic import TypeAdapter

from tidegate._core.bounds import Range
from tidegate._server.console import states
from tidegate._server.console.context import Context, RequestContext
from tidegate._server.console.effects import allowance_effects
from tidegate._server.console.forms import Form, State
from tidegate._server.console.meters import read_meters
from tidegate._server.console.pages.tenant import CurrentTenant, counters_of, tenant_page
from tidegate._server.console.routing import project_router
from tidegate._server.db.rows import not_found
from tidegate._server.features.changes.service import Actor
from tidegate._server.features.keys.shapes import Key, KeyEdit, NewKey, Rotation
from tidegate._server.features.tenants.shapes import Tenant
from tidegate._server.web.fields import RangeBound, Uuid, validate, within

_DAYS = TypeAdapter[int](Annotated[int, *within(Range(1, 3_650))])
_EXPIRY = TypeAdapter[Any](RangeBound | None)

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
    async with ctx.attempt("new-key"):
        if form.text("days"):
            days = validate(_DAYS, form.number("days"), "days")
            expires_at = ctx.now + timedelta(days)
        given = {"tenant_id": tenant.id, "env": ctx.env, "expires_at": expires_at}
        new = form.body(NewKey, "name", "kind", **given, **_terms(form))
        issued = await ctx.services.keys.create(ctx.actor(), new)
    return await tenant_page(ctx, tenant, issued)


@router.post("/{key_id}/edit")
async def edit_key(ctx: Context, tenant: CurrentTenant, key: _CurrentKey) -> Response:
    form = ctx.form
    async with ctx.attempt(f"edit-{key.id}"):
        actor = await _actor_on(ctx, key, states.key_details)
        expires_at = validate(_EXPIRY, form.text("expires_at"), "expires_at")
        edit = form.body(KeyEdit, "name", expires_at=expires_at, **_terms(form))
        form.confirm(await _effects(ctx, tenant, key, edit))
        await ctx.services.keys.update(actor, key.id, edit)
        return ctx.back("saved", f"/tenants/{tenant.id}")
    return await tenant_page(ctx, tenant)


@router.post("/{key_id}/rotate")
async def rotate_key(ctx: Context, tenant: CurrentTenant, key: _CurrentKey) -> Response:
    issued = None
    async with ctx.attempt(f"rotate-{key.id}"):
        actor = await _actor_on(ctx, key, states.key_secret)
        rotation = ctx.form.body(Rotation, grace_seconds=ctx.form.number("grace_seconds"))
        issued = await ctx.services.keys.rotate(actor, key.id, rotation)
    return await tenant_page(ctx, tenant, issued)


@router.post("/{key_id}/revoke")
async def revoke_key(ctx: Context, tenant: CurrentTenant, key: _CurrentKey) -> Response:
    async with ctx.attempt(f"revoke-{key.id}"):
        await ctx.services.keys.revoke(await _actor_on(ctx, key, states.key_secret), key.id)
        return ctx.back("key-revoked", f"/tenants/{tenant.id}")
    return await tenant_page(ctx, tenant)


async def _actor_on(ctx: RequestContext, key: Key, state_of: Callable[[Key], State]) -> Actor:
    return await ctx.actor_on(partial(ctx.services.keys.get, ctx.workspace_id, key.id), state_of)


def _terms(form: Form) -> dict[str, Any]:
    has_none = form.text("permissions") == states.NO_PERMISSIONS
    return {
        "limits": form.text_or_json("limits"),
        "permissions": [] if has_none else form.names("permissions"),
        "metadata": form.text_or_json("metadata"),
    }


async def _effects(ctx: RequestContext, tenant: Tenant, key: Key, edit: KeyEdit) -> list[str]:
    counters, edited = (
        await counters_of(ctx, tenant),
        key.model_copy(update={"limits": edit.limits}),
    )
    own = list(counters.of_subjects([edited], ()))
    meters = await read_meters(ctx.services.store, ctx.namespace, own) or []
    effects = list(allowance_effects(counters.of_key(key), counters.of_key(edited), meters))
    is_over = edit.expires_at is not None and edit.expires_at <= ctx.now
    if is_over and key.status == "active":
        effects.append("That expiry has passed, so the key stops working at once.")
    elif key.status == "expired" and not is_over:
        effects.append("The key's present secret works again.")
    return effects

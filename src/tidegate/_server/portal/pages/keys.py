"""Lists, creates, renames, rotates and revokes the tenant's keys.

A new secret appears in the response to its form, and nowhere else.
"""

from functools import partial
from typing import Annotated

from fastapi import Response
from pydantic import TypeAdapter

from tidegate._core.bounds import Range
from tidegate._server.console import states
from tidegate._server.console.forms import State
from tidegate._server.features.keys.shapes import IssuedKey, Key, Rotation, Status
from tidegate._server.portal.context import Context, PortalContext
from tidegate._server.portal.routing import session_router
from tidegate._server.web.fields import Uuid, validate, within

_DAYS = TypeAdapter[int | None](Annotated[int, *within(Range(1, 3_650))] | None)
_STATUS = TypeAdapter[Status](Status)

router = session_router("keys")


@router.get("")
async def list_keys(ctx: Context) -> Response:
    return await _keys_page(ctx)


@router.post("")
async def create_key(ctx: Context) -> Response:
    issued = None
    with ctx.form.attempt("new-key"):
        form = ctx.form
        days = validate(_DAYS, form.number("days"), "days")
        # A field that was emptied asks for no permissions, and a missing one for the link's.
        permissions = (form.names("permissions") or []) if "permissions" in form.values else None
        issued = await ctx.scope.create_key(ctx.actor(), form.text("name"), days, permissions)
    return await _keys_page(ctx, issued)


@router.post("/{key_id}/rename")
async def rename_key(ctx: Context, key_id: Uuid) -> Response:
    with ctx.form.attempt(f"rename-{key_id}"):
        actor = await ctx.actor_on(partial(ctx.scope.key, key_id), _name_state)
        await ctx.scope.rename_key(actor, key_id, ctx.form.text("name"))
        return ctx.back("key-renamed", "/keys")
    return await _keys_page(ctx)


@router.post("/{key_id}/rotate")
async def rotate_key(ctx: Context, key_id: Uuid) -> Response:
    issued = None
    with ctx.form.attempt(f"rotate-{key_id}"):
        actor = await ctx.actor_on(partial(ctx.scope.rotatable_key, key_id), states.key_secret)
        rotation = ctx.form.body(Rotation, grace_seconds=ctx.form.number("grace_seconds"))
        issued = await ctx.scope.rotate_key(actor, key_id, rotation)
    return await _keys_page(ctx, issued)


@router.post("/{key_id}/revoke")
async def revoke_key(ctx: Context, key_id: Uuid) -> Response:
    with ctx.form.attempt(f"revoke-{key_id}"):
        actor = await ctx.actor_on(partial(ctx.scope.key, key_id), states.key_secret)
        await ctx.scope.revoke_key(actor, key_id)
        return ctx.back("key-revoked", "/keys")
    return await _keys_page(ctx)


async def _keys_page(ctx: PortalContext, issued: IssuedKey | None = None) -> Response:
    status = ctx.query("status", _STATUS)
    active, cap = await ctx.scope.key_room()
    return ctx.render(
        "keys.html",
        "/keys",
        keys=await ctx.scope.keys(ctx.paging(), status),
        status=status,
        active=active,
        cap=cap,
        issued=issued,
        name_state=_name_state,
    )


def _name_state(key: Key) -> State:
    return {"name": key.name or ""}

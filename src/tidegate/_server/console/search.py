"""Finds what an operator typed or pasted: a name, an external id, a key's hint, or any id."""

import re
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import select

from tidegate._core.api_keys import API_KEY_PREFIXES
from tidegate._core.errors import invalid
from tidegate._core.subjects import is_uuid
from tidegate._server.console.forms import Link
from tidegate._server.console.names import links_to
from tidegate._server.console.page_context import PageContext
from tidegate._server.db.pages import Paging
from tidegate._server.db.rows import not_found
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.workflows.tables import runs
from tidegate._server.web.fields import Name, Uuid, validate

_ID, _TEXT = TypeAdapter[str](Uuid), TypeAdapter[str](Name)
_MATCHES_OFFERED = Paging(10)
_KEYS_READ = 200
# A whole key, one shortened with any kind of dots, or its last four characters. The start of a key
# must not match, since its last four might be the end of another tenant's key.
_KEY = re.compile(r"(?:(?P<start>tg_[a-z]+_)\w{36}|(?P<cut>tg_[a-z]+_)?\w*[….*•]+)?(?P<end>\w{4})")


class TenantFilter(NamedTuple):
    """Holds the tenant that a list is narrowed to, or else the matches to choose one from."""

    id: str | None = None
    link: Link | None = None
    matches: dict[str, Link] | None = None
    has_more: bool = False


async def page_of(ctx: PageContext, text: str | None) -> str | None:
    """Returns the address of whatever has this id in the workspace, if `text` is one."""
    if not (text and is_uuid(text)):
        return None
    id = text.lower()
    query = select(*runs.c["workspace_id", "project_id", "env"]).filter_by(id=id)
    async with ctx.services.database.read() as connection:
        run = (await connection.execute(query)).first()
    if run and run.workspace_id == ctx.workspace_id:
        return f"/console/{run.project_id}/{run.env}/monitor/runs/{id}"
    kinds = dict.fromkeys(("project", "tenant", "key", "webhook", "workflow"), (id,))
    link = (await links_to(ctx, **kinds)).get(id)
    return None if link is None else link.url or ctx.url("/audit", search=id)


async def search_tenants(
    ctx: PageContext, text: str | None, paging: Paging, plan: str | None = None
) -> dict[str, Any]:
    """Returns a page of the tenants whose name or external id holds `text`, or whose key it is."""

    async def page(**filters: Any) -> dict[str, Any]:
        found = await ctx.services.tenants.page(
            ctx.workspace_id, paging, project_id=ctx.project.id, plan=plan, **filters
        )
        return found.body

    found = await page(search=text)
    if text and not found["data"] and (owners := await _owners_of(ctx, text)):
        return await page(ids=owners)
    return found


async def tenant_filter(ctx: PageContext) -> TenantFilter:
    """Reads the filter from the query: `tenant` is what was typed, and `tenant_id` was chosen."""
    if text := ctx.query("tenant"):
        return await _matching(ctx, text)
    if tenant_id := ctx.query("tenant_id", _ID):
        if (link := (await links_to(ctx, tenant=[tenant_id])).get(tenant_id)) is None:
            raise not_found("tenant")
        return TenantFilter(tenant_id, link)
    return TenantFilter()


async def tenant_in_form(ctx: PageContext) -> str:
    """Returns the id of the one tenant that the form's `tenant` field names exactly."""
    text = validate(_TEXT, ctx.form.text("tenant"), "tenant")
    exact = await _exactly(ctx, text)
    if len(exact) == 1:
        return exact[0]
    if exact:
        raise invalid("tenant", "is the name of several tenants; give the external id or the id")
    similar = (await search_tenants(ctx, text, Paging(1)))["data"]
    advice = f"; did you mean {similar[0].name}?" if similar else ""
    raise invalid("tenant", f"is no tenant's name, external id or id{advice}")


async def _matching(ctx: PageContext, text: str) -> TenantFilter:
    ids, has_more = await _exactly(ctx, text), False
    if len(ids) != 1:
        found = await search_tenants(ctx, text, _MATCHES_OFFERED)
        ids, has_more = [tenant.id for tenant in found["data"]], found["meta"]["hasMore"]
    links = await links_to(ctx, tenant=ids)
    if len(ids) == 1:
        return TenantFilter(ids[0], links.get(ids[0]))
    return TenantFilter(matches={id: links[id] for id in ids if id in links}, has_more=has_more)


async def _exactly(ctx: PageContext, text: str) -> list[str]:
    """Returns the tenant with this id or external id, or else up to two with this name."""
    c = tenants.c
    conditions = [c.id == text.lower()] if is_uuid(text) else []
    async with ctx.services.database.read() as connection:
        for condition in (*conditions, c.external_id == text, c.name == text):
            query = select(c.id).where(c.project_id == ctx.project.id, condition).limit(2)
            if found := list(await connection.scalars(query)):
                return found
    return []


async def _owners_of(ctx: PageContext, text: str) -> list[str]:
    """Returns the tenants that have a key with this hint."""
    hints = [text, f"imported {text}"]
    if key := _KEY.fullmatch(text):
        start = key["start"] or key["cut"]
        starts = [start] if start else API_KEY_PREFIXES.values()
        hints += [f"{each}…{key['end']}" for each in starts]
    c = api_keys.c
    query = select(c.tenant_id).where(c.project_id == ctx.project.id, c.hint.in_(hints))
    async with ctx.services.database.read() as connection:
        return list(await connection.scalars(query.limit(_KEYS_READ)))

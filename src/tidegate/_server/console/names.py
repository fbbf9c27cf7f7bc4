"""Turns ids into names that link to their pages, and tells namesakes apart."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from sqlalchemy import Table, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.subjects import is_uuid
from tidegate._server.console.forms import Link
from tidegate._server.console.page_context import PageContext
from tidegate._server.console.rendering import endpoint
from tidegate._server.features.audit.service import names_in_history
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.webhooks.tables import webhooks
from tidegate._server.features.workflows.tables import workflows
from tidegate._server.features.workspaces.tables import projects, secret_keys

Kind = Literal["project", "tenant", "key", "webhook", "workflow", "secret_key"]
_Fields = Mapping[str, Any]

_SOURCES: dict[Kind, tuple[Table, str | None]] = {
    "project": (projects, "/console/{id}/{env}"),
    "tenant": (tenants, "/console/{project_id}/{env}/tenants/{id}"),
    "key": (api_keys, "/console/{project_id}/{env}/tenants/{tenant_id}#keys"),
    "webhook": (webhooks, "/console/{project_id}/{env}/webhooks/{id}"),
    "workflow": (workflows, "/console/{project_id}/{env}/monitor/workflows/{id}"),
    "secret_key": (secret_keys, None),
}
_READ = ("id", "project_id", "tenant_id", "env", "name", "url", "hint", "external_id")


async def links_to(ctx: PageContext, **ids: Iterable[str | None]) -> dict[str, Link]:
    """Returns a link for each id, given by kind, that the workspace has or once had."""
    links: dict[str, Link] = {}
    async with ctx.services.database.read() as connection:
        for kind in _SOURCES:
            if wanted := {each for each in ids.get(kind, ()) if each and is_uuid(each)}:
                links |= await _links(ctx, connection, kind, wanted)
    return links


def told_apart(kind: Kind, records: Iterable[Any], env: str) -> dict[str, Link]:
    """Returns links to records that are already read. It sees only the namesakes among them."""
    return _linked(kind, [dict(record) for record in records], env, set())


async def _links(
    ctx: PageContext, connection: AsyncConnection, kind: Kind, ids: set[str]
) -> dict[str, Link]:
    table, _ = _SOURCES[kind]
    query = select(table.c.workspace_id, *(table.c[name] for name in _READ if name in table.c))
    found = await connection.execute(query.where(table.c.id.in_(ids)))
    # Asked for the workspace too, a database may walk all of its rows in place of these few.
    rows = [row._asdict() for row in found if row.workspace_id == ctx.workspace_id]
    taken = await _shared_names(connection, rows) if kind == "tenant" else set()
    links = _linked(kind, rows, ctx.env, taken)
    if gone := ids - links.keys():
        history = await names_in_history(connection, ctx.workspace_id, kind, gone)
        for id, details in history.items():  # The log holds only a URL's origin.
            name = details.get("name") or details.get("url") or "unnamed"
            links[id] = Link(str(name), None, "deleted")
    return links


async def _shared_names(connection: AsyncConnection, rows: list[dict[str, Any]]) -> set[str]:
    """Returns those of the tenants' names that another tenant of their project has too."""
    c = tenants.c
    query = select(c.name).where(
        c.project_id.in_({row["project_id"] for row in rows}),
        c.name.in_({row["name"] for row in rows}),
    )
    return set(
        await connection.scalars(query.group_by(c.project_id, c.name).having(func.count() > 1))
    )


def _linked(kind: Kind, rows: list[dict[str, Any]], env: str, taken: set[str]) -> dict[str, Link]:
    _, address = _SOURCES[kind]
    counts = Counter((row.get("tenant_id"), _name(row)) for row in rows)
    links = {}
    for row in rows:
        name = _name(row)
        is_shared = name in taken or counts[row.get("tenant_id"), name] > 1
        url = address and address.format_map({"env": env} | row)
        links[row["id"]] = Link(name, url, _mark(row) if is_shared else None)
    return links


def _name(fields: _Fields) -> str:
    return str(fields.get("name") or fields.get("hint") or endpoint(fields.get("url", "")))


def _mark(fields: _Fields) -> str:
    hint = fields.get("name") and fields.get("hint")
    return str(fields.get("external_id") or hint or f"id {fields['id'][:8]}")

"""Reads the audit log as sentences, and searches them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import select

from tidegate._core.audit_chain import AuditEntry
from tidegate._core.subjects import is_uuid
from tidegate._server.console.bounds import SEARCHED_AUDIT_ENTRIES
from tidegate._server.console.forms import Link
from tidegate._server.console.names import links_to
from tidegate._server.console.page_context import PageContext
from tidegate._server.console.rendering import id_pieces
from tidegate._server.console.wording import sentence
from tidegate._server.db.pages import Paging, write_cursor
from tidegate._server.features.audit.service import AuditFilter, names_in_history
from tidegate._server.features.webhooks.tables import webhooks
from tidegate._server.features.workflows.tables import workflows
from tidegate._server.time_sharing import one_by_one

_IN_THE_PORTAL = "tenant:"
_ENTRIES_PER_READ = 200
# An action's target is a tenant, unless the action starts with one of these.
_TARGETS = {"policy": "project", "keys": "project"} | {
    kind: kind for kind in ("project", "key", "webhook", "workflow", "secret_key")
}


class Line(NamedTuple):
    """An audit entry in words. `text` and `actor` hold ids, which `links` has names for."""

    entry: AuditEntry
    text: str
    actor: str
    links: dict[str, Link]

    def holds(self, words: Sequence[str]) -> bool:
        written = f"{self.text} {self.actor}"
        names = (
            self.links[each].text if each in self.links else each for each in id_pieces(written)
        )
        searched = f"{''.join(names)} {written} {self.entry.action}".casefold()
        return all(word in searched for word in words)


async def read_history(
    ctx: PageContext, paging: Paging, only: AuditFilter, search: str | None = None
) -> dict[str, Any]:
    """Returns a page of lines, newest first.

    A search matches the words that are shown, so it reads a bounded number of entries for each
    page. `meta.searched` is how many, if it stopped for that reason.
    """
    size, words = int(paging.limit or 0), (search or "").casefold().split()
    lines: list[Line] = []
    paging, searched = paging._replace(limit=_ENTRIES_PER_READ if words else size), 0
    while True:
        page = await ctx.services.audit.page(ctx.workspace_id, paging, only, newest_first=True)
        entries, meta = page.body["data"], page.body["meta"]
        lines += [
            line async for line in one_by_one(await _lines(ctx, entries)) if line.holds(words)
        ]
        searched += len(entries)
        if len(lines) > size:
            cursor = write_cursor("audit", lines[size - 1].entry.sequence)
            return {"data": lines[:size], "meta": {"hasMore": True, "nextCursor": cursor}}
        if len(lines) == size or not meta["hasMore"]:
            return {"data": lines, "meta": meta}
        if searched >= SEARCHED_AUDIT_ENTRIES:
            return {"data": lines, "meta": meta | {"searched": searched}}
        paging = paging._replace(cursor=meta["nextCursor"])


async def _lines(ctx: PageContext, entries: Sequence[AuditEntry]) -> list[Line]:
    ids: dict[str, list[str | None]] = {kind: [] for kind in ("tenant", *_TARGETS.values())}
    for entry in entries:
        ids[_TARGETS.get(entry.action.partition(".")[0], "tenant")].append(entry.target_id)
        ids["project"].append(entry.project_id)
        ids["secret_key"].append(entry.actor)
        ids["tenant"].append(entry.actor.partition(_IN_THE_PORTAL)[2])
    owners = await _owners(ctx, ids)
    for entry in entries:
        details = entry.details if isinstance(entry.details, dict) else {}
        ids["key"].append(str(details.get("key_id")))
        if isinstance(details.get("tenant_id"), str):
            owners[entry.target_id] = details["tenant_id"]
    ids["tenant"] += owners.values()
    links = await links_to(ctx, **ids)
    links |= dict(_retried_run(each) for each in entries if each.action == "workflow.run_retried")
    return [
        Line(entry, sentence(entry, owners.get(entry.target_id)), _actor(entry), links)
        async for entry in one_by_one(entries)
    ]


def _retried_run(entry: AuditEntry) -> tuple[str, Link]:
    details = entry.details if isinstance(entry.details, dict) else {}
    id, env = str(details.get("run_id")), details.get("env")
    return id, Link("a run", f"/console/{entry.project_id}/{env}/monitor/runs/{id}")


async def _owners(ctx: PageContext, ids: dict[str, list[str | None]]) -> dict[str, str | None]:
    """Returns the tenant of each webhook and workflow, which not all of their entries name."""
    owners: dict[str, str | None] = {}
    for kind, table in (("webhook", webhooks), ("workflow", workflows)):
        if wanted := {each for each in ids[kind] if each and is_uuid(each)}:
            query = select(*table.c["id", "tenant_id"]).where(table.c.id.in_(wanted))
            async with ctx.services.database.read() as connection:
                owners |= {row.id: row.tenant_id for row in await connection.execute(query)}
                gone = wanted - owners.keys()
                history = await names_in_history(connection, ctx.workspace_id, kind, gone)
            owners |= {id: str(each.get("tenant_id") or "") for id, each in history.items()}
    return owners


def _actor(entry: AuditEntry) -> str:
    if entry.actor.startswith(_IN_THE_PORTAL):
        return f"{entry.actor.removeprefix(_IN_THE_PORTAL)}, in the portal"
    return "Command line" if entry.actor == "cli" else entry.actor

"""Appends to a workspace's audit log, lists it and verifies its chain."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.audit_chain import AuditEntry, ChainCheck, canonical_json, entry_hash
from tidegate._server.db.database import Database
from tidegate._server.db.pages import Page, Paging, read_page
from tidegate._server.features.audit.tables import audit_entries
from tidegate._server.time_sharing import one_by_one

_ENTRIES_PER_READ = 500
_SEQUENCE = audit_entries.c.sequence
# Every change runs these, so they are built once.
_APPEND = audit_entries.insert()
_HEAD = (
    select(_SEQUENCE, audit_entries.c.hash)
    .where(audit_entries.c.workspace_id == bindparam("workspace_id"))
    .order_by(_SEQUENCE.desc())
    .limit(1)
)


async def chain_head(connection: AsyncConnection, workspace_id: str) -> tuple[int, str | None]:
    """Returns the last entry's sequence and hash."""
    row = (await connection.execute(_HEAD, {"workspace_id": workspace_id})).first()
    return (0, None) if row is None else (row.sequence, row.hash)


async def append_entry(connection: AsyncConnection, entry: AuditEntry, previous: str | None) -> str:
    """Stores the entry and returns its hash. The caller must hold the workspace's lock."""
    entry.hash = entry_hash(entry, previous)
    row = msgspec.structs.asdict(entry) | {"details": canonical_json(entry.details)}
    await connection.execute(_APPEND, row)
    return entry.hash


async def names_in_history(
    connection: AsyncConnection, workspace_id: str, kind: str, ids: Iterable[str]
) -> dict[str, dict[str, Any]]:
    """Returns the details that each record had when it was deleted, or else when it was created."""
    c = audit_entries.c
    query = select(audit_entries).where(
        c.workspace_id == workspace_id,
        c.target_id.in_(set(ids)),
        c.action.in_([f"{kind}.created", f"{kind}.deleted"]),
    )
    entries = sorted(map(_entry, await connection.execute(query)), key=lambda each: each.sequence)
    return {each.target_id: each.details for each in entries if isinstance(each.details, dict)}


class AuditFilter(NamedTuple):
    project_id: str | None = None
    kind: str | None = None
    """An action, or its start, such as `key`."""
    actor: str | None = None
    target_id: str | None = None
    tenant_id: str | None = None
    """Selects the entries about the tenant, and those whose details name it."""
    after: int = 0

    def conditions(self) -> list[ColumnElement[bool]]:
        c = audit_entries.c
        equal = {"project_id": self.project_id, "actor": self.actor, "target_id": self.target_id}
        found = [c[name] == value for name, value in equal.items() if value]
        if self.kind:
            found.append(c.action.startswith(self.kind, autoescape=True))
        if self.tenant_id:
            found.append((c.target_id == self.tenant_id) | c.details.contains(self.tenant_id))
        return [*found, c.sequence > self.after] if self.after else found


class Audit:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def page(
        self,
        workspace_id: str,
        paging: Paging,
        only: AuditFilter | None = None,
        *,
        newest_first: bool = False,
    ) -> Page:
        query = select(audit_entries).where(
            audit_entries.c.workspace_id == workspace_id, *(only.conditions() if only else ())
        )
        async with self._database.read() as connection:
            return await read_page(
                connection, query, [_SEQUENCE], "audit", paging, _entry, newest_first=newest_first
            )

    async def verify(self, workspace_id: str, kept_head: str | None = None) -> dict[str, Any]:
        """Checks the chain in short reads, so that a long one holds no memory or connection."""
        check = ChainCheck(kept_head)
        rest = whole = select(audit_entries).where(audit_entries.c.workspace_id == workspace_id)
        while True:
            async with self._database.read() as connection:
                result = await connection.execute(rest.order_by(_SEQUENCE).limit(_ENTRIES_PER_READ))
                rows = result.all()
            async for row in one_by_one(rows):
                check.add(_entry(row))
            if len(rows) < _ENTRIES_PER_READ:
                return check.result()
            rest = whole.where(rows[-1].sequence < _SEQUENCE)


def _entry(row: Any) -> AuditEntry:
    entry = AuditEntry(*row)
    with suppress(msgspec.DecodeError):  # Damaged details stay text, and fail the check.
        entry.details = msgspec.json.decode(entry.details)
    return entry

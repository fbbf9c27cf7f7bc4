from contextlib import suppress
from typing import Any

import msgspec
from sqlalchemy import bindparam, select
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
    """The last entry's sequence and hash."""
    row = (await connection.execute(_HEAD, {"workspace_id": workspace_id})).first()
    return (0, None) if row is None else (row.sequence, row.hash)


async def append_entry(connection: AsyncConnection, entry: AuditEntry, previous: str | None) -> str:
    """Store the entry and return its hash. The caller holds the workspace's lock."""
    entry.hash = entry_hash(entry, previous)
    row = msgspec.structs.asdict(entry) | {"details": canonical_json(entry.details)}
    await connection.execute(_APPEND, row)
    return entry.hash


class Audit:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def page(self, workspace_id: str, paging: Paging, *, newest_first: bool = False) -> Page:
        query = select(audit_entries).where(audit_entries.c.workspace_id == workspace_id)
        async with self._database.read() as connection:
            return await read_page(
                connection, query, [_SEQUENCE], "audit", paging, _entry, newest_first=newest_first
            )

    async def verify(self, workspace_id: str, kept_head: str | None = None) -> dict[str, Any]:
        """Each read is short, so a long chain holds neither memory nor a connection."""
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

"""Reads the feed.

A snapshot's pages are read at different times. That is safe, because the changes then start from
before its first page, and each sends its subject's present state.
"""

import re
from collections.abc import Collection
from typing import Any

from sqlalchemy import Select, Table, func, literal, or_, select, tuple_
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.api_keys import Digests, KeyRecord, TenantRecord
from tidegate._core.errors import invalid
from tidegate._core.feed import FeedPage
from tidegate._core.subjects import UUID_PATTERN
from tidegate._server.db.database import Database
from tidegate._server.db.engines import is_among
from tidegate._server.db.schema import Id
from tidegate._server.features.changes.tables import feed_entries
from tidegate._server.features.feed import records
from tidegate._server.features.keys.digests import stored_forms
from tidegate._server.features.keys.tables import api_keys
from tidegate._server.features.policies.service import document_of, read_policy
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.workspaces.projects import find_project
from tidegate._server.features.workspaces.tables import projects
from tidegate._server.time_sharing import one_by_one

RECORDS_PER_PAGE = 1_000
_ROWS_PER_STEP = 250

# The last change seen. In a snapshot, then also the table being read and its last row.
_CURSOR = re.compile(rf"([0-9]{{1,18}})(?:\.([tk])\.([0-9]{{1,18}})\.({UUID_PATTERN}))?")

_After = tuple[int, str] | None


class Feed:
    """Reads a project's policy, tenants and keys: first as a snapshot, then as changes."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def read(self, workspace_id: str, project_id: str, cursor: str | None) -> FeedPage:
        parts = _CURSOR.fullmatch(cursor) if cursor else None
        if cursor and not parts:
            raise invalid("cursor", "must be the cursor of this feed's last page")
        async with self._database.read_for_traffic() as connection:
            await find_project(connection, workspace_id, project_id)
            if parts is None:
                return await _first_page(connection, project_id)
            sequence, after = int(parts[1]), (int(parts[3]), parts[4]) if parts[3] else None
            read = {"t": _tenant_page, "k": _key_page}.get(parts[2])
            if read is not None:
                return await read(connection, project_id, sequence, after)
            return await _change_page(connection, project_id, sequence)

    async def head(self, workspace_id: str, project_id: str) -> int:
        """Returns the sequence of a project's last change, or raises NOT_FOUND."""
        async with self._database.read_for_traffic() as connection:
            await find_project(connection, workspace_id, project_id)
            return (await _heads(connection, [project_id])).get(project_id, 0)

    async def heads(self, project_ids: Collection[str]) -> dict[str, int]:
        """Returns the sequence of each project's last change. A deleted project is left out."""
        async with self._database.read_for_traffic() as connection:
            return await _heads(connection, project_ids)

    async def look_up(
        self, project_id: str, digests: Digests
    ) -> tuple[KeyRecord, TenantRecord] | None:
        forms = stored_forms(digests, project_id)
        either = or_(api_keys.c.digest.in_(forms), api_keys.c.previous_digest.in_(forms))
        # The project is compared here, or SQLite might scan its keys and skip the digests' indexes.
        query = records.KEYS.add_columns(api_keys.c.project_id).where(either)
        async with self._database.read_for_traffic() as connection:
            rows = [row for row in await connection.execute(query) if row.project_id == project_id]
            if not rows:
                return None
            row = max(rows, key=lambda each: each.revoked_at is not None)
            owners = await records.read_tenants(connection, [row.tenant_id])
        return (records.key_record(row[:-1]), owners[0]) if owners else None


async def _heads(connection: AsyncConnection, project_ids: Collection[str]) -> dict[str, int]:
    last = select(func.max(feed_entries.c.sequence)).where(
        feed_entries.c.project_id == projects.c.id
    )
    wanted = is_among(connection, projects.c.id, project_ids)
    query = select(projects.c.id, last.scalar_subquery()).where(wanted)
    return {project_id: head or 0 for project_id, head in await connection.execute(query)}


async def _first_page(connection: AsyncConnection, project_id: str) -> FeedPage:
    sequence = (await _heads(connection, [project_id])).get(project_id, 0)
    page = await _tenant_page(connection, project_id, sequence, None)
    page.reset, page.policy = True, await document_of(await read_policy(connection, project_id))
    return page


async def _tenant_page(
    connection: AsyncConnection, project_id: str, sequence: int, after: _After
) -> FeedPage:
    query = _next_rows(select(*tenants.c["id", "position"]), tenants, project_id, after)
    rows = (await connection.execute(query)).all()
    ids = [tenant_id async for tenant_id, _ in one_by_one(rows, _ROWS_PER_STEP)]
    fit = await records.how_many_fit(connection, ids)
    if fit < len(rows) or fit == RECORDS_PER_PAGE:
        cursor = f"{sequence}.t.{rows[fit - 1].position}.{ids[fit - 1]}"
        page = FeedPage(cursor=cursor, sequence=sequence, more=True)
    else:
        page = await _key_page(connection, project_id, sequence, None)
    page.tenants = await records.read_tenants(connection, ids[:fit])
    return page


async def _key_page(
    connection: AsyncConnection, project_id: str, sequence: int, after: _After
) -> FeedPage:
    found = await connection.execute(_next_rows(records.KEYS, api_keys, project_id, after))
    rows = [row async for row in one_by_one(found, _ROWS_PER_STEP)]
    if len(rows) == RECORDS_PER_PAGE:
        cursor, more = f"{sequence}.k.{rows[-1].position}.{rows[-1].id}", True
    else:
        cursor, more = (
            str(sequence),
            await _heads(connection, [project_id]) != {project_id: sequence},
        )
    keys = await records.key_records(rows)
    return FeedPage(cursor=cursor, sequence=sequence, more=more, keys=keys)


def _next_rows(
    query: Select[*tuple[Any, ...]], table: Table, project_id: str, after: _After
) -> Select[*tuple[Any, ...]]:
    order = table.c["position", "id"].values()
    if after is not None:
        last = tuple_(literal(after[0], table.c.position.type), literal(after[1], Id))
        query = query.where(tuple_(*order) > last)
    return query.where(table.c.project_id == project_id).order_by(*order).limit(RECORDS_PER_PAGE)


async def _change_page(connection: AsyncConnection, project_id: str, seen: int) -> FeedPage:
    number = feed_entries.c.sequence
    query = select(feed_entries).where(feed_entries.c.project_id == project_id, number >= seen)
    found = (await connection.execute(query.order_by(number).limit(RECORDS_PER_PAGE))).all()
    # Either the entries after the cursor are no longer kept, or it is from before a restore.
    if found[0].sequence > seen + 1 if found else seen:
        return await _first_page(connection, project_id)
    new = [entry async for entry in one_by_one(found, _ROWS_PER_STEP) if entry.sequence > seen]
    if not new:
        return FeedPage(cursor=str(seen), sequence=seen)
    sent = new[: await records.how_many_fit(connection, [entry.subject_id for entry in new])]
    page = FeedPage(cursor=str(sent[-1].sequence), sequence=sent[-1].sequence)
    page.more = len(sent) < len(new) or len(found) == RECORDS_PER_PAGE
    tenant_ids = {entry.subject_id for entry in sent if entry.kind == "tenant"}
    page.keys = await records.read_keys(connection, {e.subject_id for e in sent if e.kind == "key"})
    page.tenants = await records.read_tenants(connection, tenant_ids)
    page.removed_tenants = sorted(tenant_ids - {tenant.id for tenant in page.tenants})
    if any(entry.kind == "policy" for entry in sent):
        page.policy = await document_of(await read_policy(connection, project_id))
    return page

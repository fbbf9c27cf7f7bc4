"""Publishes events, with no audit entry and no workspace lock, and reads the ledger."""

import uuid
from collections.abc import Sequence
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import bindparam, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError
from tidegate._core.events import PublishedEvent
from tidegate._core.lists import page_size
from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.group_commit import GroupCommit
from tidegate._server.db.pages import Page, Paging, read_cursor, read_page, write_cursor
from tidegate._server.db.rows import not_found
from tidegate._server.features.events.ledger import Event, Ledger, is_repeat, stored_event
from tidegate._server.features.events.tables import event_ledgers, events
from tidegate._server.features.storage.service import StorageBound
from tidegate._server.features.tenants.scopes import Scope, scope_of
from tidegate._server.features.tenants.tables import tenants
from tidegate._server.features.workspaces.tables import projects
from tidegate._server.time_sharing import off_loop_if_large

MAX_LEDGER_PAGE_BYTES = 5 * MB

_SURFACE = "events"
# A deleted project's events stay until retention removes them. Unlike a join, this is a look-up
# under any statistics.
_HAS_PROJECT = (
    select(projects.c.id).where(projects.c.id == events.c.project_id).scalar_subquery().is_not(None)
)
_OWNERS = select(*tenants.c["id", "project_id", "workspace_id"]).where(
    tenants.c.id.in_(bindparam("tenants", expanding=True))
)


class Receipt(NamedTuple):
    """Says that an event is committed, and whether this call is what published it."""

    id: str
    is_new: bool


Outcomes = list[Receipt | TidegateError]


class Events:
    def __init__(self, database: Database, ledger: Ledger, undelivered: StorageBound) -> None:
        self._undelivered = undelivered
        self._database = database
        self._ledger = ledger
        self._commits = GroupCommit[Sequence[PublishedEvent], Outcomes](
            database, self._write_batches, count=len
        )

    async def publish(self, workspace_id: str, event: PublishedEvent) -> Receipt:
        """Commits an event with its deliveries, or raises the reason that it was refused."""
        [outcome] = await self.publish_batch(workspace_id, [event])
        if isinstance(outcome, TidegateError):
            raise outcome
        return outcome

    async def publish_batch(self, workspace_id: str, batch: Sequence[PublishedEvent]) -> Outcomes:
        """Commits events in order, in one transaction. A refused one does not stop the others."""
        return await self._commits.submit(workspace_id, batch) if batch else []

    async def aclose(self) -> None:
        await self._commits.aclose()

    async def page(
        self,
        workspace_id: str,
        paging: Paging,
        *,
        project_id: str | None = None,
        tenant_id: str | None = None,
        env: str | None = None,
        type: str | None = None,
    ) -> Page:
        position = events.c.position
        after = read_cursor(paging.cursor, _SURFACE, 1)[0] if paging.cursor else 0
        ledger = select(event_ledgers).filter_by(workspace_id=workspace_id)
        async with self._database.read() as connection:
            scope = await _scope(connection, workspace_id, project_id, tenant_id, env)
            # An event's tenant id may come from ingest, unchecked, so it implies no other owner.
            where = scope.by_every_owner(events)
            if not project_id:
                where.append(_HAS_PROJECT)
            if type:
                where.append(events.c.type == type)
            sizes = select(position, func.length(events.c.body)).where(*where, position > after)
            ahead = await connection.execute(
                sizes.order_by(position).limit(page_size(paging.limit))
            )
            totals = accumulate(size for _, size in ahead)
            fitting = sum(total <= MAX_LEDGER_PAGE_BYTES for total in totals)
            query = select(position, events.c.project_id, events.c.body).where(*where)
            page = await read_page(
                connection, query, [position], _SURFACE, paging._replace(limit=fitting), tuple
            )
            # Read last, so that a removal during the reading is disclosed too.
            state = (await connection.execute(ledger)).first()
        rows = page.body["data"]
        page.body["data"] = [_shown(*row[1:]) for row in rows]
        page.body["meta"] |= {
            "resumeCursor": write_cursor(_SURFACE, rows[-1][0] if rows else after),
            "pruned": bool(paging.cursor and state and after < state.pruned_position),
        }
        return page

    async def _write_batches(
        self,
        connection: AsyncConnection,
        workspace_id: str,
        batches: Sequence[Sequence[PublishedEvent]],
    ) -> list[Outcomes]:
        outcomes = iter(await self._write(connection, workspace_id, list(chain(*batches))))
        return [list(islice(outcomes, len(batch))) for batch in batches]

    async def _write(
        self, connection: AsyncConnection, workspace_id: str, published: Sequence[PublishedEvent]
    ) -> Outcomes:
        # Deleting a tenant takes this lock too, so one that is found stays until the commit.
        await lock_ledger(connection, workspace_id)
        tenant_ids = list({each.tenant_id for each in published})
        project_of = {
            row.id: row.project_id
            for row in await connection.execute(_OWNERS, {"tenants": tenant_ids})
            if row.workspace_id == workspace_id
        }
        bodies: dict[tuple[str, str], bytes] = {}
        if chosen_ids := {each.id for each in published if each.id}:
            same = select(*events.c["project_id", "id", "body"]).where(
                events.c.project_id.in_(set(project_of.values())), events.c.id.in_(chosen_ids)
            )
            bodies = {(row.project_id, row.id): row.body for row in await connection.execute(same)}

        new: dict[tuple[str, str], Event] = {}
        results: Outcomes = []
        waiting = await self._undelivered.held(connection, project_of)
        for each in published:
            if each.tenant_id not in project_of:
                results.append(not_found("tenant"))
                continue
            name = (project_of[each.tenant_id], each.id or str(uuid.uuid4()))
            fields: dict[str, Any] = msgspec.structs.asdict(each) | {"id": name[1]}
            event = Event(project_id=name[0], **fields)
            earlier = stored_event(name[0], bodies[name]) if name in bodies else new.get(name)
            if earlier is None and waiting[each.tenant_id, each.env] >= self._undelivered.max_bytes:
                results.append(self._undelivered.refusal())
            elif earlier is None:
                new[name] = event
                results.append(Receipt(event.id, is_new=True))
            elif await off_loop_if_large(
                len(event.data) + len(earlier.data), is_repeat, event, earlier
            ):
                results.append(Receipt(event.id, is_new=False))
            else:
                message = f"Event {event.id} was already published, with different content."
                results.append(TidegateError("CONFLICT", message, {"eventId": event.id}))
        await self._ledger.append_locked(connection, workspace_id, list(new.values()))
        return results


async def _scope(
    connection: AsyncConnection,
    workspace_id: str,
    project_id: str | None,
    tenant_id: str | None,
    env: str | None,
) -> Scope:
    """Returns whose events to list. A deleted tenant is allowed, since its events stay."""
    if tenant_id and await _has_events(connection, workspace_id, tenant_id):
        scope = await scope_of(connection, workspace_id, project_id, None, env)
        return scope._replace(tenant_id=tenant_id)
    return await scope_of(connection, workspace_id, project_id, tenant_id, env)


async def _has_events(connection: AsyncConnection, workspace_id: str, tenant_id: str) -> bool:
    query = select(events.c.position).filter_by(workspace_id=workspace_id, tenant_id=tenant_id)
    first = query.where(_HAS_PROJECT).order_by(events.c.position).limit(1)
    return await connection.scalar(first) is not None


def _shown(project_id: str, body: bytes) -> dict[str, Any]:
    """Returns an event for a list. Its `data` stays the `msgspec.Raw` JSON that receivers get."""
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    data = fields.pop("data")
    shown = {name: msgspec.json.decode(value) for name, value in fields.items()}
    return shown | {"project_id": project_id, "data": data}

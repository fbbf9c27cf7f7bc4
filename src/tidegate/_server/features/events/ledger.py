"""Appends events. Positions are given under a lock held until the commit, so they follow it."""

import uuid
from collections.abc import Awaitable, Callable, Sequence
from operator import attrgetter
from typing import Any

import msgspec
from sqlalchemy import bindparam, text
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.events import encode_data, is_same_data
from tidegate._counters.clock import Clock
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.schema import Id, moment, rfc_3339
from tidegate._server.features.events.tables import events
from tidegate._server.time_sharing import in_steps, step_size

# Both databases spell this alike, so it is built once.
_TAKE_POSITIONS = text(
    "INSERT INTO event_ledgers (workspace_id, last_position, pruned_position) "
    "VALUES (:workspace_id, :count, 0) ON CONFLICT (workspace_id) "
    "DO UPDATE SET last_position = event_ledgers.last_position + excluded.last_position "
    "RETURNING last_position"
).bindparams(bindparam("workspace_id", type_=Id))


class Event(msgspec.Struct, kw_only=True, gc=False):
    """An event on its way into the ledger. `append` fills in `position` and `body`."""

    id: str
    project_id: str
    tenant_id: str | None
    env: str
    type: str
    data: bytes
    position: int = 0
    body: bytes = b""


class _Body(msgspec.Struct, gc=False):
    """What a receiver gets. A stored format."""

    id: str
    type: str
    timestamp: str
    tenant_id: str | None
    env: str
    data: msgspec.Raw


EventHook = Callable[[AsyncConnection, str, Sequence[Event]], Awaitable[None]]
"""Takes a workspace's id and its new events, in order. It may append more."""


def own_event(type: str, project_id: str, tenant_id: str | None, env: str, data: Any) -> Event:
    return Event(
        id=str(uuid.uuid4()),
        project_id=project_id,
        tenant_id=tenant_id,
        env=env,
        type=type,
        data=encode_data(data),
    )


def stored_event(project_id: str, body: bytes) -> Event:
    """Reads an event back from the body that the ledger keeps."""
    fields = msgspec.structs.asdict(msgspec.json.decode(body, type=_Body))
    del fields["timestamp"]
    return Event(project_id=project_id, data=bytes(fields.pop("data")), **fields)


def is_repeat(event: Event, earlier: Event) -> bool:
    """Returns whether an event has the content of an earlier one with its id."""
    labels = attrgetter("tenant_id", "env", "type")
    return labels(event) == labels(earlier) and is_same_data(event.data, earlier.data)


class Ledger:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.hooks: list[EventHook] = []
        """These run inside the events' transaction, under the ledger's lock."""

    async def append(
        self, connection: AsyncConnection, workspace_id: str, new: Sequence[Event]
    ) -> None:
        """Writes the events, and all that follows from them, in the caller's transaction."""
        if new:
            await lock_ledger(connection, workspace_id)
        await self.append_locked(connection, workspace_id, new)

    async def append_locked(
        self, connection: AsyncConnection, workspace_id: str, new: Sequence[Event]
    ) -> None:
        """Does what `append` does, for a caller that already holds the ledger's lock."""
        async for step in in_steps(new, step_size(len(event.data) for event in new)):
            await self._append_step(connection, workspace_id, step)

    async def _append_step(
        self, connection: AsyncConnection, workspace_id: str, new: Sequence[Event]
    ) -> None:
        counted = {"workspace_id": workspace_id, "count": len(new)}
        end = (await connection.execute(_TAKE_POSITIONS, counted)).scalar_one()
        now, rows = self.clock(), []
        at = rfc_3339(moment(now))
        for position, event in enumerate(new, end - len(new) + 1):
            data = msgspec.Raw(event.data)
            body = _Body(event.id, event.type, at, event.tenant_id, event.env, data)
            event.position, event.body = position, msgspec.json.encode(body)
            row = msgspec.structs.asdict(event) | {"workspace_id": workspace_id, "created_ms": now}
            del row["data"]
            rows.append(row)
        await connection.execute(events.insert(), rows)
        for hook in self.hooks:
            await hook(connection, workspace_id, new)

"""Stores new runs with their inputs, within each tenant's bounds in bytes.

A small input is part of its run's row, and is always kept. A larger one is counted, and is stored
once if several runs share it. Accepted and refused runs have separate bounds, so that a flood of
refusals can't take the room of real work.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Column, LargeBinary, ScalarSelect, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.bounds import MB
from tidegate._server.db.database import Database
from tidegate._server.db.removal import delete_in_steps
from tidegate._server.features.storage.service import StorageBound
from tidegate._server.features.storage.tables import stored_bytes
from tidegate._server.features.workflows.queues import Queue
from tidegate._server.features.workflows.run_request import RunRequest
from tidegate._server.features.workflows.tables import run_inputs, runs
from tidegate._server.time_sharing import in_steps, step_size

MAX_REFUSED_INPUT_BYTES = 32 * MB
_SHARED_PER_STEP = 100

_r = runs.c
_SHARED = select(run_inputs.c.body).where(run_inputs.c.id == _r.input_id).scalar_subquery()
INPUT = func.coalesce(_SHARED, _r.input, type_=LargeBinary)
"""A run's input, wherever it is stored."""
IS_DROPPED = _r.input_bytes.is_not(None) & _r.input_id.is_(None)

NewRun = tuple[RunRequest, dict[str, Any]]
"""A request, and its row without the input."""


def _sum_of(size: Column[Any]) -> ScalarSelect[Any]:
    theirs = (_r.tenant_id == stored_bytes.c.tenant_id) & (_r.env == stored_bytes.c.env)
    return select(func.sum(size)).where(theirs, size.is_not(None)).scalar_subquery()


class Inputs:
    """Writes the rows of new runs. The caller holds their queue's lock."""

    def __init__(self, max_bytes: int) -> None:
        self.accepted = StorageBound("run inputs", max_bytes, _sum_of(_r.accepted_bytes))
        self.refused = StorageBound(
            "refused inputs", MAX_REFUSED_INPUT_BYTES, _sum_of(_r.refused_bytes)
        )

    async def refuse_if_full(
        self, connection: AsyncConnection, queue: Queue, requests: Sequence[RunRequest]
    ) -> None:
        """Sets `storage_error` on each request that would add to a tenant that is at its bound."""
        adding = [request for request in requests if request.added_bytes and not request.verdict]
        if adding and await _room(self.accepted, connection, queue) <= 0:
            for request in adding:
                request.storage_error = self.accepted.refusal()

    async def store_accepted(
        self, connection: AsyncConnection, queue: Queue, new: Sequence[NewRun]
    ) -> None:
        added = await _insert(connection, new, "accepted_bytes", None)
        await self.accepted.add(connection, {(queue.tenant_id, queue.env): added})

    async def store_refused(
        self, connection: AsyncConnection, queue: Queue, new: Sequence[NewRun]
    ) -> None:
        """Stores every run, but drops the inputs that don't fit."""
        is_adding = any(request.added_bytes for request, _ in new)
        room = await _room(self.refused, connection, queue) if is_adding else None
        added = await _insert(connection, new, "refused_bytes", room)
        await self.refused.add(connection, {(queue.tenant_id, queue.env): added})


async def delete_unused_inputs(database: Database) -> None:
    is_used = select(_r.input_id).where(_r.input_id == run_inputs.c.id).exists()
    async with database.read() as connection:  # The search is long, and so takes no write lock.
        unused = (await connection.scalars(select(run_inputs.c.id).where(~is_used))).all()
    async for ids in in_steps(unused, _SHARED_PER_STEP):
        await delete_in_steps(database, run_inputs, run_inputs.c.id.in_(ids), len(ids) + 1)


async def _room(bound: StorageBound, connection: AsyncConnection, queue: Queue) -> int:
    held = await bound.held(connection, [queue.tenant_id])
    return bound.max_bytes - held[queue.tenant_id, queue.env]


async def _insert(
    connection: AsyncConnection, new: Sequence[NewRun], counted_as: str, room: int | None
) -> int:
    """Inserts the runs, with the inputs that fit in `room`. Returns the bytes that it added."""
    rows: list[dict[str, Any]] = []
    total = 0
    for request, row in new:
        body, shared, added = request.input.body, request.shared_input, request.added_bytes
        stored: dict[str, Any] = {"input": b"", "input_id": None, "input_bytes": len(body)}
        if added and room is not None and total + added > room:
            added = 0
        elif shared is None:
            stored |= {"input": body, "input_bytes": None}
        else:
            if added:
                await connection.execute(run_inputs.insert(), {"id": shared.id, "body": body})
            stored["input_id"], shared.is_stored = shared.id, True
        total += added
        rows.append(row | stored | {counted_as: added or None})
    async for step in in_steps(rows, step_size(len(row["input"]) for row in rows)):
        await connection.execute(runs.insert(), step)
    return total

"""Locks, orders and stores a tenant's queue of runs in one env, and wakes its consumer."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, bindparam, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._counters.clock import Clock
from tidegate._server.db.database import after_commit
from tidegate._server.features.workflows.tables import run_queues, runs
from tidegate._server.outbound.wakeups import Wakeups

TOPIC = "runs"

_POSITIONS_PER_MS = 1_000


class Queue(msgspec.Struct, gc=False):
    """Holds a locked row of `run_queues`."""

    id: str
    workspace_id: str
    project_id: str
    tenant_id: str
    env: str
    last_position: int
    waiting: int
    turn: int
    release_ms: int | None
    retry_ms: int | None
    due_ms: int | None
    lease: str | None

    @property
    def owners(self) -> dict[str, Any]:
        names = ("workspace_id", "project_id", "tenant_id", "env")
        return {"queue_id": self.id} | {name: getattr(self, name) for name in names}

    @property
    def wake_ms(self) -> int | None:
        """Returns the time at which another run becomes ready by itself, if any does."""
        return min((ms for ms in (self.release_ms, self.retry_ms) if ms is not None), default=None)


_THIS = run_queues.c.id == bindparam("queue")
_LOCK = select(*run_queues.c[Queue.__struct_fields__]).where(_THIS).with_for_update()
_STORE = run_queues.update().where(_THIS)
_STATE = Queue.__struct_fields__[Queue.__struct_fields__.index("last_position") :]


def queue_id_of(tenant_id: str, env: str) -> str:
    return str(uuid.uuid5(uuid.UUID(tenant_id), env))


def first_position_at(ms: int) -> int:
    return max(ms, 0) * _POSITIONS_PER_MS


def in_stage(stage: str) -> ColumnElement[bool]:
    """Selects the runs at a stage, in the queue whose id is bound to `queue`."""
    return (runs.c.stage == stage) & (runs.c.queue_id == bindparam("queue"))


async def lock_queue(connection: AsyncConnection, queue_id: str) -> Queue | None:
    """Locks a queue's row and returns it, or None if its tenant is gone."""
    row = (await connection.execute(_LOCK, {"queue": queue_id})).first()
    return None if row is None else Queue(*row)


class Queues:
    def __init__(self, wakeups: Wakeups, clock: Clock) -> None:
        self.clock = clock
        self.listeners: list[Callable[[str, bool], None]] = []
        """Each is told the id of a queue that has more work, and whether it is leased."""
        self._wakeups = wakeups
        self._last_position = 0

    def next_position(self, queue: Queue) -> int:
        """Returns a new run's position, which follows the clock.

        Positions always rise within a queue, and on one node.
        """
        taken = max(queue.last_position, self._last_position)
        position = max(taken + 1, first_position_at(self.clock()))
        queue.last_position = self._last_position = position
        return position

    async def store(
        self, connection: AsyncConnection, queue: Queue, *, has_work: bool = False
    ) -> None:
        """Writes a queue back. With `has_work`, its consumer is woken after the commit."""
        if queue.lease is None:
            times = (queue.due_ms, queue.wake_ms, self.clock() if has_work else None)
            queue.due_ms = min((ms for ms in times if ms is not None), default=None)
            if has_work or queue.wake_ms:
                self._wakeups.wake_after_commit(connection, TOPIC)
        elif has_work:
            queue.turn += 1
        for listener in self.listeners if has_work else ():
            after_commit(connection, partial(listener, queue.id, queue.lease is not None))
        state = {name: getattr(queue, name) for name in _STATE}
        await connection.execute(_STORE, state | {"queue": queue.id})

"""Makes control changes.

The workspace's lock, the change, its audit entry and its feed entry are one transaction. This
node's caches are told after the commit, and before the caller is.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol
from weakref import WeakValueDictionary

import msgspec
from sqlalchemy import bindparam, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._core.audit_chain import AuditEntry
from tidegate._core.errors import TidegateError
from tidegate._counters.clock import Clock
from tidegate._server.db.database import Database
from tidegate._server.db.engines import STATEMENT_TIMEOUT_SECONDS, lock_workspace
from tidegate._server.db.schema import moment, rfc_3339
from tidegate._server.features.audit.service import append_entry, chain_head
from tidegate._server.features.changes.tables import feed_entries
from tidegate._server.time_sharing import in_steps

KEPT_FEED_ENTRIES = 10_000
# Half of the writers' pool, so that changes that wait for locks leave connections to ingest.
_CONCURRENT_CHANGES = 5
_ENTRIES_PER_STEP = 250

_OF_PROJECT = feed_entries.c.project_id == bindparam("project")
_LAST_SEQUENCE = select(func.max(feed_entries.c.sequence)).where(_OF_PROJECT)
_PUBLISH = feed_entries.insert()

Kind = Literal["project", "policy", "tenant", "key"]
Hook = Callable[["Change", AuditEntry], Awaitable[None]]
Listener = Callable[[str, Kind, str, bytes | None], None]
"""Takes a project's id, what changed in it, that thing's id and, for a new secret, its digest."""


class Actor(Protocol):
    """Who makes a change. A secret key's `Principal` is one."""

    @property
    def workspace_id(self) -> str: ...

    @property
    def key_id(self) -> str: ...


class CommandLine(NamedTuple):
    """The actor of a command that works on the database directly."""

    workspace_id: str
    key_id: str = "cli"


class ConditionalActor(NamedTuple):
    """An actor whose change is made only if `precondition`, under the lock, doesn't raise."""

    workspace_id: str
    key_id: str
    precondition: Callable[["Change"], Awaitable[None]]


class Change:
    """A write transaction that holds its workspace's lock."""

    def __init__(
        self,
        connection: AsyncConnection,
        actor: Actor,
        now: datetime,
        head: tuple[int, str | None],
        hooks: Mapping[str, Sequence[Hook]],
    ) -> None:
        self.connection = connection
        self.workspace_id = actor.workspace_id
        self.now = now
        self.position = head[0] + 1
        """The next audit entry's sequence. A new row keeps it as its place in lists."""
        self.published: list[tuple[str, Kind, str, bytes | None]] = []
        self.after_commit: list[Callable[[], None]] = []
        self._actor = actor.key_id
        self._head_hash = head[1]
        self._hooks = hooks

    async def record(
        self, action: str, target_id: str, project_id: str | None, details: Mapping[str, Any]
    ) -> None:
        """Writes the audit entry and runs the action's hooks. Record a deletion before making it.

        `details` must hold no secret.
        """
        entry = AuditEntry(
            self.workspace_id,
            self.position,
            rfc_3339(self.now),
            self._actor,
            action,
            project_id,
            target_id,
            msgspec.json.decode(msgspec.json.encode(details)),
        )
        self._head_hash = await append_entry(self.connection, entry, self._head_hash)
        self.position += 1
        for hook in self._hooks.get(action, ()):
            await hook(self, entry)

    async def publish(
        self, project_id: str, kind: Kind, subject_id: str, digest: bytes | None = None
    ) -> None:
        """Tells whoever verifies the project's keys that something has changed, or is gone."""
        await self.publish_all(project_id, kind, [(subject_id, digest)])

    async def publish_all(
        self, project_id: str, kind: Kind, subjects: Sequence[tuple[str, bytes | None]]
    ) -> None:
        """Does `publish` for each subject's id and digest."""
        self.published += [(project_id, kind, *subject) for subject in subjects]
        project = {"project": project_id}
        if kind == "project":
            await self.connection.execute(feed_entries.delete().where(_OF_PROJECT), project)
            return
        last = await self.connection.scalar(_LAST_SEQUENCE, project) or 0
        entries = [
            {"project_id": project_id, "sequence": number, "kind": kind, "subject_id": subject_id}
            for number, (subject_id, _) in enumerate(subjects, last + 1)
        ]
        async for some in in_steps(entries, _ENTRIES_PER_STEP):
            await self.connection.execute(_PUBLISH, some)
        sequence = last + len(subjects)
        if sequence > KEPT_FEED_ENTRIES:
            too_old = feed_entries.c.sequence <= sequence - KEPT_FEED_ENTRIES
            await self.connection.execute(
                feed_entries.delete().where(_OF_PROJECT, too_old), project
            )


async def begin_change(
    connection: AsyncConnection,
    actor: Actor,
    clock: Clock,
    hooks: Mapping[str, Sequence[Hook]] | None = None,
) -> Change:
    await lock_workspace(connection, actor.workspace_id)
    head = await chain_head(connection, actor.workspace_id)
    return Change(connection, actor, moment(clock()), head, hooks or {})


class _RollBack(Exception):
    """Ends the transaction of a dry run."""


class Changes:
    def __init__(self, database: Database, clock: Clock) -> None:
        self.database = database
        self.clock = clock
        self.listeners: list[Listener] = []
        self._hooks: defaultdict[str, list[Hook]] = defaultdict(list)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._slots = asyncio.Semaphore(_CONCURRENT_CHANGES)

    def on(self, action: str, hook: Hook) -> None:
        """Runs `hook` inside the transaction of every change that records `action`."""
        self._hooks[action].append(hook)

    @asynccontextmanager
    async def make(self, actor: Actor, *, dry_run: bool = False) -> AsyncIterator[Change]:
        """Opens a change, which commits when the block ends.

        After an exception nothing is changed, and neither is it after a dry run.
        """
        change = None
        try:
            async with self._serialized(actor.workspace_id), self.database.write() as connection:
                begun = await begin_change(connection, actor, self.clock, self._hooks)
                if isinstance(actor, ConditionalActor):
                    await actor.precondition(begun)
                yield begun
                if dry_run:
                    raise _RollBack
                change = begun
        except _RollBack:
            pass
        finally:
            # Also when the commit's answer was lost: it may have happened.
            if change is not None:
                self._announce(change)

    @asynccontextmanager
    async def _serialized(self, workspace_id: str) -> AsyncIterator[None]:
        # Changes queue here, where waiting takes no connection.
        lock = self._locks.setdefault(workspace_id, asyncio.Lock())
        try:
            async with asyncio.timeout(STATEMENT_TIMEOUT_SECONDS) as waiting, lock, self._slots:
                waiting.reschedule(None)
                yield
        except TimeoutError:
            raise TidegateError("DATABASE_UNAVAILABLE") from None

    def _announce(self, change: Change) -> None:
        for published in change.published:
            for listener in self.listeners:
                listener(*published)
        for callback in change.after_commit:
            callback()

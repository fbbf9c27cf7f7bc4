"""Sends each webhook's deliveries, one at a time and in order, and records the results.

No transaction is open during a call.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import and_, bindparam, func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._counters.clock import Timekeeper
from tidegate._server.db.database import Database
from tidegate._server.db.engines import lock_ledger
from tidegate._server.db.group_commit import GroupCommit
from tidegate._server.db.schema import moment
from tidegate._server.features.events.ledger import Event, Ledger, own_event
from tidegate._server.features.webhooks.attempts import attempt_line
from tidegate._server.features.webhooks.tables import (
    TOPIC,
    deliveries,
    of_event,
    oldest_pending,
    webhooks,
)
from tidegate._server.outbound.guard import origin
from tidegate._server.outbound.leases import Lease, Leases
from tidegate._server.outbound.retries import retry_wait_ms
from tidegate._server.outbound.sender import HttpResult, Sender
from tidegate._server.outbound.signing import active_secrets
from tidegate._server.outbound.wakeups import Wakeups
from tidegate._server.outbound.worker import Worker, retry_during_outage
from tidegate._server.settings import Settings

_GONE = 410

MAX_CONCURRENT_DELIVERIES = 500
KEPT_REPLY_BYTES = 1024
REPLY_BODY_SECONDS = 1.0


class Head(NamedTuple):
    """Holds a webhook's oldest pending delivery, with all that is needed to send it."""

    id: str
    workspace_id: str
    turn: int
    url: str
    secret: str
    previous_secret: str | None
    previous_expires_at: datetime | None
    sequence: int
    event_id: str
    body: bytes


class DeliveryResult(NamedTuple):
    """Describes one attempt at a delivery, for recording."""

    lease: Lease
    head: Head
    reply: HttpResult
    keeps_lease: bool
    """Whether the worker wants the next delivery, or gives the lease up."""
    counts: bool = True
    """False for an attempt that this node cut short."""


_w, _d = webhooks.c, deliveries.c
_THESE = _w.id.in_(bindparam("ids", expanding=True))
_SENDING = and_(_THESE, _w.active, _w.circuit_opened_at.is_(None), _w.pending > 0)
# This asks by exact number. Asked for the oldest, PostgreSQL may sort the whole backlog.
_HEADS = (
    select(*_w[Head._fields[:-3]], _d.sequence, of_event("id"), of_event("body"))
    .join_from(webhooks, deliveries, and_(_d.webhook_id == _w.id, _d.sequence == _w.next_sequence))
    .where(_SENDING, _d.status == "pending")
)
_PASS_SKIPPED = (
    webhooks.update().where(_SENDING).values(next_sequence=oldest_pending().scalar_subquery())
)
_MARK_IDLE = webhooks.update().where(_THESE).values(lease=None, due_ms=None)
_PROGRESS = ("turn", "next_sequence", "pending", "failures", "lease", "due_ms", "circuit_opened_at")
_STATES = select(*_w[("id", *_PROGRESS)]).where(_THESE).with_for_update()
_STORE = webhooks.update().where(_w.id == bindparam("webhook"))
_ADD_ATTEMPT = (
    deliveries.update()
    .where(_d.webhook_id == bindparam("webhook"), _d.sequence == bindparam("number"))
    .values(
        attempts=_d.attempts + bindparam("line"),
        status=func.coalesce(bindparam("result", type_=_d.status.type), _d.status),
    )
)


async def _next_heads(connection: AsyncConnection, leases: Sequence[Lease]) -> dict[Lease, Head]:
    """Returns the next delivery of each leased webhook. The rows must be locked.

    A webhook with nothing to send is marked idle, and loses its lease.
    """
    if not leases:
        return {}
    ids = [lease.row_id for lease in leases]
    heads = await _heads(connection, ids)
    if missing := [each for each in ids if each not in heads]:
        await connection.execute(_PASS_SKIPPED, {"ids": missing})
        heads |= await _heads(connection, missing)
    if idle := [each for each in ids if each not in heads]:
        await connection.execute(_MARK_IDLE, {"ids": idle})
    return {lease: heads[lease.row_id] for lease in leases if lease.row_id in heads}


async def _heads(connection: AsyncConnection, ids: Sequence[str]) -> dict[str, Head]:
    return {row[0]: Head._make(row) for row in await connection.execute(_HEADS, {"ids": ids})}


class _ResultRecorder:
    """Records attempts, and moves each webhook on, schedules its retry or opens its circuit."""

    def __init__(self, ledger: Ledger, wakeups: Wakeups, delays: Sequence[float]) -> None:
        self._ledger = ledger
        self._wakeups = wakeups
        self._delays = delays

    async def record(
        self, connection: AsyncConnection, workspace_id: str, results: Sequence[DeliveryResult]
    ) -> list[Head | None]:
        """Records a group of attempts in the caller's transaction.

        Returns each one's next delivery, or None if its lease is no longer held.
        """
        await lock_ledger(connection, workspace_id)
        found = await connection.execute(_STATES, {"ids": [each.head.id for each in results]})
        states = {row[0]: dict(zip(_PROGRESS, row[1:], strict=True)) for row in found}
        attempts, changed, opened, kept = [], [], [], []
        for attempt in results:
            lease, head, reply = attempt[:3]
            state, status = states.get(head.id), None
            # Every attempt is kept, but only the lease's holder moves the registration on.
            if state is not None and state["lease"] == lease.token:
                if attempt.counts and state["turn"] == head.turn:
                    self._apply(state, head, reply)
                    status = "delivered" if reply.is_success else None
                    if state["circuit_opened_at"]:
                        opened.append(await _circuit_event(connection, state, head, reply))
                if state["lease"] and not attempt.keeps_lease:
                    state |= {"lease": None, "due_ms": self._ledger.clock()}
                if state["lease"]:
                    kept.append(lease)
                elif state["due_ms"]:
                    self._wakeups.wake_after_commit(connection, TOPIC)
                changed.append(state | {"webhook": head.id})
            line = attempt_line(reply, head.turn)
            attempts.append(
                {"webhook": head.id, "number": head.sequence, "line": line, "result": status}
            )
        await connection.execute(_ADD_ATTEMPT, attempts)
        if changed:
            await connection.execute(_STORE, changed)
        await self._ledger.append(connection, workspace_id, opened)
        heads = await _next_heads(connection, kept)
        return [heads.get(each.lease) for each in results]

    def _apply(self, state: dict[str, Any], head: Head, reply: HttpResult) -> None:
        state["turn"] += 1
        if reply.is_success:
            state.update(failures=0, next_sequence=head.sequence + 1, pending=state["pending"] - 1)
            if not state["pending"]:
                state.update(lease=None, due_ms=None)
            return
        state["failures"] += 1
        wait, now = retry_wait_ms(self._delays, state["failures"], reply), self._ledger.clock()
        if wait is None or reply.status == _GONE:
            state.update(lease=None, due_ms=None, circuit_opened_at=moment(now))
        else:
            state.update(lease=None, due_ms=now + wait)


async def _circuit_event(
    connection: AsyncConnection, state: Mapping[str, Any], head: Head, reply: HttpResult
) -> Event:
    owner = select(*_w["project_id", "tenant_id", "env"]).where(_w.id == head.id)
    project_id, tenant_id, env = (await connection.execute(owner)).one()
    data = {
        "webhook_id": head.id,
        "origin": origin(head.url),
        "sequence": head.sequence,
        "event_id": head.event_id,
        "failures": state["failures"],
        "status": reply.status,
        "error": None if reply.status else reply.error,
    }
    return own_event("webhook.circuit_opened", project_id, tenant_id, env, data)


class DeliveryWorker:
    """Leases the webhooks that have deliveries due, and sends their backlogs."""

    def __init__(
        self,
        database: Database,
        ledger: Ledger,
        sender: Sender,
        wakeups: Wakeups,
        settings: Settings,
        time: Timekeeper,
    ) -> None:
        self._sender = sender
        self._clock = time.now_ms
        self._timeout = settings.webhook_timeout_seconds
        self._leases = Leases(database, webhooks, time.now_ms, settings.lease_seconds)
        recorder = _ResultRecorder(ledger, wakeups, settings.webhook_retry_seconds)
        self._records = GroupCommit[DeliveryResult, Head | None](database, recorder.record)
        self.worker = Worker(
            TOPIC,
            self._leases,
            wakeups,
            time.monotonic,
            claim=self._claim,
            work=self._deliver,
            concurrency=MAX_CONCURRENT_DELIVERIES,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with aclosing(self._records), self.worker.running():
            yield

    async def _claim(self, connection: AsyncConnection, limit: int) -> dict[Lease, Head]:
        return await _next_heads(connection, await self._leases.claim(connection, limit))

    async def _deliver(self, lease: Lease, first: Head) -> None:
        head: Head | None = first
        while head is not None:
            record, started = partial(self._records.submit, head.workspace_id), self._clock()
            try:
                reply = await self._send(head, started)
            except asyncio.CancelledError:
                reply = HttpResult(
                    started, self._clock() - started, error="The server was stopped."
                )
                await record(DeliveryResult(lease, head, reply, keeps_lease=False, counts=False))
                raise
            attempt = DeliveryResult(lease, head, reply, keeps_lease=not self.worker.should_yield)
            head = await retry_during_outage(partial(record, attempt))

    async def _send(self, head: Head, now: int) -> HttpResult:
        return await self._sender.post(
            head.url,
            head.event_id,
            head.body,
            active_secrets(head, now),
            {"webhook-sequence": str(head.sequence)},
            seconds=self._timeout,
            max_bytes=KEPT_REPLY_BYTES,
            body_seconds=REPLY_BODY_SECONDS,
        )

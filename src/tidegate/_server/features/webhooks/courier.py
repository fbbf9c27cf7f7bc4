"""Sends each registration's deliveries, one at a time, with no transaction open."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

from sqlalchemy.ext.asyncio import AsyncConnection

from tidegate._counters.clock import Timekeeper
from tidegate._server.db.database import Database
from tidegate._server.db.group_commit import GroupCommit
from tidegate._server.features.events.ledger import Ledger
from tidegate._server.features.webhooks.queue import Head, Outcome, Recorder, next_heads
from tidegate._server.features.webhooks.rows import TOPIC
from tidegate._server.features.webhooks.tables import webhooks
from tidegate._server.outbound.leases import Lease, Leases
from tidegate._server.outbound.pump import Pump, through_outages
from tidegate._server.outbound.sender import Reply, Sender
from tidegate._server.outbound.signing import secrets_in_force
from tidegate._server.outbound.wakeups import Wakeups
from tidegate._server.settings import Settings

MAX_CONCURRENT_DELIVERIES = 500
KEPT_REPLY_BYTES = 1024
REPLY_BODY_SECONDS = 1.0


class Courier:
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
        recorder = Recorder(ledger, wakeups, settings.webhook_retry_seconds)
        self._records = GroupCommit[Outcome, Head | None](database, recorder.record)
        self.pump = Pump(
            TOPIC,
            self._leases,
            wakeups,
            time.monotonic,
            claim=self._claim,
            work=self._deliver,
            places=MAX_CONCURRENT_DELIVERIES,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with aclosing(self._records), self.pump.running():
            yield

    async def _claim(self, connection: AsyncConnection, most: int) -> dict[Lease, Head]:
        return await next_heads(connection, await self._leases.claim(connection, most))

    async def _deliver(self, lease: Lease, first: Head) -> None:
        head: Head | None = first
        while head is not None:
            record, started = partial(self._records.submit, head.workspace_id), self._clock()
            try:
                reply = await self._send(head, started)
            except asyncio.CancelledError:
                reply = Reply(started, self._clock() - started, error="The server was stopped.")
                await record(Outcome(lease, head, reply, goes_on=False, counts=False))
                raise
            outcome = Outcome(lease, head, reply, goes_on=not self.pump.wants_places_back)
            head = await through_outages(partial(record, outcome))

    async def _send(self, head: Head, now: int) -> Reply:
        return await self._sender.post(
            head.url,
            head.event_id,
            head.body,
            secrets_in_force(head, now),
            {"webhook-sequence": str(head.sequence)},
            seconds=self._timeout,
            most_bytes=KEPT_REPLY_BYTES,
            body_seconds=REPLY_BODY_SECONDS,
        )

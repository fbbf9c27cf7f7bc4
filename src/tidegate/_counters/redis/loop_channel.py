"""Keeps one connection for an event loop. Operations that arrive during a call share the next one.

redis-py makes the connection (TLS, AUTH, SELECT). Calls then run from protocol callbacks, which
spares each one a task switch and a timer.
"""

import asyncio
import contextvars
import select
from collections import deque
from contextlib import closing, suppress
from typing import Any, NamedTuple

import hiredis
import redis
from redis.connection import DefaultParser

from tidegate._counters.failover import Breaker, in_background
from tidegate._counters.forks import delaying_forks
from tidegate._counters.redis.batch import Batch, Pending, answer_unmetered
from tidegate._counters.redis.server import STORE_ERRORS, BlockingConnection, Server, describe

# The time-out is counted in ticks that the loop really ran, so a busy loop is not a slow Redis.
_TICKS_PER_TIMEOUT = 10
# This many go at once, so that Redis decides them while the loop gathers the next ones.
_WORTH_A_CALL = 32
# Connecting takes many turns of the loop. It gets this long if a thread finds the server healthy.
_TICKS_TO_CONNECT = 10 * _TICKS_PER_TIMEOUT
_DRAIN_POLL_SECONDS = 0.001

_as_error: Any = DefaultParser.parse_error


class _Packed(NamedTuple):
    """The next call, made from a copy of the queue. It is good only while that is unchanged."""

    batch: Batch
    request: bytes
    queue_length: int
    rest_of_queue: deque[Pending]

    def is_outdated(self, queue: deque[Pending]) -> bool:
        return len(queue) != self.queue_length or self.batch.has_lost_a_waiter()


class LoopChannel:
    def __init__(self, server: Server, breaker: Breaker) -> None:
        self.loop = asyncio.get_running_loop()
        self._server = server
        self._breaker = breaker
        self._timeout = server.connector.timeout
        self._queue: deque[Pending] = deque()
        self._in_flight: Batch | None = None
        self._packed: _Packed | None = None
        self._is_retry = False
        self._busy = False
        self._connection: _Connection | None = None
        self._holders: set[asyncio.Task[None]] = set()
        self._watchdog: asyncio.TimerHandle | None = None
        self._ticks = 0

    def submit(self, pending: Pending) -> None:
        self._queue.append(pending)
        if not self._busy:
            self._busy = True
            self.loop.call_soon(self._send)
        elif len(self._queue) == _WORTH_A_CALL:
            if self._in_flight is None:
                self._send()
            else:
                self.loop.call_soon(self._pack_ahead)

    def close(self) -> None:
        """Drops the connection. Operations that still wait are answered unmetered."""
        self._disconnect()
        batch, self._in_flight = self._in_flight, None
        queued, self._queue = self._queue, deque()
        self._busy = False
        if batch is not None:
            batch.abandon()
        answer_unmetered(queued, self._breaker)

    async def aclose(self) -> None:
        """Lets the waiting operations finish, which the time-out bounds, and then closes."""
        try:
            while self._busy:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
        finally:
            self.close()
        if self._holders:
            await asyncio.wait(self._holders)

    def _send(self) -> None:
        if self._in_flight is not None:
            return
        if not self._queue:
            self._busy = False
            return
        self._busy, connection = True, self._connection
        if connection is None or connection.is_stale():
            self._disconnect()
            self._connection = _Connection(self)
        elif connection.transport is None:
            return  # The connection calls again once it is up.
        else:
            connection.used = True
            packed, self._packed = self._packed, None
            if packed is None or packed.is_outdated(self._queue):
                batch = self._in_flight = Batch(self._queue, self._server, self._breaker)
                connection.transport.write(batch.request())
            else:
                self._in_flight, self._queue = packed.batch, packed.rest_of_queue
                connection.transport.write(packed.request)
        self._ticks = 0
        if self._watchdog is None:
            self._arm_watchdog()

    def _pack_ahead(self) -> None:
        """Packs the next call while Redis runs this one, so that Redis need not wait for it.

        It is not sent yet, because it would overtake this call if Redis asks for that again.
        """
        if self._in_flight is not None and len(self._queue) >= _WORTH_A_CALL:
            rest = self._queue.copy()
            batch = Batch(rest, self._server, self._breaker)
            self._packed = _Packed(batch, batch.request(), len(self._queue), rest)

    def _on_reply(self, reply: Any, transport: Any) -> None:
        batch = self._in_flight
        if batch is None:
            self._disconnect()  # Nothing was asked, so this connection can't be trusted.
            return
        if again := batch.receive(reply):
            transport.write(again)
        elif not batch.awaited:
            self._in_flight = None
            self._is_retry = self._busy = False
            if self._queue:
                self._send()  # First, so that Redis works while the results are handed out.
            batch.deliver()

    def _on_closed(self) -> None:
        if self._in_flight is not None:
            self._fail(redis.ConnectionError("the connection closed during a call"))
        elif self._connection is not None:
            # Redis closed an idle connection. Nothing was sent, so nothing is lost.
            self._disconnect()
            self._send()

    def _disconnect(self) -> None:
        connection, self._connection, self._packed = self._connection, None, None
        if connection is not None:
            connection.holder.cancel()

    def _fail(self, error: BaseException) -> None:
        is_retry, self._is_retry = self._is_retry, False
        if not is_retry and self._in_flight and self._in_flight.put_back(error, self._queue):
            self._in_flight, self._is_retry = None, True
            self._disconnect()
            self._send()
        else:
            self._breaker.trip(describe(error))
            self.close()

    def _arm_watchdog(self) -> None:
        self._watchdog = self.loop.call_later(self._timeout / _TICKS_PER_TIMEOUT, self._tick)

    def _tick(self) -> None:
        self._watchdog = None
        if not self._busy:
            return
        self._ticks += 1
        connection, most_ticks = self._connection, _TICKS_PER_TIMEOUT
        if connection is not None and connection.transport is None:
            if self._ticks == 1:
                in_background(connection.probe)
            most_ticks = _TICKS_TO_CONNECT if connection.probe_succeeded else most_ticks
        if self._ticks > most_ticks:
            self._fail(redis.TimeoutError(f"no reply in {self._timeout * 1000:.0f} ms"))
        else:
            self._arm_watchdog()


class _Connection(asyncio.Protocol):
    """One connection to Redis. Once its channel has replaced it, what it receives is ignored."""

    def __init__(self, channel: LoopChannel) -> None:
        self.transport: asyncio.Transport | None = None
        self.used = self.probe_succeeded = False
        self._trips_before = channel._breaker.trips
        self._poller = select.poll() if hasattr(select, "poll") else None
        self._channel = channel
        self._reader = hiredis.Reader(redis.InvalidResponse, _as_error)
        # A task holds the connection, so that it closes when `asyncio.run` ends.
        self.holder = channel.loop.create_task(self._hold(), context=contextvars.Context())
        channel._holders.add(self.holder)
        self.holder.add_done_callback(self._released)
        self.holder._log_destroy_pending = False  # type: ignore[attr-defined]

    def is_stale(self) -> bool:
        """Says whether it predates an outage, or Redis closed it before the loop could notice."""
        if self._trips_before != self._channel._breaker.trips:
            return True
        if self.transport is None or not self.used:
            return False
        return self.transport.is_closing() or bool(self._poller and self._poller.poll(0))

    def probe(self) -> None:
        """Connects from a thread, to tell a slow server from a busy event loop."""
        with suppress(*STORE_ERRORS), closing(BlockingConnection(self._channel._server)) as probing:
            probing.prepare()
            self.probe_succeeded = True

    async def _hold(self) -> None:
        channel = self._channel
        connection = None
        try:
            connection = await channel._server.async_connection()
            with delaying_forks():
                await connection.send_command("INFO", "memory")
                with suppress(redis.ResponseError):  # An ACL may forbid INFO.
                    channel._server.connector.warn_of_eviction(await connection.read_response())
            self.transport = connection._writer.transport
            assert self.transport is not None
            if self.transport.is_closing():
                raise redis.ConnectionError("the connection closed as it opened")
            self.transport.set_protocol(self)
            if self._poller:
                self._poller.register(self.transport.get_extra_info("socket"), select.POLLIN)
            channel._send()
            await channel.loop.create_future()
        except STORE_ERRORS as error:
            if channel._connection is self:
                channel._fail(error)
        finally:
            if connection is not None and connection._writer is not None:
                # Closing politely would wait for a frozen Redis to end the TLS session.
                with suppress(RuntimeError):  # The loop was closed with this task pending.
                    connection._writer.transport.abort()
                connection._writer = None

    def _released(self, holder: asyncio.Task[None]) -> None:
        self._channel._holders.discard(holder)
        if self._channel._connection is self:
            self._channel.close()

    def data_received(self, data: bytes) -> None:
        channel, reader = self._channel, self._reader
        reader.feed(data)
        try:
            while channel._connection is self and (reply := reader.gets()) is not False:
                channel._on_reply(reply, self.transport)
        except redis.RedisError as error:
            channel._fail(error)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._channel._connection is self:
            self._channel._on_closed()

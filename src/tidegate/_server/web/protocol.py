"""Extends uvicorn's HTTP protocol with time-outs, and with bounds on headers and connections."""

import asyncio
import enum
import heapq
from typing import Any, cast

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tidegate._core.errors import TidegateError, envelope
from tidegate._server.time_sharing import LARGE_READ_BYTES, next_turn

READ_TIMEOUT_SECONDS = 10.0
"""The time allowed for a request's headers in all, and for a pause in its body."""
IDLE_TIMEOUT_SECONDS = 75.0
"""This is longer than the 60 s of the usual load balancers, so that they close first."""
MIN_BODY_BYTES_PER_SECOND = 1024
MAX_HEADER_BYTES = 64 * 1024
_CLOSED_AT_ONCE = 32  # When the worker is full, it closes one connection in this many.


class Phase(enum.Enum):
    IDLE = enum.auto()
    HEAD = enum.auto()
    BODY = enum.auto()
    ANSWERING = enum.auto()


class BoundedProtocol(HttpToolsProtocol):
    read_timeout = READ_TIMEOUT_SECONDS
    _phase: Phase
    _expires: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes = self._unparsed_bytes = 0
        self._enter(Phase.IDLE, IDLE_TIMEOUT_SECONDS)
        # One lazy timer for the connection's life: a request only moves `_expires`.
        self._timer = self.loop.call_later(self.read_timeout, self._check_time)
        self._closed: asyncio.Future[None] = self.loop.create_future()
        if len(self.connections) > self.app_state["max_connections"]:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._closed.set_result(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        is_large = len(data) > LARGE_READ_BYTES
        while data and not self.transport.is_closing():
            data = self._parse(data)
        if is_large and self._is_discarding() and not self.transport.is_closing():
            self.flow.pause_reading()
            next_turn("request").add_done_callback(self._read_on)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["closed"] = self._closed
        self._head_bytes = 0
        self._enter(Phase.HEAD, self.read_timeout)

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value) + 4)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._enter(Phase.BODY, self.read_timeout)

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        if not self.cycle.response_complete:
            earned = self._expires + len(body) / MIN_BODY_BYTES_PER_SECOND
            self._expires = min(earned, self.loop.time() + self.read_timeout)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()
            phase = Phase.IDLE if self.cycle.response_complete else Phase.ANSWERING
            self._enter(phase, IDLE_TIMEOUT_SECONDS)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()
        if self.cycle.response_complete:
            self.cycle.body = bytearray()  # An early refusal left what had arrived unread.
        if self._phase is Phase.ANSWERING and self.cycle.response_complete:
            self._enter(Phase.IDLE, IDLE_TIMEOUT_SECONDS)

    def shutdown(self) -> None:
        self.app_state["shutdown"].begin()
        super().shutdown()

    def response_head(self, status: int) -> bytes:
        """Returns a JSON response's head, up to the value of its last header, Content-Length."""
        lines = [b"%b: %b\r\n" % header for header in self.server_state.default_headers]
        json = b"content-type: application/json\r\ncontent-length: "
        return STATUS_LINE[status] + b"".join(lines) + json

    def is_idle(self) -> bool:
        """Says whether closing this connection would cut off no request that has been taken up."""
        return self._phase in (Phase.IDLE, Phase.HEAD) and (
            self.cycle is None or self.cycle.response_complete
        )

    def has_served(self) -> bool:
        return self.cycle is not None

    def _make_room(self) -> None:
        """Closes the connections that have been idle longest, or else refuses this new one.

        Those that never sent a request go first. Several go at once, since the search is slow.
        """
        others = cast(set[BoundedProtocol], self.connections - {self})
        idle = (each for each in others if each.is_idle() and not each.transport.is_closing())
        count = len(others) // _CLOSED_AT_ONCE + 1
        oldest = heapq.nsmallest(count, idle, key=lambda each: (each.has_served(), each._expires))
        for each in oldest:
            each.transport.abort()
        if not oldest:
            self._refuse(TidegateError("SERVER_BUSY", "The server has too many connections."))

    def _is_discarding(self) -> bool:
        """Says whether what arrives is the rest of a body whose request was refused."""
        return self._phase is Phase.BODY and self.cycle.response_complete

    def _read_on(self, _turn: object) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _enter(self, phase: Phase, seconds: float) -> None:
        self._phase = phase
        self._expires = self.loop.time() + seconds

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > MAX_HEADER_BYTES:
            raise OverflowError  # Ends the parse.

    def _check_time(self) -> None:
        is_held_back = self.flow.read_paused and not self._is_discarding()
        waits_for_us = self._phase is Phase.ANSWERING or is_held_back
        if waits_for_us and not self.flow.write_paused:
            self._expires = self.loop.time() + self.read_timeout
        left = self._expires - self.loop.time()
        if left > 0:
            self._timer = self.loop.call_later(min(left, self.read_timeout), self._check_time)
            return
        if self._phase in (Phase.HEAD, Phase.BODY):
            self._refuse(TidegateError("REQUEST_TIMED_OUT"))
        if self.transport.get_write_buffer_size():
            self.transport.abort()
        self.transport.close()

    def _refuse(self, error: TidegateError) -> None:
        cycle: Any = self.cycle
        if self._phase is Phase.BODY:
            its_turn = not (self.pipeline or cycle.response_started)
        else:
            its_turn = cycle is None or cycle.response_complete
        if its_turn and not self.transport.is_closing():
            body = msgspec.json.encode(envelope(error))
            head = self.response_head(error.status)
            self.transport.write(b"%b%d\r\nconnection: close\r\n\r\n%b" % (head, len(body), body))
        if cycle is not None:
            cycle.disconnected = True
        self.transport.close()

    def _parse(self, data: bytes) -> bytes:
        """Feeds the parser, and returns whatever must be fed again."""
        # The parser buffers a header until it ends, so bytes that yield nothing are counted too.
        self._unparsed_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            rest: bytes = data[upgrade.args[0] :]
            return self._head_without_upgrade() + rest
        except httptools.HttpParserError:
            if self._head_bytes <= MAX_HEADER_BYTES:
                self._refuse(TidegateError("VALIDATION_FAILED", "The request is not valid HTTP."))
        if max(self._head_bytes, self._unparsed_bytes) > MAX_HEADER_BYTES:
            self._refuse(TidegateError("REQUEST_HEADERS_TOO_LARGE"))
        return b""

    def _head_without_upgrade(self) -> bytes:
        # Java's HTTP client offers h2c by default, and the parser then skips the request's body.
        # So the request is read again without the offer.
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self._refuse(TidegateError("METHOD_NOT_ALLOWED"))
        self.parser = httptools.HttpRequestParser(self)
        kept = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version), *kept, b"", b""])

"""Answers an ordinary traffic request from the protocol's callback, with no ASGI task.

Anything else (a cold key, a chunked or pipelined request, `Expect`, a large body, any error) is
handed to uvicorn untouched, and takes the ASGI route.
"""

import asyncio
import select
from typing import Any

from tidegate._core.errors import TidegateError
from tidegate._server.hot.heads import Head, ordinary_head
from tidegate._server.hot.lanes import Lanes
from tidegate._server.metrics.load import STALL_SECONDS, Load
from tidegate._server.web.protocol import IDLE_TIMEOUT_SECONDS, BoundedProtocol, Phase
from tidegate._server.web.secret_keys import TRAFFIC_ROLES

_IDLE = Phase.IDLE
_RECENT_HEADS = 4
_PEER_CLOSED = getattr(select, "POLLRDHUP", select.POLLHUP)

_Unsent = list[tuple["FastLane", bytes]]
"""The replies that all of a worker's connections will write when the loop next turns."""


class FastLane(BoundedProtocol):
    # With uvicorn's, there would be too many attributes for Python's quick way of storing them.
    __slots__ = (
        *("_answering", "_closing", "_dated", "_expires", "_heads", "_held", "_lanes", "_load"),
        *("_ok_head", "_phase", "_unsent", "done", "flow", "loop", "server_state", "transport"),
    )

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._lanes: Lanes = self.app_state["lanes"]
        self.done = transport.is_closing  # So a check whose client has hung up is not charged.
        self._load: Load = self.app_state["load"]
        self._unsent: _Unsent = self.app_state["unsent_replies"]
        # A client's next head is usually byte for byte a recent one, so that isn't parsed again.
        self._heads: list[Head] = []
        self._answering: Head | None = None
        self._held = b""
        self._closing = False
        self._dated: object = None
        self._ok_head = b""

    def data_received(self, data: bytes) -> None:
        if self._answering is not None:
            self._held += data
            self.flow.pause_reading()
        elif self._held:
            data, self._held = self._held + data, b""
            if not self._take(data, may_wait=False):
                super().data_received(data)
        elif self._phase is not _IDLE or not self._take(data, True):
            super().data_received(data)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """Returns the loop. With `done` and `set_result`, this makes the connection a waiter."""
        return self.loop

    def is_idle(self) -> bool:
        return self._answering is None and super().is_idle()

    def has_served(self) -> bool:
        return bool(self._ok_head) or super().has_served()

    def set_result(self, result: Any) -> None:
        if self._answering is None:
            return
        body = self._answering.lane.render(result)
        if not self._load.in_flight:
            self.reply(body)
            return
        # A write wakes the client, which may take this core. So other results are rendered first.
        if not self._unsent:
            self.loop.call_soon(_reply_to_all, self._unsent)
        self._unsent.append((self, body))

    def reply(self, body: bytes) -> None:
        self._answering, transport = None, self.transport
        if transport.is_closing():
            return
        if self._dated is not self.server_state.default_headers:
            self._dated = self.server_state.default_headers
            self._ok_head = self.response_head(200) + b"%d\r\n\r\n%b"
        if self._closing:
            closing_head = self._ok_head.replace(b"\r\n\r\n", b"\r\nconnection: close\r\n\r\n")
            transport.write(closing_head % (len(body), body))
            transport.close()
            return
        transport.write(self._ok_head % (len(body), body))
        if self._held:
            data, self._held = self._held, b""
            self.flow.resume_reading()
            super().data_received(data)

    def shutdown(self) -> None:
        if self._answering is None:
            super().shutdown()
        self._closing = True

    def _take(self, data: bytes, may_wait: bool) -> bool:
        """Begins to answer `data`, if it is one ordinary request."""
        for head in self._heads:
            if data.startswith(head.raw):
                break
        else:
            if (parsed := ordinary_head(data, self._lanes.by_path)) is None:
                return False
            head = parsed
            self._heads = [head, *self._heads[: _RECENT_HEADS - 1]]
        if len(data) != head.request_size:
            if len(data) > head.request_size or not may_wait:
                return False
            # Many clients send the head and the body in two writes. To uvicorn, this is all head.
            self._held = data
            self._enter(Phase.HEAD, self.read_timeout)
            return True
        lane = head.lane
        principal = self._lanes.keys.warm(head.digest, lane.tolerant)
        if principal is None or principal.role not in TRAFFIC_ROLES or self.flow.write_paused:
            return False
        if self._load.lag_seconds >= STALL_SECONDS and self._has_hung_up():
            self._load.abandoned += 1
            self.transport.close()
            return True
        self._phase = _IDLE
        self._expires = self.loop.time() + IDLE_TIMEOUT_SECONDS
        self._answering = head
        try:
            lane.start(principal.workspace_id, data[len(head.raw) :], self)
        except TidegateError:
            self._answering = None
            return False
        return True

    def _has_hung_up(self) -> bool:
        """Asks the socket. After a stall, the client's goodbye may be right behind its request."""
        poller = select.poll()
        poller.register(self.transport.get_extra_info("socket"), _PEER_CLOSED)
        return bool(poller.poll(0))


def _reply_to_all(unsent: _Unsent) -> None:
    replies = unsent.copy()
    unsent.clear()
    for connection, body in replies:
        try:
            connection.reply(body)
        except Exception:  # As the loop would, this ends only the connection that failed.
            connection.logger.exception("A reply could not be sent.")
            connection.transport.abort()

"""A blocking connection, for one thread at a time."""

from typing import Any

import redis

from tidegate._counters.redis.server import Server


class BlockingCaller:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection: Any = None

    def prepare(self) -> None:
        """Connect, unless the connection is open and has nothing to read."""
        if self._is_usable():
            return
        self.close()
        try:
            self._connection = self._server.connection()
            self._connection.send_command("INFO", "memory")
            if isinstance(info := self.read(), bytes):  # An ACL may forbid INFO.
                self._server.connector.review(info)
        except BaseException:
            self.close()
            raise

    def send(self, request: bytes | None) -> None:
        if request:
            self._connection.send_packed_command([request], check_health=False)

    def read(self) -> Any:
        """The next reply, which may be a refusal. An interrupted read can be taken up again."""
        try:
            return self._connection.read_response(disconnect_on_error=False)
        except redis.ResponseError as refusal:
            return refusal

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.disconnect()

    def _is_usable(self) -> bool:
        # Noticing before the send that Redis closed an idle connection is the only safe retry.
        try:
            return self._connection is not None and not self._connection.can_read()
        except redis.ConnectionError:
            return False

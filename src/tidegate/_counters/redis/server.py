"""Connects to a Redis server, and finds the one that Sentinel names."""

import asyncio
import logging
import re
from collections.abc import Iterable
from typing import Any

import redis
import redis.asyncio

from tidegate._core.errors import invalid
from tidegate._counters.redis.urls import Address, RedisUrl

STORE_ERRORS = (redis.RedisError, OSError, UnicodeError)
"""The last comes from a host name that can't be encoded."""

# A bare connection never retries, which matters: a check sent twice is charged twice.
_PLAIN: dict[str, Any] = {"protocol": 2, "driver_info": None}

logger = logging.getLogger("tidegate")


class Connector:
    """Makes connections, not yet open, to any of a URL's servers."""

    def __init__(self, url: RedisUrl, timeout: float) -> None:
        self.url = url
        self.timeout = timeout
        self._policy_seen: bytes | None = None
        try:
            self.blocking(url.addresses[0], url.options)
        except redis.RedisError as problem:
            raise invalid("url", str(problem)) from None

    def blocking(self, address: Address, options: dict[str, Any]) -> Any:
        kind = redis.SSLConnection if self.url.tls else redis.Connection
        return kind(**_arguments(address, self.timeout, options))

    def for_loop(self, address: Address) -> Any:
        """Makes a connection with no time-out of its own, since its channel keeps the time."""
        kind = redis.asyncio.SSLConnection if self.url.tls else redis.asyncio.Connection
        return kind(**_arguments(address, None, self.url.options))

    def ask_any(
        self, addresses: Iterable[Address], options: dict[str, Any], *command: str
    ) -> tuple[Address, Any]:
        """Returns the first of these servers that knows the answer, and that answer."""
        failure: Exception = redis.ConnectionError(
            f"no server has an answer to {' '.join(command)}"
        )
        for address in addresses:
            connection = self.blocking(address, options)
            try:
                connection.send_command(*command)
                if answer := connection.read_response():
                    return address, answer
            except STORE_ERRORS as error:
                failure = error
            finally:
                connection.disconnect()
        raise failure

    def warn_of_eviction(self, memory_info: bytes) -> None:
        """Warns, once, if the reply to `INFO memory` shows that Redis may evict counters."""
        found = re.search(rb"maxmemory_policy:(\S+)", memory_info)
        if found and found[1] not in (b"noeviction", self._policy_seen):
            self._policy_seen = found[1]
            logger.warning(
                "Redis has maxmemory-policy %s, so it may forget usage. Set it to noeviction.",
                found[1].decode(),
            )


class Server:
    """A server at a fixed address."""

    def __init__(self, connector: Connector, address: Address, *, asking: bool = False) -> None:
        self.connector = connector
        self.address = address
        self.asking = asking
        """Whether calls are for slots that this shard of a cluster is still importing."""

    def connection(self) -> Any:
        return self.connector.blocking(self.address, self.connector.url.options)

    async def async_connection(self) -> Any:
        return self.connector.for_loop(self.address)


class SentinelPrimary(Server):
    """Whichever server the sentinels name, asked anew for each connection."""

    def __init__(self, connector: Connector) -> None:
        super().__init__(connector, connector.url.addresses[0])
        self._sentinels = connector.url.addresses

    def connection(self) -> Any:
        self._locate()
        return super().connection()

    async def async_connection(self) -> Any:
        await asyncio.to_thread(self._locate)
        return await super().async_connection()

    def _locate(self) -> None:
        url = self.connector.url
        sentinel, (host, port) = self.connector.ask_any(
            self._sentinels,
            url.sentinel_options,
            "SENTINEL",
            "GET-MASTER-ADDR-BY-NAME",
            url.service,
        )
        self._sentinels = sorted(self._sentinels, key=lambda each: each != sentinel)
        self.address = host.decode(), int(port)


class BlockingConnection:
    """A connection that one thread uses at a time, and that opens again when it is needed."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection: Any = None

    def prepare(self) -> None:
        """Connects, unless the connection is open and has nothing to read."""
        if self._is_usable():
            return
        self.close()
        try:
            self._connection = self._server.connection()
            self._connection.send_command("INFO", "memory")
            if isinstance(info := self.read(), bytes):  # An ACL may forbid INFO.
                self._server.connector.warn_of_eviction(info)
        except BaseException:
            self.close()
            raise

    def send(self, request: bytes | None) -> None:
        if request:
            self._connection.send_packed_command([request], check_health=False)

    def read(self) -> Any:
        """Returns the next reply, which may be an error. An interrupted read can be resumed."""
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


def describe(error: BaseException) -> str:
    return f"Redis failed with {type(error).__name__}: {error}"


def _arguments(address: Address, timeout: float | None, options: dict[str, Any]) -> dict[str, Any]:
    timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    return {"host": address[0], "port": address[1], **timeouts, **_PLAIN, **options}

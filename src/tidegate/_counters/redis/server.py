"""Connects to a Redis server, and finds the one that Sentinel names."""

import asyncio
import logging
import re
import select
from collections.abc import Iterable
from typing import Any

import redis
import redis.asyncio

from tidegate._core.errors import invalid
from tidegate._core.operations import Operation
from tidegate._counters.failover import WrongSetup
from tidegate._counters.forks import delaying_forks
from tidegate._counters.redis.tls import AsyncTlsConnection, TlsConnection
from tidegate._counters.redis.urls import Address, RedisUrl

STORE_ERRORS = (redis.RedisError, OSError, UnicodeError)
"""The last comes from a host name that can't be encoded."""

# What Redis says when waiting will not help, and what to do about it.
_ADVICE = {
    "AuthenticationError|WRONGPASS|NOAUTH|AUTH <password>": "Check the URL's user and password",
    "NoPermissionError|can't (run|access)|ACL failure": "Give the ACL user the rights it needs",
    "SELECT is not allowed|DB index": "Take the database number out of the URL",
    "cluster support disabled": "This is no cluster, so use a redis:// URL",
    "Error compiling script": "Tidegate needs Redis 7 or newer",
    "unknown command .?EVAL": "It must run scripts; for a sentinel, use redis+sentinel://",
    "unknown command .?SENTINEL": "This is no sentinel, so use a redis:// URL",
    "has an answer to SENTINEL": "Check the service's name in the URL",
    "CERTIFICATE_VERIFY_FAILED": "Check the URL's host, or name the authority in ssl_ca_certs",
    "WRONG_VERSION_NUMBER": "It does not speak TLS, so use a redis:// URL",
    "ClusterCrossSlotError": "It must choose a key's shard by the hash tag, as Redis Cluster does",
}

logger = logging.getLogger("tidegate")


class Connector:
    """Makes connections, not yet open, to any of a URL's servers."""

    def __init__(self, url: RedisUrl, timeout: float) -> None:
        self.url = url
        self.timeout = timeout
        self.by_slot = url.kind == "cluster"
        """Whether a call may touch only one slot. A server that says CROSSSLOT turns it on."""
        self._names: dict[Address, list[str]] = {}
        self._policy_seen: bytes | None = None
        try:
            self.blocking(url.addresses[0], url.options)
        except redis.RedisError as problem:
            raise invalid("url", str(problem)) from None

    def blocking(self, address: Address, options: dict[str, Any]) -> Any:
        kinds = redis.Connection, TlsConnection, redis.UnixDomainSocketConnection
        return self._make(kinds, address, self.timeout, options)

    def for_loop(self, address: Address) -> Any:
        """Makes a connection with no time-out of its own, since its channel keeps the time."""
        library = redis.asyncio
        kinds = library.Connection, AsyncTlsConnection, library.UnixDomainSocketConnection
        return self._make(kinds, address, None, self.url.options)

    def note_host_name(self, address: Address, name: str) -> None:
        """Records the name that a cluster announces for a node, which its certificate may bear."""
        if name not in (names := self._names_of(address)):
            names.insert(0, name)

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
                with delaying_forks():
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

    def _make(
        self,
        kinds: tuple[Any, ...],
        address: Address,
        timeout: float | None,
        options: dict[str, Any],
    ) -> Any:
        # A bare connection never retries, which matters: a check sent twice is charged twice.
        plain, secure, local = kinds
        options = {"socket_timeout": timeout, "socket_connect_timeout": timeout, **options}
        host, port = address
        if host.startswith("/"):
            connection = local(path=host, protocol=2, **options)
        elif self.url.tls:
            connection = secure(host=host, port=port, protocol=2, **options)
            connection.names = self._names_of(address)
        else:
            connection = plain(host=host, port=port, protocol=2, **options)
        # This spares CLIENT SETINFO. Each release of redis-py reads one or two of these names.
        connection.driver_info = connection.lib_name = connection.lib_version = None
        return connection

    def _names_of(self, address: Address) -> list[str]:
        names = dict.fromkeys(host for host, _ in [address, *self.url.addresses])
        return self._names.setdefault(address, list(names))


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

    def redirect(self, operation: Operation, waiter: Any, redirection: Exception) -> None:
        """Deals with an operation that did not run, because its slot is on another node."""
        waiter.redirect(redirection)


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
    """A connection that one thread uses at a time, and that opens again when it is needed.

    redis-py opens it. Calls then use its socket and parser directly, which is much quicker.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection: Any = None
        self._poller: select.poll | None = None

    def prepare(self) -> None:
        """Connects, unless the connection is open and has nothing to read."""
        if self._is_usable():
            return
        self.close()
        try:
            self._connection = self._server.connection()
            with delaying_forks():
                self._connection.send_command("INFO", "memory")
                info = self.read()
            if isinstance(info, bytes):  # An ACL may forbid INFO.
                self._server.connector.warn_of_eviction(info)
            if hasattr(select, "poll"):
                self._poller = select.poll()
                self._poller.register(self._connection._sock, select.POLLIN)
        except BaseException:
            self.close()
            raise

    def send(self, request: bytes | None) -> None:
        if request:
            self._connection._sock.sendall(request)

    def read(self) -> Any:
        """Returns the next reply, which may be an error. An interrupted read can be resumed."""
        return self._connection._parser.read_response()

    def close(self) -> None:
        connection, self._connection, self._poller = self._connection, None, None
        if connection is not None:
            connection.disconnect()

    def _is_usable(self) -> bool:
        # Noticing before the send that Redis closed an idle connection is the only safe retry.
        if self._poller is not None and not self._poller.poll(0):
            return True
        try:
            return self._connection is not None and not self._connection.can_read()
        except redis.ConnectionError:
            return False


def describe(error: BaseException) -> str:
    """Returns the cause of a failure, which is a `WrongSetup` if waiting will not cure it."""
    cause = f"Redis failed with {type(error).__name__}: {error}"
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, cause):
            return WrongSetup(f"{cause.rstrip('. ')}. {advice}")
    return cause

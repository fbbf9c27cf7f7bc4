"""TLS connections to a server whose certificate may be for any of several names.

A cluster or a sentinel sends clients to addresses. The certificate there may be for that address,
for a host name that the node announces, or for the one name in the URL.
"""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import redis
import redis.asyncio

# These are OpenSSL's codes for a valid certificate of some other host name or address.
_FOR_ANOTHER_NAME = (62, 64)


class _Names:
    """Tries each name in turn. A server's connections share `names`, with the last good first."""

    names: list[str]
    _name = ""

    def _attempts(self) -> Iterator[Any]:
        names = self.names.copy()
        for self._name in names:
            yield self._attempt(is_last=self._name == names[-1])

    @contextmanager
    def _attempt(self, is_last: bool) -> Iterator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            if is_last or error.verify_code not in _FOR_ANOTHER_NAME:
                raise
        else:
            self.names[:] = dict.fromkeys([self._name, *self.names])


class TlsConnection(_Names, redis.SSLConnection):
    def _connect(self) -> Any:
        for attempt in self._attempts():
            with attempt:
                return super()._connect()  # type: ignore[no-untyped-call]
        return None

    def _wrap_socket_with_ssl(self, sock: Any) -> Any:
        address, self.host = self.host, self._name
        try:
            return super()._wrap_socket_with_ssl(sock)  # type: ignore[no-untyped-call]
        finally:
            self.host = address


class AsyncTlsConnection(_Names, redis.asyncio.SSLConnection):
    async def _connect(self) -> None:
        for attempt in self._attempts():
            with attempt:
                await super()._connect()  # type: ignore[no-untyped-call]
                return

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._name}

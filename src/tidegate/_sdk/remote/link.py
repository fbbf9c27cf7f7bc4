"""One kept connection to the server, for one thread. It never sends anything twice."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from typing import Any, TypeVar

import msgspec
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError

from tidegate._core.errors import TidegateError
from tidegate._sdk.remote.project import Project

# Load balancers and NATs forget an idle connection after a minute or so, some without a word.
_MAX_IDLE_SECONDS = 30.0
_WRONG_KEY = "The Tidegate server refused this gate's secret key"
_CAUSES = {
    "UNAUTHENTICATED": f"{_WRONG_KEY}: it is mistyped or revoked.",
    "RATE_LIMITED": f"{_WRONG_KEY}: too many authentications from this address have failed.",
}

Reply = TypeVar("Reply")


class Unreachable(Exception):
    """An outage. The request may have arrived."""


class Dropped(Unreachable):
    """A connection that had served before broke, so the server may well be fine."""


class _Envelope(msgspec.Struct):
    code: str
    message: str
    details: dict[str, Any]


class Link:
    def __init__(self, project: Project, timeout: float) -> None:
        self._project = project
        self._timeout = timeout
        self._interrupted = False
        self._connection: HTTPConnection | None = None
        self._used_at = 0.0
        self._headers = {
            "Authorization": f"Bearer {project.secret_key}",
            "Content-Type": "application/json",
            "User-Agent": "tidegate",
        }

    def call(self, path: str, body: bytes | None, decode: Callable[[bytes], Reply]) -> Reply:
        """POST `body`, or GET. A TidegateError means that the gate is set up wrongly."""
        status, data = self._exchange(self._project.root + path, body)
        with suppress(ValueError, msgspec.DecodeError):
            if 200 <= status < 300:
                return decode(data)
            error = msgspec.json.decode(data, type=_Envelope)
            if status >= 500 or status == 408:
                raise Unreachable(f"the server answered {status} {error.code}")
            if error.code in _CAUSES:
                raise TidegateError("UNAUTHENTICATED", _CAUSES[error.code])
            message = f"The Tidegate server refused a call for project {self._project.id}."
            raise TidegateError(error.code, f"{message} {error.message}", error.details)
        # Such as a load balancer's page, while no server is behind it.
        raise Unreachable(f"the gate's URL answered {status}, and not as Tidegate does")

    def interrupt(self) -> None:
        """From any thread: end a call that is waiting for its reply, and allow no other."""
        self._interrupted = True
        sock = getattr(self._connection, "sock", None)
        with suppress(OSError):
            if sock is not None:
                socket.socket.shutdown(sock, socket.SHUT_RDWR)  # Beneath TLS, which has state.

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _exchange(self, target: str, body: bytes | None) -> tuple[int, bytes]:
        connection = self._connection
        # Noticing before the send that the server closed an idle connection is the only safe retry.
        kept = (
            connection is not None
            and time.monotonic() - self._used_at < _MAX_IDLE_SECONDS
            and connection.is_connected
        )
        try:
            if connection is None or not kept:
                self.close()
                project = self._project
                kind = HTTPSConnection if project.tls else HTTPConnection
                connection = self._connection = kind(
                    project.host, project.port, timeout=self._timeout
                )
                connection.connect()
            if self._interrupted:  # It may have come while there was no socket to shut.
                raise OSError("the call was interrupted")
            connection.request("GET" if body is None else "POST", target, body, self._headers)
            response = connection.getresponse()
            self._used_at = time.monotonic()
            return response.status, response.data
        except (OSError, HTTPException, HTTPError) as error:
            self.close()
            failure = Dropped if kept and isinstance(error, ConnectionError) else Unreachable
            if isinstance(error, TimeoutError):
                raise failure(f"no reply in {self._timeout * 1000:.0f} ms") from None
            raise failure(f"{type(error).__name__}: {error.__cause__ or error}") from None

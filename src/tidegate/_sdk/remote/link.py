"""Says which server and project a gate speaks to, and makes its HTTP calls."""

import os
import re
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError

from tidegate._core.api_keys import API_KEY_PREFIXES
from tidegate._core.credentials import SECRET_KEY_PREFIX
from tidegate._core.errors import TidegateError, invalid
from tidegate._core.subjects import is_uuid
from tidegate._counters.forks import delaying_forks

# Load balancers and NATs forget an idle connection after a minute or so, some without a word.
_MAX_IDLE_SECONDS = 30.0
_WRONG_KEY = "The Tidegate server refused this gate's secret key"
_CAUSES = {
    "UNAUTHENTICATED": f"{_WRONG_KEY}: it is mistyped or revoked.",
    "RATE_LIMITED": f"{_WRONG_KEY}: too many authentications from this address have failed.",
}

_is_secret_key = re.compile(f"{SECRET_KEY_PREFIX}[!-~]+").fullmatch
_is_printable = re.compile("[!-~]*").fullmatch
_URL_RULE = "must be like https://limits.example or http://127.0.0.1:8470, with no user or query"

T = TypeVar("T")


class Project(msgspec.Struct, frozen=True):
    tls: bool
    host: str
    port: int
    root: str
    """The path that the server is behind, if any."""
    secret_key: str
    id: str
    env: str

    def __repr__(self) -> str:
        return f"Project({self.id} at {self.host}:{self.port})"


def read_project(url: str, secret_key: object, project_id: object, env: object) -> Project:
    """Reads a gate's options for a server. No error repeats the URL or the key."""
    try:
        parts = urlsplit(url.strip())
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise invalid("url", _URL_RULE) from None
    if not host or "@" in parts.netloc or parts.query or not _is_printable(host + parts.path):
        raise invalid("url", _URL_RULE)
    key = _given_or_set(secret_key, "TIDEGATE_SECRET_KEY")
    if not _is_secret_key(key):
        raise invalid("secret_key", "must be a krsk_… key, given here or in TIDEGATE_SECRET_KEY")
    project = _given_or_set(project_id, "TIDEGATE_PROJECT_ID").lower()
    if not is_uuid(project):
        raise invalid("project_id", "must be a UUID, given here or in TIDEGATE_PROJECT_ID")
    if not isinstance(env, str) or env not in API_KEY_PREFIXES:
        raise invalid("env", "must be 'live' or 'test'")
    tls = parts.scheme == "https"
    root = parts.path.rstrip("/").removesuffix("/v1")
    return Project(tls, host, port or (443 if tls else 80), root, key, project, env)


def _given_or_set(given: object, variable: str) -> str:
    return str(os.environ.get(variable, "") if given is None else given).strip()


class Unreachable(Exception):
    """An outage. The request may have arrived."""


class NotRun(Unreachable):
    """An outage in which the request is known to have changed nothing."""


class Dropped(Unreachable):
    """A connection that had served before broke, so the server may well be fine."""


class _Envelope(msgspec.Struct):
    code: str
    message: str
    details: dict[str, Any]


class Link:
    """One kept connection to the server, for one thread. It never sends anything twice."""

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

    def call(self, path: str, body: bytes | None, decode: Callable[[bytes], T]) -> T:
        """Sends a POST with `body`, or else a GET. A TidegateError means a wrong set-up."""
        status, data = self._exchange(self._project.root + path, body)
        with suppress(ValueError, msgspec.DecodeError):
            if 200 <= status < 300:
                return decode(data)
            error = msgspec.json.decode(data, type=_Envelope)
            if status >= 500 or status == 408:
                failure = Unreachable if status == 500 else NotRun
                raise failure(f"the server answered {status} {error.code}")
            if error.code in _CAUSES:
                raise TidegateError("UNAUTHENTICATED", _CAUSES[error.code])
            message = f"The Tidegate server refused a call for project {self._project.id}."
            raise TidegateError(error.code, f"{message} {error.message}", error.details)
        # Such as a load balancer's page, while no server is behind it.
        failure = NotRun if status == 503 or 300 <= status < 500 else Unreachable
        raise failure(f"the gate's URL answered {status}, and not as Tidegate does")

    def interrupt(self) -> None:
        """Ends a call that is waiting for its reply, and allows no other. Any thread may."""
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
        failure: type[Unreachable] = NotRun
        try:
            # TLS finishes setting a connection up as it reads the first reply.
            with nullcontext() if kept else delaying_forks():
                if connection is None or not kept:
                    self.close()
                    connection = self._connection = _connection(self._project, self._timeout)
                    connection.connect()
                if self._interrupted:  # It may have come while there was no socket to shut.
                    raise OSError("the call was interrupted")
                failure = Unreachable
                connection.request("GET" if body is None else "POST", target, body, self._headers)
                response = connection.getresponse()
            self._used_at = time.monotonic()
            return response.status, response.data
        except (OSError, HTTPException, HTTPError) as error:
            self.close()
            if kept and isinstance(error, ConnectionError):
                failure = Dropped
            if isinstance(error, TimeoutError):
                raise failure(f"no reply in {self._timeout * 1000:.0f} ms") from None
            raise failure(f"{type(error).__name__}: {error.__cause__ or error}") from None


def _connection(project: Project, timeout: float) -> HTTPConnection:
    if not project.tls:
        return HTTPConnection(project.host, project.port, timeout=timeout)
    # urllib3's own context recurses without end if gevent patched ssl after urllib3 was imported.
    context = ssl.create_default_context()
    return HTTPSConnection(project.host, project.port, timeout=timeout, ssl_context=context)

"""Describes a request, and finds its client, for the enforcer and a vendor's `identify`."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from tidegate._core.addresses import Network, address_subject, client_address
from tidegate._core.policy import Caller

_is_json = re.compile(r"(?i)(?:^|,)\s*+application/(?:[^;,]*\+)?json\s*+(?:[;,]|$)").search
_UNPREFIXED = ("CONTENT_TYPE", "CONTENT_LENGTH")
_LONGEST_CACHED_HEADER = 200

logger = logging.getLogger("tidegate")


class Headers(Mapping[str, str]):
    """A request's headers, whose names match in any case. They are read in place, not copied.

    Every request needs the three attributes, so they are read up front.
    """

    __slots__ = ("_is_taken_as_json", "forwarded_for", "has_content_type", "origin")

    forwarded_for: str
    has_content_type: bool
    origin: str | None

    def __getitem__(self, name: str) -> str:
        value = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def take_body_as_json(self) -> None:
        """Holds the body to the JSON cap, since the application parses it whatever its type."""
        self.has_content_type = self._is_taken_as_json = True

    def __len__(self) -> int:
        return sum(1 for _ in self)


class AsgiHeaders(Headers):
    __slots__ = ("_values",)

    def __init__(self, pairs: Sequence[tuple[bytes, bytes]]) -> None:
        self._values = values = dict(pairs)
        if len(values) < len(pairs):
            # Of repeated headers Starlette reads the first, and `identify` must see the same one.
            values.update(reversed(pairs))
            for name, separator in ((b"x-forwarded-for", b","), (b"cookie", b"; ")):
                if name in values:
                    values[name] = separator.join(value for key, value in pairs if key == name)
        forwarded_for, origin = values.get(b"x-forwarded-for"), values.get(b"origin")
        self.forwarded_for = "" if forwarded_for is None else forwarded_for.decode("latin-1")
        self.has_content_type = bool(values.get(b"content-type"))
        self.origin = None if origin is None else origin.decode("latin-1")

    def __getitem__(self, name: str) -> str:
        try:
            return self._values[name.lower().encode()].decode("latin-1")
        except KeyError:
            raise KeyError(name) from None

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name.lower().encode())
        return default if value is None else value.decode("latin-1")

    def __iter__(self) -> Iterator[str]:
        return (name.decode("latin-1") for name in self._values)

    def may_have_body(self, method: str) -> bool:
        # Under HTTP/2, a body needs no header.
        length = self._values.get(b"content-length", b"0" if method == "GET" else b"")
        return length != b"0" or b"transfer-encoding" in self._values


class WsgiHeaders(Headers):
    __slots__ = ("_environ",)

    def __init__(self, environ: Mapping[str, Any]) -> None:
        self._environ = environ
        self.forwarded_for = environ.get("HTTP_X_FORWARDED_FOR", "")
        self.has_content_type = bool(environ.get("CONTENT_TYPE"))
        self.origin = environ.get("HTTP_ORIGIN")

    def get(self, name: str, default: Any = None) -> Any:
        key = name.upper().replace("-", "_")
        if key in _UNPREFIXED:
            return self._environ.get(key) or default
        return self._environ.get(f"HTTP_{key}", default)

    def __iter__(self) -> Iterator[str]:
        for key, value in self._environ.items():
            name = key.removeprefix("HTTP_")
            if (key in _UNPREFIXED and value) or (name != key and name not in _UNPREFIXED):
                yield name.lower().replace("_", "-")


class Request(msgspec.Struct):
    """A request, as `identify`, a throttle's functions and the other options get it."""

    method: str
    """The HTTP method, in upper case."""
    path: str
    """The decoded path, with a leading slash, and without the prefix that it is mounted at."""
    headers: Headers
    """The headers, as a mapping whose names match in any case."""
    peer: str | None
    """The other end of the connection, which may be a proxy."""
    raw: Any = None
    """The ASGI scope, the WSGI environ or Django's HttpRequest."""
    client_ip: str | None = None
    """The client's address, behind any trusted proxies. It is set before `identify` runs."""
    public: bool = False
    """Whether the policy lets this route be called with no key."""
    alias: str | None = None
    """Another path that the framework takes to the same handler. Its limits apply too."""
    caller: Caller | None = None
    """The caller once it is known, for a throttle's functions and for `on_refusal`."""

    def __repr__(self) -> str:
        return f"Request({self.method} {self.path!r})"  # Headers hold keys.


def is_preflight(headers: Headers) -> bool:
    """Says whether an OPTIONS request is a browser's, which never has a body or credentials."""
    return (
        "origin" in headers
        and "access-control-request-method" in headers
        and headers.get("content-length", "0") == "0"
        and not any(name in headers for name in ("transfer-encoding", "authorization", "x-api-key"))
    )


def json_length(headers: Headers) -> int | None:
    """Returns a JSON body's length: 0 for any other body, and None if only reading can tell."""
    if not (_is_json(headers.get("content-type", "")) or hasattr(headers, "_is_taken_as_json")):
        return 0
    length = headers.get("content-length", "")
    if length.isdecimal() and len(length) < 20 and "transfer-encoding" not in headers:
        return int(length)
    return None


class ClientFinder:
    """Finds each request's client behind the proxies that the vendor trusts."""

    def __init__(self, trusted_proxies: tuple[Network, ...]) -> None:
        self._trusted = trusted_proxies
        self._recent = lru_cache(16_384)(self._find)
        self._warned = False

    def find(self, peer: str | None, forwarded_for: str) -> tuple[str | None, str]:
        """Returns the client's address, and the subject that it is counted under."""
        if forwarded_for and not self._trusted:
            hops, forwarded_for = forwarded_for, ""
            # A peer that is among the hops was put there by the server or by other middleware.
            if not self._warned and peer not in [hop.strip() for hop in hops.split(",")]:
                self._warned = True
                logger.warning(
                    "Ignoring X-Forwarded-For, since no trusted_proxies are set. Behind a proxy, "
                    "all clients share its address limit until you name it there."
                )
        if len(forwarded_for) > _LONGEST_CACHED_HEADER:
            return self._find(peer, forwarded_for)
        return self._recent(peer, forwarded_for)

    def _find(self, peer: str | None, forwarded_for: str) -> tuple[str | None, str]:
        address = client_address(peer, forwarded_for, self._trusted)
        return None if address is None else str(address), address_subject(address)

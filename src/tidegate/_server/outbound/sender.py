"""Sends signed POST requests, only to addresses that the guard allows.

A request takes bounded time and memory, whatever the other end does.
"""

import asyncio
import os
import socket
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from ipaddress import ip_address
from typing import Literal, Self

import aiohttp
import msgspec
from aiohttp.abc import AbstractResolver, ResolveResult

from tidegate._core.addresses import Network
from tidegate._core.errors import TidegateError
from tidegate._counters.clock import Timekeeper
from tidegate._server.outbound.guard import checked_url, is_allowed, literal_address, not_public
from tidegate._server.outbound.signing import signature_headers
from tidegate._server.time_sharing import take_turn

_CONCURRENT_LOOK_UPS = 128

LookUp = Callable[[str], Awaitable[Sequence[str]]]
"""Gives a host name's addresses. It raises OSError if there are none."""

_LOOK_UP_AT_SAVE_SECONDS = 2
# Under the 5 s after which many servers close an idle connection, perhaps as it is reused.
_KEEP_ALIVE_SECONDS = 4
_MAX_ERROR_LENGTH = 300
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32

Failure = Literal["not_allowed", "unreachable", "timed_out", "too_large"]


class GuardedResolver(AbstractResolver):
    """Resolves host names, and returns only the addresses that the guard allows.

    aiohttp connects to what this returns, so a second DNS answer can't replace a checked one.
    """

    def __init__(self, allow: tuple[Network, ...], look_up: LookUp | None = None) -> None:
        self._allow = allow
        self._look_up = look_up or self._getaddrinfo
        # Not the loop's few threads, which some slow name servers would fill.
        self._threads = ThreadPoolExecutor(_CONCURRENT_LOOK_UPS, "tidegate-resolver")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        allowed = [
            ResolveResult(
                hostname=host,
                host=str(address),
                port=port,
                family=socket.AF_INET if address.version == 4 else socket.AF_INET6,
                proto=socket.IPPROTO_TCP,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address in map(ip_address, await self._look_up(host))
            if is_allowed(address, self._allow)
        ]
        if not allowed:
            raise not_public(host)
        return allowed

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _getaddrinfo(self, host: str) -> list[str]:
        found = await asyncio.get_running_loop().run_in_executor(
            self._threads, socket.getaddrinfo, host, None, socket.AF_UNSPEC, socket.SOCK_STREAM
        )
        return [str(address[0]) for *_, address in found]


class HttpResult(msgspec.Struct):
    """Holds the result of one POST: the response, or why there was none.

    If it has both a `status` and a `failure`, `body` is only the start of the response's body.
    """

    at_ms: int
    duration_ms: int = 0
    status: int | None = None
    headers: Mapping[str, str] = {}
    body: bytes = b""
    failure: Failure | None = None
    error: str | None = None
    """The failure, in words. It never holds the URL's path, query or password."""

    @property
    def is_success(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


class Sender:
    """Sends requests to customers' URLs.

    It follows no redirect, keeps no cookie and takes no proxy from the environment.
    """

    def __init__(
        self, allow: tuple[Network, ...], time: Timekeeper, look_up: LookUp | None = None
    ) -> None:
        self._allow = allow
        self._time = time
        self._resolver = GuardedResolver(allow, look_up)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # Callers bound their own calls. A bound here would let slow hosts delay the rest.
            connector=aiohttp.TCPConnector(
                resolver=self._resolver, limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS
            ),
            headers={
                "User-Agent": f"Tidegate/{version('tidegate')}",
                "Content-Type": "application/json",
                "Accept-Encoding": "identity",
            },
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            trust_env=False,
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._session.close()
        await self._resolver.close()

    async def check(self, url: str) -> None:
        """Checks a URL that is being saved, and raises URL_NOT_ALLOWED.

        A name with no address yet passes, since it may get one.
        """
        host = checked_url(url, self._allow).raw_host or ""
        if literal_address(host) is None:
            with suppress(OSError):
                async with asyncio.timeout(_LOOK_UP_AT_SAVE_SECONDS):
                    await self._resolver.resolve(host)

    async def post(
        self,
        url: str,
        message_id: str,
        body: bytes,
        secrets: Sequence[str],
        headers: Mapping[str, str],
        *,
        seconds: float,
        max_bytes: int,
        body_seconds: float | None = None,
    ) -> HttpResult:
        """Signs and sends a body. A failure is returned in the result, and never raised.

        `seconds` bounds the whole call, and `body_seconds` the reading of the response's body.
        """
        await take_turn("call")
        reply, started = HttpResult(self._time.now_ms()), self._time.monotonic()
        signed = signature_headers(message_id, body, secrets, reply.at_ms) | dict(headers)
        loop, received = asyncio.get_running_loop(), bytearray()
        deadline = loop.time() + seconds
        try:
            async with (
                asyncio.timeout_at(deadline) as limit,
                self._session.post(
                    checked_url(url, self._allow), data=body, headers=signed, allow_redirects=False
                ) as response,
            ):
                reply.status, reply.headers = response.status, response.headers
                if body_seconds is not None and not response.content.is_eof():
                    limit.reschedule(min(deadline, loop.time() + body_seconds))
                while room := max_bytes + 1 - len(received):
                    if not (chunk := await response.content.read(room)):
                        break
                    received += chunk
        except TimeoutError:
            reply.failure = "timed_out"
            reply.error = (
                "The reply did not end." if reply.status else f"No reply in {seconds:g} s."
            )
        except TidegateError as refusal:
            reply.failure, reply.error = "not_allowed", str(refusal)
        except Exception as error:  # The other end chooses what the parser raises.
            reply.failure, reply.error = "unreachable", _describe(error)[:_MAX_ERROR_LENGTH]
        _keep_body(reply, bytes(received), max_bytes)
        reply.duration_ms = round((self._time.monotonic() - started) * 1000)
        return reply


def _keep_body(reply: HttpResult, received: bytes, max_bytes: int) -> None:
    body = received
    if received and reply.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate"):
        decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
        with suppress(zlib.error):
            body = decoder.decompress(received, max_bytes + 1)
        if not (decoder.eof or reply.failure):
            reply.failure, reply.error = "unreachable", "The compressed reply is cut or damaged."
    if max(len(received), len(body)) > max_bytes:
        reply.failure, reply.error = "too_large", f"The reply is over {max_bytes:,} bytes."
    reply.body = body[:max_bytes]


def _describe(error: Exception) -> str:
    match error:
        case aiohttp.ClientConnectorDNSError():
            return f"The name {error.host} could not be resolved."
        case aiohttp.ClientConnectorCertificateError():
            return f"The certificate was refused: {error.certificate_error}"
        case aiohttp.ClientSSLError():
            return f"TLS failed: {error.os_error}"
        case OSError() if error.errno:
            return f"The connection failed: {os.strerror(error.errno)}."
        case aiohttp.ClientResponseError():
            return "The reply is not valid HTTP."
        case aiohttp.ClientConnectionError() | aiohttp.ClientPayloadError():
            return "The connection closed before the reply ended."
    return f"The request failed with {type(error).__name__}."

"""Resolves host names, and hands on only the addresses that the guard allows."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

from aiohttp.abc import AbstractResolver, ResolveResult

from tidegate._core.addresses import Network
from tidegate._server.outbound.guard import is_allowed, not_public

_CONCURRENT_LOOK_UPS = 128

LookUp = Callable[[str], Awaitable[Sequence[str]]]
"""From a host name to its addresses. Raises OSError if it has none."""


class GuardedResolver(AbstractResolver):
    """aiohttp connects to what this returns, so a second answer can't replace a checked one."""

    def __init__(self, allow: tuple[Network, ...], look_up: LookUp | None = None) -> None:
        self._allow = allow
        self._look_up = look_up or self._ask_the_system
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

    async def _ask_the_system(self, host: str) -> list[str]:
        found = await asyncio.get_running_loop().run_in_executor(
            self._threads, socket.getaddrinfo, host, None, socket.AF_UNSPEC, socket.SOCK_STREAM
        )
        return [str(address[0]) for *_, address in found]

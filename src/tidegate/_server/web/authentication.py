"""Finds out who is calling, and limits failed attempts."""

import asyncio
from collections import defaultdict

from starlette.requests import HTTPConnection

from tidegate._core.addresses import Network, address_subject, client_address
from tidegate._core.credentials import SECRET_KEY_PREFIX, bearer_token, key_digest
from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit
from tidegate._core.operations import LimitSet, Operation
from tidegate._core.refusals import refusal
from tidegate._counters.clock import Clock, now_ms
from tidegate._counters.table import CounterTable
from tidegate._server.web.secret_keys import Principal, SecretKeyCache

FAILED_AUTHENTICATIONS = Limit.parse("120/minute", name="failed-auth")
MAX_WATCHED_ADDRESSES = 100_000

_FAILURE_LIMITS = LimitSet([FAILED_AUTHENTICATIONS], has_key=True, has_tenant=False)
_TOO_MANY = "Too many failed authentications from this address."


class Authenticator:
    def __init__(
        self, keys: SecretKeyCache, trusted_proxies: tuple[Network, ...], clock: Clock = now_ms
    ) -> None:
        self._keys = keys
        self._trusted_proxies = trusted_proxies
        # In this process, so that the limit holds while the counter store is down.
        self._failures = CounterTable(MAX_WATCHED_ADDRESSES, clock)
        self._undecided: defaultdict[str, set[asyncio.Event]] = defaultdict(set)

    async def authenticate(self, request: HTTPConnection, *, tolerant: bool = False) -> Principal:
        """Returns the bearer of the request's secret key. See SecretKeyCache for `tolerant`."""
        values = request.headers.getlist("authorization")
        key = bearer_token(values[0]) if len(values) == 1 else ""
        return await self.authenticate_key(key, request, tolerant=tolerant)

    async def authenticate_key(
        self, key: str, request: HTTPConnection, *, tolerant: bool = False
    ) -> Principal:
        digest = key_digest(key, SECRET_KEY_PREFIX)
        if digest and (principal := self._keys.warm(digest, tolerant)):
            return principal
        address = self.address(request)
        if digest and (principal := await self._look_up(digest, address, tolerant)):
            return principal
        self._count_failures(address, 1)
        raise TidegateError("UNAUTHENTICATED", headers={"WWW-Authenticate": "Bearer"})

    async def _look_up(self, digest: bytes, address: str, tolerant: bool) -> Principal | None:
        # Each look-up under way may yet fail, so no more start than the address has failures left.
        while not (self._keys.is_recent(digest) or self._keys.is_being_looked_up(digest)):
            failures_left = self._count_failures(address, 0)
            if len(self._undecided[address]) < failures_left:
                decided = asyncio.Event()
                self._undecided[address].add(decided)
                try:
                    return await self._keys.look_up(digest, tolerant)
                finally:
                    decided.set()
                    self._undecided[address].remove(decided)
                    if not self._undecided[address]:
                        del self._undecided[address]
            await next(iter(self._undecided[address])).wait()
        return await self._keys.look_up(digest, tolerant)

    def _count_failures(self, address: str, count: int) -> int:
        """Returns how many failures the address has left, or raises the 429. 0 only looks."""
        operation = Operation(
            "check" if count else "peek", _FAILURE_LIMITS, "", None, address, count
        )
        result = self._failures.run(operation)
        if not result.allowed:
            raise refusal(result, "ip", _TOO_MANY)
        headline = result.headline()
        return 0 if headline is None else headline.remaining

    def address(self, request: HTTPConnection) -> str:
        """Returns the client's address, as limits on an address count it."""
        peer = request.client.host if request.client else None
        forwarded_for = ",".join(request.headers.getlist("x-forwarded-for"))
        return address_subject(client_address(peer, forwarded_for, self._trusted_proxies))

"""Who is calling, and the limit on failed attempts."""

import asyncio
from collections import defaultdict

from starlette.requests import HTTPConnection

from tidegate._core.addresses import Network, address_subject, client_address
from tidegate._core.credentials import SECRET_KEY_PREFIX, bearer_token, key_digest
from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit
from tidegate._core.refusals import rate_limited
from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._counters.clock import Clock, now_ms
from tidegate._counters.table import CounterTable
from tidegate._server.web.secret_keys import Principal, SecretKeyCache

FAILED_AUTHENTICATIONS = Limit.parse("120/minute", name="failed-auth")
MAX_WATCHED_ADDRESSES = 100_000

_FAILURE, _PEEK = (
    Terms([FAILED_AUTHENTICATIONS], cost, has_key=True, has_tenant=False) for cost in (1, 0)
)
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
        """The bearer of the request's secret key. See SecretKeyCache for `tolerant`."""
        values = request.headers.getlist("authorization")
        key = bearer_token(values[0]) if len(values) == 1 else ""
        return await self.authenticate_key(key, request, tolerant=tolerant)

    async def authenticate_key(
        self, key: str, request: HTTPConnection, *, tolerant: bool = False
    ) -> Principal:
        digest = key_digest(key, SECRET_KEY_PREFIX)
        if digest and (principal := self._keys.warm(digest, tolerant)):
            return principal
        address = self._address(request)
        if digest and (principal := await self._look_up(digest, address, tolerant)):
            return principal
        if not (verdict := self._count(_FAILURE, address)):
            raise rate_limited(verdict, "ip", _TOO_MANY)
        raise TidegateError("UNAUTHENTICATED", headers={"WWW-Authenticate": "Bearer"})

    async def _look_up(self, digest: bytes, address: str, tolerant: bool) -> Principal | None:
        # Each look-up under way may yet fail, so no more start than the address has failures left.
        while not (self._keys.is_recent(digest) or self._keys.is_being_looked_up(digest)):
            if not (verdict := self._count(_PEEK, address)):
                raise rate_limited(verdict, "ip", _TOO_MANY)
            if len(self._undecided[address]) < verdict.limits[0].remaining:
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

    def _count(self, terms: Terms, address: str) -> Verdict:
        return self._failures.check(terms, "", None, address)

    def _address(self, request: HTTPConnection) -> str:
        peer = request.client.host if request.client else None
        forwarded_for = ",".join(request.headers.getlist("x-forwarded-for"))
        return address_subject(client_address(peer, forwarded_for, self._trusted_proxies))

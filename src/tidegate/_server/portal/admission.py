"""Applies the portal's own limits, before a request costs a query.

They are counted in this process, so they hold while the counter store is down, and they spend
nothing of the tenant's plan.
"""

import asyncio
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from tidegate._core.limits import Limit
from tidegate._core.operations import Operation, compile_limits
from tidegate._core.refusals import refusal
from tidegate._counters.clock import Clock
from tidegate._counters.table import CounterTable
from tidegate._server.portal.bounds import (
    CHANGES,
    CONCURRENT_REQUESTS,
    FAILED_LOOK_UPS,
    MAX_REMEMBERED,
    REQUESTS,
)
from tidegate._server.portal.links import Grant

Find = Callable[[str], Awaitable[Grant | None]]


class Admission:
    def __init__(self, clock: Clock) -> None:
        # Apart, so that a flood of addresses can't take the room of the tenants' counters.
        self._of_tenants = CounterTable(MAX_REMEMBERED, clock)
        self._of_addresses = CounterTable(MAX_REMEMBERED, clock)
        self._tenant_ids: dict[str, str] = {}
        """Whose each token was when it last worked. It only decides whom to charge."""
        self._first_look_ups = asyncio.Semaphore(CONCURRENT_REQUESTS)
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def look_up(self, find: Find, token: str, address: str) -> Grant | None:
        """Finds a token's grant, and charges its tenant, or else the address if it doesn't work.

        Raises RATE_LIMITED. A token that worked before is never refused for its address.
        """
        if tenant_id := self._tenant_ids.get(token):
            _charge(self._of_tenants, REQUESTS, tenant_id)
            async with self.slot(tenant_id):
                grant = await find(token)
            if not (grant and grant.is_valid):
                self._tenant_ids.pop(token, None)
            return grant
        async with self._first_look_ups:
            _charge(self._of_addresses, FAILED_LOOK_UPS, address, 0)
            grant = await find(token)
            if not (grant and grant.is_valid):
                _charge(self._of_addresses, FAILED_LOOK_UPS, address)
                return grant
        self.remember(token, grant.tenant_id)
        _charge(self._of_tenants, REQUESTS, grant.tenant_id)
        return grant

    def remember(self, token: str, tenant_id: str) -> None:
        if len(self._tenant_ids) >= MAX_REMEMBERED:
            del self._tenant_ids[next(iter(self._tenant_ids))]
        self._tenant_ids[token] = tenant_id

    def charge_change(self, tenant_id: str) -> None:
        _charge(self._of_tenants, CHANGES, tenant_id)

    def slot(self, tenant_id: str) -> asyncio.Semaphore:
        """Makes a tenant's requests wait for each other, and leave connections to everyone else."""
        return self._slots.setdefault(tenant_id, asyncio.Semaphore(CONCURRENT_REQUESTS))


def _charge(table: CounterTable, limit: Limit, subject: str, cost: int = 1) -> None:
    limits = compile_limits((limit,), True, False, None)
    result = table.run(Operation("check" if cost else "peek", limits, "", None, subject, cost))
    if not result.allowed:
        raise refusal(result, "portal")

"""Turns a caller that is named by the vendor's own id into the server's tenant."""

import logging
from collections.abc import Awaitable
from inspect import isawaitable

from msgspec.structs import replace

from tidegate._core.api_keys import metadata_of
from tidegate._core.errors import TidegateError
from tidegate._core.policy import Caller, Layer
from tidegate._counters.clock import Clock
from tidegate._sdk.enforcement.identity import Identified, Identify, Identity
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.remote.feed import Feed

_MOST_WARNINGS = 100

logger = logging.getLogger("tidegate")


class ExternalIds:
    """Wraps a vendor's `identify`. Tenants come from the feed, so a request makes no call.

    An application with a policy of its own follows no feed until its first external id.
    """

    def __init__(self, identify: Identify, feed: Feed, env: str, clock: Clock) -> None:
        self._identify = identify
        self._feed = feed
        self._env = env
        self._clock = clock
        self._unknown: set[str] = set()

    def identify(self, request: Request) -> Identified | Awaitable[Identified]:
        found = self._identify(request)
        if isinstance(found, Caller):
            if found.external_id is None:
                return self._with_own_quotas(found)
            if self._feed.is_current():
                return self._as_tenant(found, found.external_id, request)
        elif not isawaitable(found):
            return found
        return self._later(found, request)

    async def _later(self, given: Caller | Awaitable[Identified], request: Request) -> Identified:
        found = given if isinstance(given, Caller) else await given
        if not isinstance(found, Caller):
            return found
        if found.external_id is None:
            return self._with_own_quotas(found)
        if not self._feed.is_current():
            await self._feed.settle_async()
        return self._as_tenant(found, found.external_id, request)

    def _as_tenant(self, caller: Caller, external_id: str, request: Request) -> Identified:
        view = self._feed.replica.view
        if view is None:  # The feed has logged why it is missing.
            return caller
        if (tenant := view.tenant_by_external_id(external_id)) is None:
            self._warn_of_unknown(external_id)
            return caller if caller.plan is None else replace(caller, plan=None)
        if tenant.disabled and request.public:
            return None
        metadata = {**metadata_of(tenant), **caller.metadata}
        return Identity(
            replace(
                caller,
                tenant=tenant.id,
                plan=tenant.plan,
                metadata=metadata,
                billing_anchor=tenant.billing_anchor,
            ),
            view.overrides(tenant, self._clock()),
            refusal=TidegateError("TENANT_DISABLED") if tenant.disabled else None,
            billing=tenant.billing_in(self._env),
        )

    def _with_own_quotas(self, caller: Caller) -> Identified:
        """Gives a caller that names a tenant's id that tenant's quotas. It keeps its own limits."""
        view = self._feed.replica.view
        if view is None or (tenant := view.tenant((caller.tenant or "").lower())) is None:
            return caller
        quotas = Layer(quotas=view.quotas(tenant))
        return Identity(caller, quotas, billing=tenant.billing_in(self._env))

    def _warn_of_unknown(self, external_id: str) -> None:
        if external_id in self._unknown or len(self._unknown) >= _MOST_WARNINGS:
            return
        self._unknown.add(external_id)
        logger.warning(
            "No tenant has the external id %.200r, so it gets the default plan.%s",
            external_id,
            " No more of these are logged." * (len(self._unknown) == _MOST_WARNINGS),
        )

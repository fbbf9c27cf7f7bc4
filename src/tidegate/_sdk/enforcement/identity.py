"""What `identify` finds out about a request's caller, and the subjects that it is counted under."""

from collections.abc import Awaitable, Callable

import msgspec

from tidegate._core.errors import TidegateError
from tidegate._core.policy import Caller, Layer, partner_subject
from tidegate._core.policy.callers import counted_tenant
from tidegate._core.quotas import DEFAULT_BILLING, Billing
from tidegate._core.subjects import canonical
from tidegate._sdk.enforcement.request import Request


class Identity(msgspec.Struct, frozen=True, gc=False):
    """A caller with its stored overrides. With a `refusal`, its limits are only peeked at."""

    caller: Caller
    tenant: Layer | None = None
    key: Layer | None = None
    refusal: TidegateError | None = None
    is_unrestricted: bool = False
    """Whether it has every permission, as an API key with no list of them does."""
    billing: Billing = DEFAULT_BILLING


Identified = Identity | Caller | None
Identify = Callable[[Request], Identified | Awaitable[Identified]]
"""Finds a request's caller. It may raise a TidegateError, which becomes the response."""


def subjects_of(caller: Caller) -> tuple[str | None, str | None]:
    """Returns the tenant and the key."""
    # Reading `tenant` first spares most requests a call.
    tenant, key = caller.tenant or counted_tenant(caller), caller.key
    if tenant is not None:
        tenant = canonical(tenant)
        if caller.client is not None:
            return tenant, partner_subject(tenant, caller.client)
    return tenant, None if key is None else canonical(key)

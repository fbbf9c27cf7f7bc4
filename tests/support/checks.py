"""Short ways to write checks."""

import asyncio
import threading

from tidegate import Limit
from tidegate._core.terms import Terms

PROJECT = "00000000-0000-4000-8000-0000000000aa"
TENANT = "00000000-0000-4000-8000-0000000000bb"
KEY = "00000000-0000-4000-8000-0000000000cc"


def limit(size, window_ms=60_000, id="a", **fields):
    return Limit(id=id, limit=size, window_ms=window_ms, **fields)


def _arguments(limits, cost=1, key="k", tenant="t", space="s"):
    terms = Terms(limits, cost, has_key=key is not None, has_tenant=tenant is not None)
    return terms, space, tenant, key


def check(store, *limits, **options):
    return store.check(*_arguments(limits, **options))


def submit(store, *limits, **options):
    """Queue a check now, and return its future."""
    future = asyncio.get_running_loop().create_future()
    store.submit(*_arguments(limits, **options), future)
    return future


def probes():
    """The stores' background threads that are running."""
    return [thread for thread in threading.enumerate() if thread.name == "tidegate-probe"]


def left(verdict):
    return [state.remaining for state in verdict.limits]


def wire_limit(**fields):
    usual = {"id": "a", "limit": 5, "window_ms": 60_000, "algorithm": "sliding", "scope": "key"}
    return usual | fields


def check_body(**fields):
    usual = {"project_id": PROJECT, "env": "live", "key_id": KEY, "tenant_id": TENANT}
    return usual | {"limits": [wire_limit()]} | fields

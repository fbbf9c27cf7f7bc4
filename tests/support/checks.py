"""Short ways to write checks."""

import asyncio
import threading

from tidegate import Limit
from tidegate._core.operations import Operation, compile_limits
from tidegate._core.verdict import verdict_of

PROJECT = "00000000-0000-4000-8000-0000000000aa"
TENANT = "00000000-0000-4000-8000-0000000000bb"
KEY = "00000000-0000-4000-8000-0000000000cc"


def limit(size, window_ms=60_000, id="a", **fields):
    return Limit(id=id, limit=size, window_ms=window_ms, **fields)


def operation(*limits, cost=1, amounts=None, key="k", tenant="t", namespace="s", reset=False):
    units = None if reset else tuple(amounts or ())
    compiled = compile_limits(limits, key is not None, tenant is not None, units)
    kind = "reset" if reset else "check" if cost else "peek"
    return Operation(kind, compiled, namespace, tenant, key, cost, amounts=amounts or {})


def check(store, *limits, **options):
    return verdict_of(store.run(operation(*limits, **options)))


class _FutureVerdict(asyncio.Future):
    def set_result(self, result):
        super().set_result(verdict_of(result))


def submit(store, *limits, **options):
    """Queue a check now, and return the future of its verdict."""
    future = _FutureVerdict()
    store.submit(operation(*limits, **options), future)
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

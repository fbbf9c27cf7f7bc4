"""Short ways to write checks."""

import asyncio
import threading

from tidegate import Limit
from tidegate._core.algorithms import ALGORITHM_NAMES
from tidegate._core.operations import Hold, Operation, compile_limits
from tidegate._core.verdict import verdict_of

COUNTING_ALGORITHMS = [name for name in ALGORITHM_NAMES if name != "concurrent"]
"""Those that a plain check can charge."""

DAY = 86_400_000
PROJECT = "00000000-0000-4000-8000-0000000000aa"
TENANT = "00000000-0000-4000-8000-0000000000bb"
KEY = "00000000-0000-4000-8000-0000000000cc"


def limit(size, window_ms=60_000, id="a", **fields):
    """A calendar limit gets the shortest period that is as long as the window."""
    if fields.get("algorithm") == "calendar":
        fields.setdefault("period", "day" if window_ms <= DAY else "month")
        window_ms = 0
    return Limit(id=id, limit=size, window_ms=window_ms, **fields)


def operation(*limits, kind=None, cost=1, amounts=None, key="k", tenant="t", namespace="s", **hold):
    """Returns a check, unless `kind` says otherwise. Other options are the fields of a `Hold`."""
    kind, amounts = kind or ("check" if cost else "peek"), amounts or {}
    compiled = compile_limits(limits, key is not None, tenant is not None).for_kind(
        kind, (*amounts,)
    )
    hold = Hold(**hold) if hold else None
    return Operation(kind, compiled, namespace, tenant, key, cost, None, amounts, hold)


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

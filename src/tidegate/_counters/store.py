"""Defines what every counter store offers. A store's failure is a result, never an exception."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Literal, Protocol

import msgspec

from tidegate._core.limits import Limit
from tidegate._core.operations import LimitSet, Operation, Result

if TYPE_CHECKING:
    from tidegate._counters.failover import Failover

PROBE_NAMESPACE = "#probe"
_PROBE_LIMITS = LimitSet(
    [Limit(id="probe", limit=1_000_000_000, window_ms=1_000)], has_key=True, has_tenant=False
)


class Health(msgspec.Struct, frozen=True):
    """Says whether a gate's checks are being counted."""

    metering: Literal["metered", "unmetered"]
    """This is `metered` while the counter store answers, and `unmetered` while it fails."""
    lost_at: datetime | None
    """When the store failed. It is None while checks are being counted."""
    uncounted_calls: int
    """How many calls the store has missed so far."""


class Waiter(Protocol):
    """The part of `asyncio.Future` that a store needs to hand a result over."""

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """Returns the running loop. Asking asyncio costs a system call before Python 3.12."""

    def done(self) -> bool: ...

    def set_result(self, result: Result, /) -> None: ...


class Runner(Protocol):
    """The part of a store that runs operations."""

    def run(self, operation: Operation) -> Result:
        """Runs the operation, blocking this thread."""

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        """Runs the operation without blocking the event loop, in the order submitted.

        The waiter may get its result before this returns. One that is done already is dropped.
        """


class Store(Runner, Protocol):
    def probe(self) -> None:
        """Finds out now whether the store can count, blocking this thread."""

    def health(self) -> Health: ...

    def close(self) -> None:
        """Lets go of connections. A later operation opens them again."""

    async def aclose(self) -> None: ...


class DirectStore(Store, Protocol):
    """A store as it is opened, which a gate uses with nothing in between."""

    failover: "Failover"

    def run_all(self, operations: Sequence[Operation]) -> list[Result]:
        """Runs the operations in as few calls as it can, blocking this thread."""


def run_soon(store: Runner, operation: Operation) -> asyncio.Future[Result]:
    """Submits the operation on the running event loop, and returns the future of its result."""
    result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
    store.submit(operation, result)
    return result


def probe_operation(key: str = "probe") -> Operation:
    """Returns a real check, since a ping or a peek succeeds on a store that can't write."""
    return Operation("check", _PROBE_LIMITS, PROBE_NAMESPACE, None, key, 1)


def tenant_peek(namespace: str, tenant: str) -> Operation:
    """Returns an operation that reaches the tenant's shard, and changes nothing."""
    return Operation("peek", _PROBE_LIMITS, namespace, tenant, "probe", 0)

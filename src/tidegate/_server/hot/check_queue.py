"""Queues checks in front of Redis, fairly and with a bound and a deadline.

Only two calls' worth of checks are with the store at a time. The rest wait here, where workspaces
take turns, and so do the tenants of each. A flood therefore delays only its own checks. A check
that the store would answer too late is shed: `on_failure` answers it, and it is disclosed as
unmetered. One whose client has gone is dropped.
"""

import asyncio
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from itertools import islice, takewhile

import msgspec

from tidegate._core.operations import Operation, Result
from tidegate._core.subjects import workspace_of
from tidegate._counters.failover import Failover
from tidegate._counters.store import Health, Store, Waiter
from tidegate._server.metrics.load import Load
from tidegate._server.metrics.observed import Observer

MAX_COUNTERS_IN_FLIGHT = 1_024
MAX_QUEUED_CHECKS = 10_000
DEADLINE_PERCENT = 70
"""A check's share of the store's time-out. It is under 100, to answer before an SDK gives up."""

_QUIET_SHARE = 0.01
_TICKS_PER_DEADLINE = 14
_CHECKS_PER_PASS = 256
_CAUSE = "checks arrive faster than the counter store answers them"


class _Ticket(msgspec.Struct, eq=False, gc=False):
    """Stands for one check until it is answered, and is its waiter in the store."""

    queue: "CheckQueue"
    operation: Operation
    waiter: Waiter
    get_loop: Callable[[], asyncio.AbstractEventLoop]
    arrived_at: float
    counters: int
    """How many counters it has with the store, which is none while it is queued."""
    queued_seconds: float = 0.0
    is_open: bool = True

    def done(self) -> bool:
        if self.is_open:
            if not self.waiter.done():
                return False
            self.queue.load.abandoned += 1
            self.queue.close_ticket(self)
        return True

    def set_result(self, result: Result) -> None:
        if self.is_open:
            queue = self.queue
            queue.close_ticket(self)
            seconds = queue.monotonic() - self.arrived_at
            try:  # The reply goes first, so that the client need not wait for the bookkeeping.
                self.waiter.set_result(result)
            finally:
                queue.observer.note(result, seconds)


class _FairQueue:
    """Gives tickets out by workspace in turn, and within each by tenant in turn.

    A check without a tenant goes by its key. Checks that share a counter so keep their order.
    """

    def __init__(self) -> None:
        self._workspaces = OrderedDict[str, OrderedDict[object, deque[_Ticket]]]()
        self._sizes = Counter[str]()

    def add(self, ticket: _Ticket) -> bool:
        """Adds a ticket, or returns False if it has no room."""
        operation = ticket.operation
        workspace = workspace_of(operation.namespace)
        tenant = operation.namespace, operation.tenant or operation.key
        tenants = self._workspaces.setdefault(workspace, OrderedDict())
        if (size := self._sizes[workspace]) >= MAX_QUEUED_CHECKS:
            # One tenant may have filled the queue, so there is as much again for quiet ones.
            is_quiet = len(tenants.get(tenant, ())) < MAX_QUEUED_CHECKS * _QUIET_SHARE
            if not is_quiet or size >= 2 * MAX_QUEUED_CHECKS:
                return False
        self._sizes[workspace] += 1
        tenants.setdefault(tenant, deque()).append(ticket)
        return True

    def pop(self) -> _Ticket:
        workspace, tenants = self._workspaces.popitem(last=False)
        tenant, tickets = tenants.popitem(last=False)
        ticket = tickets.popleft()
        if tickets:
            tenants[tenant] = tickets
        if tenants:
            self._workspaces[workspace] = tenants
            self._sizes[workspace] -= 1
        else:
            del self._sizes[workspace]
        return ticket


class CheckQueue:
    """Wraps a store for one event loop. `failover` answers and counts the checks that are shed.

    `observer` is told of every result, whether the store or `failover` gave it.
    """

    def __init__(
        self, store: Store, failover: Failover, timeout: float, load: Load, observer: Observer
    ) -> None:
        self.load, self.observer = load, observer
        self.run, self.probe = store.run, store.probe
        self.close, self.aclose = store.close, store.aclose
        self._store = store
        self._failover = failover
        self.monotonic = failover.time.monotonic
        self._deadline = timeout * DEADLINE_PERCENT / 100
        self._tick_seconds = self._deadline / _TICKS_PER_DEADLINE
        self._open: dict[_Ticket, None] = {}  # In order of arrival.
        self._waiting = _FairQueue()
        self._store_seconds = 0.0  # How long the store took over its latest answer, while busy.
        self._is_ticking = self._is_sending = False

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        load, now = self.load, self.monotonic()
        counters = 0
        if load.in_flight < MAX_COUNTERS_IN_FLIGHT and not load.queued:
            counters = len(operation.limits.counted) or 1
        ticket = _Ticket(self, operation, waiter, waiter.get_loop, now, counters)
        self._open[ticket] = None
        if not self._is_ticking:
            self._is_ticking = True
            waiter.get_loop().call_later(self._tick_seconds, self._tick, now)
        if counters:
            load.in_flight += counters
            self._store.submit(operation, ticket)
        elif self._waiting.add(ticket):
            load.queued += 1
        else:
            self._shed(ticket)

    def health(self) -> Health:
        health = self._store.health()
        uncounted = health.uncounted_calls + self.load.shed
        return msgspec.structs.replace(health, uncounted_calls=uncounted)

    def close_ticket(self, ticket: _Ticket) -> None:
        """Forgets a check, and gives its room in the store to those that wait."""
        ticket.is_open = False
        del self._open[ticket]
        self.load.in_flight -= ticket.counters
        if self.load.queued and ticket.counters and not self._is_sending:
            self._store_seconds = self.monotonic() - ticket.arrived_at - ticket.queued_seconds
            self._is_sending = True
            ticket.get_loop().call_soon(self._send_queued)

    def _send_queued(self) -> None:
        now = self.monotonic()
        # A check that arrived before this would be charged, and then answered too late.
        earliest = now + self._store_seconds + 2 * self._tick_seconds - self._deadline
        for _ in range(_CHECKS_PER_PASS):
            if not self.load.queued or self.load.in_flight >= MAX_COUNTERS_IN_FLIGHT:
                self._is_sending = False
                return
            self.load.queued -= 1
            ticket = self._waiting.pop()
            if ticket.arrived_at < earliest:
                self._shed(ticket)
            elif not ticket.done():
                ticket.queued_seconds = now - ticket.arrived_at
                ticket.counters = len(ticket.operation.limits.counted) or 1
                self.load.in_flight += ticket.counters
                self._store.submit(ticket.operation, ticket)
        asyncio.get_running_loop().call_soon(self._send_queued)

    def _tick(self, last_tick_at: float) -> None:
        """Sheds the checks that were overdue at the last tick.

        The loop has polled since then, so a stall of its own is not taken for a slow store.
        """
        earliest = last_tick_at - self._deadline
        late = takewhile(lambda ticket: ticket.arrived_at < earliest, self._open)
        overdue = list(islice(late, _CHECKS_PER_PASS))
        for ticket in overdue:
            self._shed(ticket)
        loop = asyncio.get_running_loop()
        if len(overdue) == _CHECKS_PER_PASS:
            loop.call_soon(self._tick, last_tick_at)
        elif self._open:
            loop.call_later(self._tick_seconds, self._tick, self.monotonic())
        else:
            self._is_ticking = False

    def _shed(self, ticket: _Ticket) -> None:
        if not ticket.done():
            self.load.shed += 1
            ticket.set_result(self._failover.unmetered(ticket.operation, _CAUSE))

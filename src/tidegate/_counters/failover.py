"""Answers operations while their store can't count, and decides when to try the store again."""

import logging
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from tidegate._core.operations import NOTHING_CHARGED, OnFailure, Operation, Result
from tidegate._counters.clock import REAL_TIME, Pace, Timekeeper
from tidegate._counters.forks import notice_fork, run_thread, watch_forks
from tidegate._counters.store import Health
from tidegate._counters.table import CounterTable

COOLDOWN_SECONDS = 5.0
WARNING_INTERVAL_SECONDS = 60.0
MAX_LOCAL_COUNTERS = 100_000

_CONSEQUENCE = {
    "open": "checks pass uncounted",
    "closed": "checks are refused",
    "local": "checks are counted in this process only",
}

logger = logging.getLogger("tidegate")


class WrongSetup(str):
    """A failure's cause that only a change of set-up will cure. It is logged as an error."""


def in_background(work: Callable[[], None], name: str = "tidegate-probe") -> bool:
    """Runs `work` in a thread. Returns False if the process can start no more of them."""
    try:
        threading.Thread(target=run_thread, args=[work], name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True


class Failover:
    """Keeps one store's health. Each part of the store that can fail by itself has a `Breaker`."""

    def __init__(self, on_failure: OnFailure, time: Timekeeper = REAL_TIME) -> None:
        self.time = time
        self.outages = 0
        """How often a breaker has tripped."""
        self.holds_slots = True
        """False in a server, whose clients can't end a reservation that was unmetered."""
        self._on_failure = on_failure
        self._local = CounterTable(MAX_LOCAL_COUNTERS, time.now_ms)
        self._lost_at: dict[Breaker, datetime] = {}
        self._warnings = Pace(WARNING_INTERVAL_SECONDS)
        self._after_fork()
        watch_forks(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._uncounted = 0

    def health(self) -> Health:
        notice_fork()
        with self._lock:
            lost_at = min(self._lost_at.values(), default=None)
        return Health("metered" if lost_at is None else "unmetered", lost_at, self._uncounted)

    def unmetered(self, operation: Operation, cause: str) -> Result:
        """Answers an operation that the store did not count, as `on_failure` says."""
        with self._lock:
            self._uncounted += operation.kind in ("check", "peek", "reserve", "amend")
        self._warn(cause)
        if (hold := operation.hold) is not None and hold.prior is not None:
            # That check was charged in the store, so the local counters have nothing to give back.
            operation = replace(operation, hold=replace(hold, prior=NOTHING_CHARGED))
        return self.answer(operation)

    def answer(self, operation: Operation) -> Result:
        """Returns what `on_failure` says, without counting or logging a failure."""
        on_failure = operation.on_failure or self._on_failure
        if on_failure == "local":
            if operation.hold is not None and not self.holds_slots:
                operation = replace(operation, hold=replace(operation.hold, lease_ms=0))
            return replace(self._local.run(operation), metered=False, adjustment=None)
        allowed = on_failure == "open" or not operation.limits.enforced
        return Result(operation, allowed, False, self.time.now_ms())

    def may_pass(self, operation: Operation) -> bool:
        """Says whether `unmetered` could allow this operation."""
        return (operation.on_failure or self._on_failure) != "closed"

    def _warn(self, cause: str) -> None:
        with self._lock:
            if not self._warnings.take_turn(self.time.monotonic()):
                return
        logger.log(
            logging.ERROR if isinstance(cause, WrongSetup) else logging.WARNING,
            "Metering is off, so %s. Cause: %s. Uncounted calls so far: %d.",
            _CONSEQUENCE[self._on_failure],
            cause.rstrip("."),
            self._uncounted,
        )


class Breaker:
    """A circuit breaker for one server, or for one shard of a cluster."""

    def __init__(self, failover: Failover) -> None:
        self.failover = failover
        self.tripped = False
        self.trips = 0
        """A connection made before the latest trip may lead to a server that was replaced."""
        self.lack_of_room: Breaker | None = None
        """Tripped while the server is full. That shows in health, but keeps no call from it."""
        self._cause = ""
        self._probe_at = 0.0
        self._after_fork()
        watch_forks(self)

    def _after_fork(self) -> None:
        self._probing = False

    def trip(self, cause: str) -> None:
        failover = self.failover
        with failover._lock:
            self._cause = cause
            self._probe_at = failover.time.monotonic() + COOLDOWN_SECONDS
            if not self.tripped:
                self.tripped = True
                self.trips += 1
                failover.outages += 1
                failover._lost_at[self] = datetime.fromtimestamp(failover.time.now_ms() / 1000, UTC)
        failover._warn(cause)

    def reset(self) -> None:
        failover = self.failover
        with failover._lock:
            self.tripped = False
            was_last = failover._lost_at.pop(self, None) and not failover._lost_at
        if was_last:
            logger.info("Metering is back on. Uncounted calls so far: %d.", failover._uncounted)

    def note_full(self, cause: str) -> None:
        with self.failover._lock:
            lack = self.lack_of_room = self.lack_of_room or Breaker(self.failover)
        lack.trip(cause)

    def note_room(self) -> None:
        """Ends a lack of room once a cooldown has passed, since a server at its limit wavers."""
        lack = self.lack_of_room
        if lack is not None and lack.tripped and self.failover.time.monotonic() >= lack._probe_at:
            lack.reset()

    def unmetered(self, operation: Operation) -> Result:
        cause = self._cause if self.tripped else "a call was interrupted"
        return self.failover.unmetered(operation, cause)

    def probe_when_due(self, probe: Callable[[], None]) -> None:
        """Runs `probe` once the cooldown has passed. The probe calls `trip` or `reset`.

        It gets a thread, not a task, so that it outlives a short-lived event loop.
        """
        with self.failover._lock:
            if self._probing or self.failover.time.monotonic() < self._probe_at:
                return
            self._probing = True
        if not in_background(partial(self._run, probe)):
            self.trip(self._cause)
            self._probing = False

    def _run(self, probe: Callable[[], None]) -> None:
        try:
            probe()
        finally:
            self._probing = False

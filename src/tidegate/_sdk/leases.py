"""Keeps a gate's reservations: renews their leases together, and sends their later operations."""

import asyncio
import logging
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limits
from tidegate._core.operations import NOTHING_CHARGED, Hold, Kind, Operation, Result, compile_limits
from tidegate._core.reservations import CORRECTABLE_AFTER_LEASE_MS, prior_check
from tidegate._core.units import NO_AMOUNTS, Amounts
from tidegate._counters.failover import in_background
from tidegate._counters.forks import notice_fork, watch_forks
from tidegate._counters.store import DirectStore, run_soon
from tidegate._sdk.hosting import must_leave_no_threads

DEFAULT_LEASE_SECONDS = 30
MAX_UNSENT_ENDINGS = 100_000

# A lease is renewed after a third of it, and tried again in each sixth while the store fails.
_RENEWED_AFTER, _TICKS_PER_LEASE = 1 / 3, 6

logger = logging.getLogger("tidegate")


def new_hold(lease_ms: int) -> Hold:
    return Hold(os.urandom(12).hex(), lease_ms)


class OpenReservation:
    """One reservation, from the operation that starts it until it ends.

    That operation may be a plain check. The store then has no record until the first amend.
    """

    __slots__ = (
        "__weakref__",
        "_is_in_doubt",
        "_is_metered",
        "_is_stored",
        "_keeper",
        "_known_hold",
        "_outages_before",
        "_result",
        "first",
        "has_ended",
        "lease_seconds",
        "renew_at",
        "store",
    )

    def __init__(self, keeper: "LeaseKeeper", store: DirectStore, first: Operation) -> None:
        self._keeper, self.store, self.first = keeper, store, first
        self._known_hold = first.hold
        self._result: Result | None = None
        self._is_stored = first.hold is not None
        self._is_metered, self.has_ended = True, False
        self._is_in_doubt, self._outages_before = False, store.failover.outages
        self.renew_at = math.inf
        lease_ms = first.hold and first.hold.lease_ms
        self.lease_seconds = lease_ms / 1000 if lease_ms else DEFAULT_LEASE_SECONDS

    @property
    def _hold(self) -> Hold:
        """The hold. Most plain checks are never corrected, so theirs is made only when needed."""
        if self._known_hold is None:
            prior = NOTHING_CHARGED if self._result is None else prior_check(self._result)
            self._known_hold = replace(new_hold(DEFAULT_LEASE_SECONDS * 1000), prior=prior)
        return self._known_hold

    def start(self, result: Result) -> None:
        """Takes the result of the first operation. Without one, nothing has been charged."""
        self._result, self._is_metered, self.has_ended = result, result.metered, not result.allowed
        if self._is_stored and not result.metered:
            # If the outage began with this reserve, the store may still apply it when it wakes.
            self._is_in_doubt = self.store.failover.outages != self._outages_before
            if self._is_in_doubt and not result.allowed:
                self._keeper.send_later(self, self._operation("cancel", NO_AMOUNTS, self._hold))
        if self._is_stored and result.allowed:
            self._keep()

    def amend(self, amounts: Amounts) -> Result:
        operation = self._amendment(amounts)
        return self.store.run(operation) if self._is_metered else self._unmetered(operation)

    async def amend_async(self, amounts: Amounts) -> Result:
        operation = self._amendment(amounts)
        if not self._is_metered:
            return self._unmetered(operation)
        return await run_soon(self.store, operation)

    def ending(
        self, kind: Kind, amounts: Amounts = NO_AMOUNTS, only: Limits | None = None
    ) -> Operation | None:
        """Ends the reservation here, and returns the operation for `send`, unless none is needed.

        With `only`, a cancel gives back those limits alone.
        """
        if self.has_ended:
            return None
        self.has_ended = True
        if self._is_stored:
            self._keeper.forget(self)
        elif not (amounts if kind == "settle" else self._result):
            return None
        operation = self._operation(kind, amounts, self._hold)
        if only is not None:
            limits = compile_limits(only, operation.key is not None, operation.tenant is not None)
            operation = replace(operation, limits=limits)
        return operation if self._is_stored or operation.limits.counted else None

    def renewal(self) -> Operation:
        self.renew_at = math.inf
        return self._operation("renew", NO_AMOUNTS, Hold(self._hold.id, self._hold.lease_ms))

    def release(self) -> Operation | None:
        """Returns an operation for `send` that frees the slots, and leaves the amounts open."""
        if self.has_ended or not self.first.limits.has_slots:
            return None
        self._keeper.forget(self)
        return self._operation("renew", NO_AMOUNTS, Hold(self._hold.id, 0))

    def send(self, operation: Operation | None) -> bool:
        """Runs an ending, blocking, and returns whether the store applied it. It never raises."""
        if operation is not None:
            with suppress(TidegateError):  # A server has refused the gate, and that is logged.
                run = self.store.run if self._is_metered else self._unmetered
                return self._note_sent(run(operation))
        return False

    def send_soon(self, operation: Operation | None) -> asyncio.Future[bool]:
        """Does as `send` does on the running loop. Cancelling the future does not stop it."""
        applied: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        if operation is not None and self._is_metered:
            self.store.submit(operation, _Unstoppable(applied, self._note_sent))
        else:
            applied.set_result(self.send(operation))
        return applied

    def renew_locally(self) -> bool:
        """Renews a reservation that the store never counted, and says whether it is one."""
        if not self._is_metered:
            self._unmetered(self.renewal())
            self.schedule_renewal()
        return not self._is_metered

    def schedule_renewal(self) -> None:
        self.renew_at = self.store.failover.time.monotonic() + self.lease_seconds * _RENEWED_AFTER

    def _keep(self) -> None:
        self.schedule_renewal()
        self._keeper.keep(self)

    def _amendment(self, amounts: Amounts) -> Operation:
        if not self._is_stored:
            self._is_stored = True
            self._keep()
        # If the store has lost the record, or is stood in for, the amounts are reserved afresh.
        hold = replace(self._hold, prior=self._hold.prior or NOTHING_CHARGED)
        return self._operation("amend", amounts, hold)

    def _operation(self, kind: Kind, amounts: Amounts, hold: Hold) -> Operation:
        first = self.first
        limits = first.limits.for_kind(kind, tuple(amounts))
        return replace(first, kind=kind, limits=limits, cost=0, amounts=amounts, hold=hold)

    def _unmetered(self, operation: Operation) -> Result:
        return self.store.failover.answer(operation)

    def _note_sent(self, result: Result) -> bool:
        is_missed = not result.metered and (self._is_metered or self._is_in_doubt)
        if is_missed and self._hold.prior is None:
            self._keeper.send_later(self, result.operation)
        return result.adjustment is not None


class _Unstoppable(Struct, gc=False):
    """A waiter that is never done, so that its operation is sent although nobody waits for it."""

    applied: asyncio.Future[bool]
    note: Callable[[Result], bool]

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self.applied.get_loop()

    def done(self) -> bool:
        return False

    def set_result(self, result: Result | TidegateError) -> None:
        is_applied = isinstance(result, Result) and self.note(result)
        if not self.applied.done():
            self.applied.set_result(is_applied)

    def set_exception(self, error: TidegateError) -> None:
        self.set_result(error)


class _Unsent(NamedTuple):
    store: DirectStore
    ending: Operation
    give_up_at: float


class LeaseKeeper:
    """Renews a gate's open reservations from one thread, which runs only while there are some.

    It refers to them weakly, so one that is dropped without being ended lets its lease run out.
    It also sends again the endings that a failed store missed.
    """

    def __init__(self) -> None:
        self._after_fork()
        watch_forks(self)

    def _after_fork(self) -> None:
        # What was reserved before the fork is the parent's to renew.
        self._open: weakref.WeakSet[OpenReservation] = weakref.WeakSet()
        self._unsent: deque[_Unsent] = deque(maxlen=MAX_UNSENT_ENDINGS)
        self._lock = threading.RLock()
        self._woken: threading.Event | None = None
        self._tick_seconds = math.inf

    def keep(self, reservation: OpenReservation) -> None:
        with self._lock:
            self._open.add(reservation)
            self._tick_for(reservation)

    def forget(self, reservation: OpenReservation) -> None:
        with self._lock:
            self._open.discard(reservation)

    def send_later(self, reservation: OpenReservation, ending: Operation) -> None:
        store = reservation.store
        give_up_at = store.failover.time.monotonic() + CORRECTABLE_AFTER_LEASE_MS / 1000
        with self._lock:
            self._unsent.append(_Unsent(store, ending, give_up_at))
            self._tick_for(reservation)

    def close(self) -> None:
        """Gives up the unsent endings. Reservations that are still open go on being renewed."""
        with self._lock:
            self._unsent.clear()
            if self._woken is not None:
                self._woken.set()

    def tick(self) -> None:
        """Renews the leases that are due, and sends the unsent endings, in shared calls."""
        with self._lock:
            opened, unsent = list(self._open), list(self._unsent)
            self._unsent.clear()
        due = [each for each in opened if each.renew_at <= each.store.failover.time.monotonic()]
        if due := [each for each in due if not each.renew_locally()]:
            results = _run_all(due[0].store, [each.renewal() for each in due])
            for reservation, result in zip(due, results, strict=True):
                self._note_renewal(reservation, result)
        if unsent:
            store, now = unsent[0].store, unsent[0].store.failover.time.monotonic()
            results = _run_all(store, [each.ending for each in unsent])
            for each, result in zip(unsent, results, strict=True):
                if not (result and result.metered) and now < each.give_up_at:
                    self._unsent.append(each)

    def _note_renewal(self, reservation: OpenReservation, result: Result | None) -> None:
        if result is None or not result.metered:
            reservation.renew_at = 0
        elif result.adjustment is not None:
            reservation.schedule_renewal()
        elif reservation in self._open and reservation.first.limits.has_slots:
            logger.warning(
                "A reservation's lease ended before it was renewed, so its slots are free."
            )

    def _tick_for(self, reservation: OpenReservation) -> None:
        seconds = reservation.lease_seconds / _TICKS_PER_LEASE
        if self._woken is None:
            self._woken, self._tick_seconds = threading.Event(), seconds
            if must_leave_no_threads() or not in_background(self._run, "tidegate-leases"):
                self._woken = None
        elif seconds < self._tick_seconds:
            self._tick_seconds = seconds
            self._woken.set()

    def _run(self) -> None:
        woken = self._woken
        while woken is not None:
            woken.wait(self._tick_seconds)
            woken.clear()
            notice_fork()  # Under gevent, a forked process inherits this loop.
            if self._woken is not woken:
                return
            try:
                self.tick()
            except Exception:
                logger.exception("Renewing leases failed unexpectedly.")
            with self._lock:
                if not (self._open or self._unsent):
                    woken = self._woken = None


def _run_all(store: DirectStore, operations: list[Operation]) -> Sequence[Result | None]:
    try:
        return store.run_all(operations)
    except TidegateError:  # A server has refused the gate, and that is logged.
        return [None] * len(operations)

"""Runs operations on counters in this process's memory, as `redis/lua/driver.lua` does in Redis."""

import heapq
import sys
import threading
from collections.abc import Iterable, Iterator

from tidegate._core import accounts
from tidegate._core.algorithms import concurrent
from tidegate._core.algorithms.interface import Reading
from tidegate._core.operations import NEVER, RECORD_TAG, RESET_TAG, Operation, Result
from tidegate._core.reservations import Record, plan
from tidegate._counters.clock import Clock
from tidegate._counters.forks import watch_forks

Name = tuple[str, str | None, str | None, str]
"""A counter's namespace, tenant, key (if its limit is per key) and `CompiledLimit.counter`."""

_SWEEP_PER_CHECK = 32
_SWEEP_WHEN_FULL = 10_000
_FORGOTTEN_PER_STEP = 1_000
_RECORD_REVISIT_MS = 30_000
_NOTHING_DUE = sys.maxsize
FORGOTTEN = Reading(0, 0)
"""Takes the place of a counter that was emptied, until the sweep that it is scheduled for."""


class CounterTable:
    """A thread-safe table of at most `capacity` counters. It never evicts a live one."""

    def __init__(self, capacity: int, clock: Clock) -> None:
        self.capacity = capacity
        self.changed = False
        self._clock = clock
        self._states: dict[Name, Reading] = {}
        # Each counter is scheduled once, under the second in which it may have expired.
        self._due: dict[int, list[Name]] = {}
        self._due_times: list[int] = []
        self._next_due = _NOTHING_DUE
        self._after_fork()
        watch_forks(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def run(self, operation: Operation) -> Result:
        states, cost = self._states, operation.cost
        namespace, tenant, key = operation.namespace, operation.tenant, operation.key
        lock = self._lock
        lock.acquire()  # A `with` block would add a twentieth to the time of a check.
        try:
            now = self._clock()
            if now >= self._next_due:
                self._sweep(now, _SWEEP_PER_CHECK)
            if operation.kind != "check" or operation.limits.quotas:
                return self._run_other_kind(operation, now)
            # The usual check, which every limit has room for, takes one step for each.
            charged: dict[Name, Reading] = {}
            readings, all_exist = [], True
            for limit in operation.limits.counted:
                name = (namespace, tenant, key if limit.per_key else None, limit.counter)
                before = states.get(name)
                if limit.unit is None:
                    amount = limit.cost or cost
                elif not (amount := operation.amounts[limit.unit]):
                    return self._decide(operation, now)
                after = limit.algorithm.apply(before, limit, amount, now)
                if after is None:
                    return self._decide(operation, now)
                if before is None:
                    all_exist = False
                charged[name] = after
                readings.append(after)
            if not all_exist:
                return self._store(charged, Result(operation, True, True, now, readings))
            states |= charged
            self.changed = True
            return Result(operation, True, True, now, readings)
        finally:
            lock.release()

    def _run_other_kind(self, operation: Operation, now: int) -> Result:
        if operation.hold is not None:
            return self._adjust(operation, operation.hold.id, now)
        if operation.kind == "sync":
            return self._sync(operation, now)
        return (self._reset if operation.kind == "reset" else self._decide)(operation, now)

    def count_live(self) -> int:
        """Frees some expired counters, and returns how many counters are held."""
        with self._lock:
            self._sweep(self._clock(), _SWEEP_WHEN_FULL)
            return len(self._states)

    def snapshot(self) -> dict[Name, Reading]:
        with self._lock:
            self.changed = False
            return self._states.copy()

    def restore(self, counters: Iterable[tuple[Name, Reading]]) -> None:
        """Fills an empty table. Saved usage is kept even past the capacity."""
        with self._lock:
            now = self._clock()
            for name, state in counters:
                if state.reset_at_ms > now:
                    self._states[name] = state
                    self._schedule(name, state, now)
                    self._count(name[0], 1)

    def forget(self, prefix: str) -> Iterator[None]:
        """Frees the counters of each namespace with this prefix, and yields between short steps."""
        for due in list(self._due):
            start = 0
            while start < len(names := self._due.get(due, [])):
                with self._lock:
                    step, kept = slice(start, start + _FORGOTTEN_PER_STEP), []
                    for name in names[step]:
                        if name[0].startswith(prefix):
                            self._remove(name)
                            self.changed = True
                        else:
                            kept.append(name)
                    names[step] = kept
                start += len(kept)
                yield

    def _has_room(self, namespace: str, count: int) -> bool:
        return len(self._states) + count <= self.capacity

    def _count(self, namespace: str, change: int) -> None:
        """Notes that a namespace has gained or lost counters, for a table that shares its room."""

    def _remove(self, name: Name) -> None:
        if self._states.pop(name, None) is not None:
            self._count(name[0], -1)

    def _when_full(self, operation: Operation) -> Result:
        return Result(operation, True, False, self._clock())

    def _decide(self, operation: Operation, now: int) -> Result:
        """Tests every limit. A check that the enforced ones allow is charged to those with room."""
        namespace, tenant, key = operation.namespace, operation.tenant, operation.key
        counted, cost, allowed = operation.limits_with_billing(), operation.cost, True
        readings, waits = [], []
        for limit in counted:
            name = (namespace, tenant, key if limit.per_key else None, limit.counter)
            reading = limit.algorithm.read(self._states.get(name), limit, now)
            amount = operation.amounts[limit.unit] if limit.unit else cost and (limit.cost or cost)
            fits = amount <= limit.capacity
            wait = limit.algorithm.test(reading, limit, amount or 1, now) if fits else NEVER
            readings.append(reading)
            waits.append(wait)
            if wait and not limit.shadow:
                allowed = False
        if not allowed:
            return Result(operation, False, True, now, readings, waits)
        result = Result(operation, True, True, now, readings, waits if any(waits) else ())
        if operation.kind == "peek":
            return result
        charged: dict[Name, Reading] = {}
        for index, (limit, name) in enumerate(zip(counted, _names(operation), strict=True)):
            amount = operation.amounts[limit.unit] if limit.unit else limit.cost or cost
            if amount and limit.quota is not None:
                charged[name], use = accounts.charge(self._states.get(name), limit, amount, now)
                readings[index] = accounts.read(charged[name], limit, now)
                result.quota_uses = (*result.quota_uses, (index, use))
            elif amount and (
                after := limit.algorithm.apply(self._states.get(name), limit, amount, now)
            ):
                readings[index] = charged[name] = after
        return self._store(charged, result)

    def _store(self, charged: dict[Name, Reading], result: Result) -> Result:
        """Stores an allowed check's states together. If they don't fit, it returns a new result."""
        states, operation = self._states, result.operation
        if not self._make_room(operation.namespace, charged, result.now_ms):
            result = self._when_full(operation)
            new = zip(operation.limits.counted, _names(operation), strict=True)
            if all(limit.shadow for limit, name in new if name in charged and name not in states):
                result = Result(operation, True, False, result.now_ms)  # A shadow never refuses.
            if not result.allowed:
                return result
            # The counters that exist are charged, or new keys would slip past their tenant's limit.
            charged = {name: state for name, state in charged.items() if name in states}
        states.update(charged)
        self.changed = True
        return result

    def _reset(self, operation: Operation, now: int) -> Result:
        """Empties the counters, and marks each so that no earlier reservation refunds to it."""
        states = self._states
        for limit, name in zip(operation.limits.counted, _names(operation), strict=True):
            reading = limit.algorithm.read(states.get(name), limit, now)
            if reading.used:
                mark_name = _mark_name(name)
                earlier = states.get(mark_name, FORGOTTEN)
                number = max(now, self._last_reset(name, now) + 1)
                mark = Reading(number, max(reading.reset_at_ms, earlier.reset_at_ms))
                if mark_name not in states:  # It needs no room, since its counter has given it up.
                    self._count(operation.namespace, 1)
                    self._schedule(mark_name, mark, now)
                states[mark_name] = mark
            if name in states:
                states[name], self.changed = FORGOTTEN, True
        return Result(operation, True, True, now)

    def _sync(self, operation: Operation, now: int) -> Result:
        """Reads a quota's account, after any repair that still applies."""
        (name,), (limit,) = _names(operation), operation.limits_with_billing()
        state, result = self._states.get(name), Result(operation, True, True, now)
        if operation.repair and (change := accounts.repaired(state, limit, operation.repair, now)):
            result.account, result.quota_uses = change[0], [(0, change[1])]
            return self._store({name: change[0]}, result)
        if isinstance(state, accounts.Account) and state.reset_at_ms > now:
            result.account = state
        return result

    def _last_reset(self, name: Name, now: int) -> int:
        mark = self._states.get(_mark_name(name), FORGOTTEN)
        return mark.used if mark.reset_at_ms > now else 0

    def _adjust(self, operation: Operation, holder: str, now: int) -> Result:
        """Makes or changes a reservation, and its counters with it."""
        states, names, counted = self._states, _names(operation), operation.limits.counted
        record_name = operation.namespace, operation.tenant, operation.key, f"{holder}:{RECORD_TAG}"
        found = states.get(record_name)
        record = found if isinstance(found, Record) and found.reset_at_ms > now else None
        resets = [self._last_reset(name, now) for name in names]
        changes = plan(operation, record, [states.get(name) for name in names], resets, now)
        result = changes.result
        if result.adjustment is None:
            return result
        lease_end = result.adjustment.lease_end_after
        written = {
            names[index]: state if state.used or counted[index].quota else FORGOTTEN
            for index, state in changes.states.items()
        }
        needed = written | {
            names[index]: Reading(0, lease_end) for index in changes.slots if lease_end
        }
        if changes.record is not None:
            needed[record_name] = changes.record
        self.changed = True
        if not self._make_room(operation.namespace, needed, now):
            written = {name: state for name, state in written.items() if name in states}
            if operation.kind in ("reserve", "amend"):
                result = self._when_full(operation)
                if result.allowed and operation.kind == "reserve":
                    states.update(written)
                return result
            changes.slots = [index for index in changes.slots if names[index] in states]
        states.update(written)
        for index in changes.slots:
            if lease_end or names[index] in states:
                slots = concurrent.hold(states.get(names[index]), holder, lease_end, now)
                states[names[index]] = slots if slots.used else FORGOTTEN
                if isinstance(result.readings, list) and result.readings:
                    result.readings[index] = concurrent.read(slots, counted[index], now)
        if changes.record is None:
            self._remove(record_name)
        else:
            states[record_name] = changes.record
        return result

    def _make_room(self, namespace: str, charged: dict[Name, Reading], now: int) -> bool:
        if is_tight := not self._has_room(namespace, len(charged)):
            self._sweep(now, _SWEEP_WHEN_FULL)
        new = [name for name in charged if name not in self._states]
        if is_tight and new and not self._has_room(namespace, len(new)):
            return False
        self._count(namespace, len(new))
        for name in new:
            self._schedule(name, charged[name], now)
        return True

    def _schedule(self, name: Name, state: Reading, now: int) -> None:
        expiry = state.reset_at_ms
        if type(state) is Record:  # Most are deleted long before they expire, and leave their name.
            expiry = min(expiry, now + _RECORD_REVISIT_MS)
        due = expiry + -expiry % 1000
        if due not in self._due:
            self._due[due] = []
            heapq.heappush(self._due_times, due)
            self._next_due = self._due_times[0]
        self._due[due].append(name)

    def _sweep(self, now: int, budget: int) -> None:
        while budget and self._next_due <= now:
            budget -= 1
            names = self._due[self._next_due]
            name = names.pop() if names else None  # `forget` may have left none.
            if not names:
                del self._due[heapq.heappop(self._due_times)]
                self._next_due = self._due_times[0] if self._due_times else _NOTHING_DUE
            if name is None or (state := self._states.get(name)) is None:
                continue
            if state.reset_at_ms <= now:
                self._remove(name)
            else:
                self._schedule(name, state, now)


def _names(operation: Operation) -> list[Name]:
    namespace, tenant, key = operation.namespace, operation.tenant, operation.key
    return [
        (namespace, tenant, key if limit.per_key else None, limit.counter)
        for limit in operation.limits.counted
    ]


def _mark_name(name: Name) -> Name:
    return name[0], name[1], name[2], f"{name[3]}:{RESET_TAG}"

"""Runs operations on counters in this process's memory, as `redis/lua/driver.lua` does in Redis."""

import heapq
import sys
import threading
from collections.abc import Iterable

from tidegate._core.algorithms.interface import Reading
from tidegate._core.operations import NEVER, Operation, Result
from tidegate._counters.clock import Clock
from tidegate._counters.forks import watch_forks

Name = tuple[str, str | None, str | None, str]
"""A counter's namespace, tenant, key (if its limit is per key) and `CompiledLimit.counter`."""

_SWEEP_PER_CHECK = 32
_SWEEP_WHEN_FULL = 10_000
_NOTHING_DUE = sys.maxsize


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
        states = self._states
        namespace, tenant, key = operation.namespace, operation.tenant, operation.key
        with self._lock:
            now = self._clock()
            if now >= self._next_due:
                self._sweep(now, _SWEEP_PER_CHECK)
            if operation.kind == "peek":
                return self._test(operation, now)
            # States are immutable, so nothing is charged until all of them are stored together.
            charged: dict[Name, Reading] = {}
            all_exist = True
            for limit in operation.limits.counted:
                name = (namespace, tenant, key if limit.per_key else None, limit.counter)
                before = states.get(name)
                after = limit.algorithm.apply(before, limit, limit.cost or operation.cost, now)
                if after is None:
                    return self._test(operation, now)
                if before is None:
                    all_exist = False
                charged[name] = after
            if all_exist or self._make_room(charged, now):
                states.update(charged)
                self.changed = True
                return Result(operation, True, True, now, [*charged.values()])
            result = self._when_full(operation)
            if result.allowed:  # Otherwise new keys would slip past their tenant's limit.
                states.update({name: state for name, state in charged.items() if name in states})
                self.changed = True
            return result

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
                    self._schedule(name, state.reset_at_ms)

    def _when_full(self, operation: Operation) -> Result:
        return Result(operation, True, False, self._clock())

    def _test(self, operation: Operation, now: int) -> Result:
        """Reads every counter and its wait, and charges nothing."""
        namespace, tenant, key = operation.namespace, operation.tenant, operation.key
        readings, waits = [], []
        for limit in operation.limits.counted:
            name = (namespace, tenant, key if limit.per_key else None, limit.counter)
            reading = limit.algorithm.read(self._states.get(name), limit, now)
            amount = (limit.cost or operation.cost) if operation.cost else 1
            fits = amount <= limit.capacity
            readings.append(reading)
            waits.append(limit.algorithm.test(reading, limit, amount, now) if fits else NEVER)
        allowed = not any(waits)
        return Result(operation, allowed, True, now, readings, () if allowed else waits)

    def _make_room(self, charged: dict[Name, Reading], now: int) -> bool:
        if len(self._states) + len(charged) > self.capacity:
            self._sweep(now, _SWEEP_WHEN_FULL)
        new = [name for name in charged if name not in self._states]
        if len(self._states) + len(new) > self.capacity:
            return False
        for name in new:
            self._schedule(name, charged[name].reset_at_ms)
        return True

    def _schedule(self, name: Name, expiry: int) -> None:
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
            name = names.pop()
            if not names:
                del self._due[heapq.heappop(self._due_times)]
                self._next_due = self._due_times[0] if self._due_times else _NOTHING_DUE
            expiry = self._states[name].reset_at_ms
            if expiry <= now:
                del self._states[name]
            else:
                self._schedule(name, expiry)

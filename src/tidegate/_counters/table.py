"""Runs operations on counters in this process's memory, as `redis/lua/driver.lua` does in Redis."""

import heapq
import sys
import threading
from collections.abc import Iterable, Iterator

from tidegate._core.algorithms.interface import Reading
from tidegate._core.operations import NEVER, Operation, Result
from tidegate._counters.clock import Clock
from tidegate._counters.forks import watch_forks

Name = tuple[str, str | None, str | None, str]
"""A counter's namespace, tenant, key (if its limit is per key) and `CompiledLimit.counter`."""

_SWEEP_PER_CHECK = 32
_SWEEP_WHEN_FULL = 10_000
_FORGOTTEN_PER_STEP = 1_000
_NOTHING_DUE = sys.maxsize
FORGOTTEN = Reading(0, 0)
"""Takes the place of a counter that was reset, until the sweep that it is scheduled for."""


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
            if operation.kind != "check":
                is_peek = operation.kind == "peek"
                return self._decide(operation, now) if is_peek else self._reset(operation, now)
            # The usual check, which every limit has room for, takes one step for each.
            charged: dict[Name, Reading] = {}
            all_exist = True
            for limit in operation.limits.counted:
                name = (namespace, tenant, key if limit.per_key else None, limit.counter)
                before = states.get(name)
                if limit.unit is None:
                    amount = limit.cost or operation.cost
                elif not (amount := operation.amounts[limit.unit]):
                    return self._decide(operation, now)
                after = limit.algorithm.apply(before, limit, amount, now)
                if after is None:
                    return self._decide(operation, now)
                if before is None:
                    all_exist = False
                charged[name] = after
            result = Result(operation, True, True, now, [*charged.values()])
            if not all_exist:
                return self._store(charged, result)
            states.update(charged)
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
        del self._states[name]
        self._count(name[0], -1)

    def _when_full(self, operation: Operation) -> Result:
        return Result(operation, True, False, self._clock())

    def _decide(self, operation: Operation, now: int) -> Result:
        """Tests every limit. A check that the enforced ones allow is charged to those with room."""
        namespace, tenant, key = operation.namespace, operation.tenant, operation.key
        counted, cost, allowed = operation.limits.counted, operation.cost, True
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
            if amount and (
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
        for name in _names(operation):
            if name in self._states:
                self._states[name], self.changed = FORGOTTEN, True
        return Result(operation, True, True, now)

    def _make_room(self, namespace: str, charged: dict[Name, Reading], now: int) -> bool:
        if is_tight := not self._has_room(namespace, len(charged)):
            self._sweep(now, _SWEEP_WHEN_FULL)
        new = [name for name in charged if name not in self._states]
        if is_tight and new and not self._has_room(namespace, len(new)):
            return False
        self._count(namespace, len(new))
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
            name = names.pop() if names else None  # `forget` may have left none.
            if not names:
                del self._due[heapq.heappop(self._due_times)]
                self._next_due = self._due_times[0] if self._due_times else _NOTHING_DUE
            if name is None:
                continue
            expiry = self._states[name].reset_at_ms
            if expiry <= now:
                self._remove(name)
            else:
                self._schedule(name, expiry)


def _names(operation: Operation) -> list[Name]:
    namespace, tenant, key = operation.namespace, operation.tenant, operation.key
    return [
        (namespace, tenant, key if limit.per_key else None, limit.counter)
        for limit in operation.limits.counted
    ]

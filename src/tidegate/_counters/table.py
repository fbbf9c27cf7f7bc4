"""Counters in this process's memory."""

import heapq
import sys
import threading
from collections.abc import Iterable

from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._core.windows import Log, charge, read
from tidegate._counters.clock import Clock
from tidegate._counters.forks import watch_forks

Name = tuple[str, str | None, str | None, str]
"""Space, tenant, key (for key scope) and the rule's counter."""

_SWEEP_PER_CHECK = 32
_SWEEP_WHEN_FULL = 10_000
_NOTHING_DUE = sys.maxsize


class CounterTable:
    """A thread-safe table of at most `capacity` counters. It never evicts a live one."""

    def __init__(self, capacity: int, clock: Clock) -> None:
        self.capacity = capacity
        self.changed = False
        self._clock = clock
        self._logs: dict[Name, Log] = {}
        # Each counter is filed once, under the second in which it may have expired.
        self._due: dict[int, list[Name]] = {}
        self._due_times: list[int] = []
        self._next_due = _NOTHING_DUE
        self._after_fork()
        watch_forks(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def check(self, terms: Terms, space: str, tenant: str | None, key: str | None) -> Verdict:
        logs = self._logs
        with self._lock:
            now = self._clock()
            if now >= self._next_due:
                self._sweep(now, _SWEEP_PER_CHECK)
            if terms.peek:
                return self._read(terms, space, tenant, key, now)
            charged: dict[Name, Log] = {}
            known = True
            for rule in terms.rules:
                name = (space, tenant, key if rule.per_key else None, rule.counter)
                before = logs.get(name)
                after = charge(before, rule, now)
                if after is None:
                    return self._read(terms, space, tenant, key, now)
                if before is None:
                    known = False
                charged[name] = after
            if known or self._make_room(charged, now):
                logs.update(charged)
                self.changed = True
                return Verdict(True, True, now, terms, [*charged.values()])
            verdict = self._when_full(terms, space, tenant, key)
            if verdict.allowed:  # Or else new keys would slip past their tenant's limit.
                logs.update({name: log for name, log in charged.items() if name in logs})
                self.changed = True
            return verdict

    def count_live(self) -> int:
        """Free some expired counters, and say how many counters are held."""
        with self._lock:
            self._sweep(self._clock(), _SWEEP_WHEN_FULL)
            return len(self._logs)

    def snapshot(self) -> dict[Name, Log]:
        with self._lock:
            self.changed = False
            return self._logs.copy()

    def restore(self, counters: Iterable[tuple[Name, Log]]) -> None:
        """Fill an empty table. Saved usage is kept even past the capacity."""
        with self._lock:
            now = self._clock()
            for name, log in counters:
                if log[1] > now:
                    self._logs[name] = log
                    self._file(name, log[1])

    def _when_full(self, terms: Terms, space: str, tenant: str | None, key: str | None) -> Verdict:
        return Verdict(True, False, self._clock(), terms, ())

    def _read(
        self, terms: Terms, space: str, tenant: str | None, key: str | None, now: int
    ) -> Verdict:
        find = self._logs.get
        readings = [
            read(find((space, tenant, key if rule.per_key else None, rule.counter)), rule, now)
            for rule in terms.rules
        ]
        return Verdict(not any(wait for _, _, wait in readings), True, now, terms, readings)

    def _make_room(self, charged: dict[Name, Log], now: int) -> bool:
        if len(self._logs) + len(charged) > self.capacity:
            self._sweep(now, _SWEEP_WHEN_FULL)
        new = [name for name in charged if name not in self._logs]
        if len(self._logs) + len(new) > self.capacity:
            return False
        for name in new:
            self._file(name, charged[name][1])
        return True

    def _file(self, name: Name, expiry: int) -> None:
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
            expiry = self._logs[name][1]
            if expiry <= now:
                del self._logs[name]
            else:
                self._file(name, expiry)

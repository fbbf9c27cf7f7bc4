"""The memory store: a counter table whose only failure is being full."""

from tidegate._core.bounds import MAX_LIMITS_PER_UNIT
from tidegate._core.operations import Operation, Result
from tidegate._counters.clock import Clock, now_ms
from tidegate._counters.failover import Breaker, Failover
from tidegate._counters.store import Health, Waiter
from tidegate._counters.table import CounterTable

MAX_COUNTERS = 1_000_000


class MemoryStore(CounterTable):
    """Counts in this process. When it is full, it goes on metering the counters that it has."""

    def __init__(
        self, failover: Failover, capacity: int = MAX_COUNTERS, clock: Clock = now_ms
    ) -> None:
        super().__init__(capacity, clock)
        self._breaker = Breaker(failover)

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        if not waiter.done():
            waiter.set_result(self.run(operation))

    def probe(self) -> None:
        room_for_a_check = min(MAX_LIMITS_PER_UNIT, self.capacity)
        if self.count_live() + room_for_a_check <= self.capacity:
            self._breaker.reset()

    def health(self) -> Health:
        if self._breaker.tripped:
            self.probe()
        return self._breaker.failover.health()

    def close(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    def _when_full(self, operation: Operation) -> Result:
        self._breaker.trip(f"the memory store is full, at {self.capacity:,} counters")
        return self._breaker.unmetered(operation)

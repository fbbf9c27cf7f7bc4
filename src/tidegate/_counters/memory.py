"""The memory store: a counter table whose only failure is being full."""

from tidegate._core.bounds import LIMITS_PER_CHECK
from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._counters.clock import Clock, now_ms
from tidegate._counters.failover import Breaker, Failover
from tidegate._counters.store import Health, Waiter
from tidegate._counters.table import CounterTable

MAX_COUNTERS = 1_000_000


class MemoryStore(CounterTable):
    """When full, it goes on metering the counters it has: a flood of new subjects frees nobody."""

    def __init__(
        self, failover: Failover, capacity: int = MAX_COUNTERS, clock: Clock = now_ms
    ) -> None:
        super().__init__(capacity, clock)
        self._breaker = Breaker(failover)

    def submit(
        self, terms: Terms, space: str, tenant: str | None, key: str | None, waiter: Waiter
    ) -> None:
        if not waiter.done():
            waiter.set_result(self.check(terms, space, tenant, key))

    def probe(self) -> None:
        room_for_any_check = min(LIMITS_PER_CHECK.most, self.capacity)
        if self.count_live() + room_for_any_check <= self.capacity:
            self._breaker.regain()

    def health(self) -> Health:
        if self._breaker.lost:
            self.probe()
        return self._breaker.failover.health()

    def close(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    def _when_full(self, terms: Terms, space: str, tenant: str | None, key: str | None) -> Verdict:
        self._breaker.lose(f"the memory store is full, at {self.capacity:,} counters")
        return self._breaker.verdict(terms, space, tenant, key)

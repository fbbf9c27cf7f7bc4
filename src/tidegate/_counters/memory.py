"""The memory stores: counter tables whose only failure is being full."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tidegate._core.bounds import MAX_LIMITS_PER_UNIT
from tidegate._core.operations import Operation, Result
from tidegate._core.subjects import workspace_of
from tidegate._counters.clock import Clock, now_ms
from tidegate._counters.failover import Breaker, Failover
from tidegate._counters.store import Health, Waiter
from tidegate._counters.table import CounterTable, Name

MAX_COUNTERS = 1_000_000
MAX_SHARED_COUNTERS = 1_500_000
# A project and env that is alone gets MAX_COUNTERS of those, and a workspace four fifths.
PROJECT_MULTIPLE = 2
WORKSPACE_MULTIPLE = 4
_NAMES_PER_STEP = 4_000


class MemoryStore(CounterTable):
    """Counts in this process. When it is full, it goes on metering the counters that it has."""

    def __init__(
        self, failover: Failover, capacity: int = MAX_COUNTERS, clock: Clock = now_ms
    ) -> None:
        super().__init__(capacity, clock)
        self.failover = failover
        self._breaker = Breaker(failover)

    def run_all(self, operations: Sequence[Operation]) -> list[Result]:
        return [self.run(operation) for operation in operations]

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


class SharedMemoryStore(MemoryStore):
    """A server's memory store, whose room is shared among workspaces and their projects and envs.

    Each may grow only while it holds less than a multiple of the room that is free. So one that is
    alone can have most of the store, and one that is full always leaves some for the rest.
    """

    def __init__(
        self, failover: Failover, capacity: int = MAX_SHARED_COUNTERS, clock: Clock = now_ms
    ) -> None:
        super().__init__(failover, capacity, clock)
        self._of_namespaces, self._of_workspaces = Counter[str](), Counter[str]()

    def fullness(self) -> float:
        """Returns how much of its share the fullest workspace, or project and env, has taken."""
        with self._lock:
            free = max(self.capacity - len(self._states), 0)
            largest = (
                (max(self._of_namespaces.values(), default=0), PROJECT_MULTIPLE),
                (max(self._of_workspaces.values(), default=0), WORKSPACE_MULTIPLE),
            )
        return max(min(held * (1 + 1 / times) / (held + free), 1) for held, times in largest)

    def names_of(self, namespace: str, tenant: str) -> Iterator[list[Name]]:
        """Yields the names of a tenant's counters, in short steps between which checks may run."""
        # A sweep only moves a name to a later second, so going in order of time misses none.
        seen: set[int] = set()
        while dues := sorted(self._due.keys() - seen):
            seen.update(dues)
            step: list[Name] = []
            for due in dues:
                start = 0
                while some := self._due.get(due, [])[start : start + _NAMES_PER_STEP]:
                    step += some
                    start += len(some)
                    if len(step) >= _NAMES_PER_STEP:
                        yield [name for name in step if name[:2] == (namespace, tenant)]
                        step = []
            yield [name for name in step if name[:2] == (namespace, tenant)]

    def _has_room(self, namespace: str, count: int) -> bool:
        free = self.capacity - len(self._states) - count
        return (
            self._of_namespaces[namespace] + count <= PROJECT_MULTIPLE * free
            and self._of_workspaces[workspace_of(namespace)] + count <= WORKSPACE_MULTIPLE * free
        )

    def _count(self, namespace: str, change: int) -> None:
        workspace = workspace_of(namespace)
        for counts, name in (self._of_namespaces, namespace), (self._of_workspaces, workspace):
            if held := counts.get(name, 0) + change:
                counts[name] = held
            else:
                counts.pop(name, None)

    def _when_full(self, operation: Operation) -> Result:
        # The breaker stays closed, because everybody else is still metered.
        cause = f"{operation.namespace} has filled its share of the memory store"
        return self._breaker.failover.unmetered(operation, cause)

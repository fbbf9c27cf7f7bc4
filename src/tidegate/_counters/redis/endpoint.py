"""The store for a URL with one address, which may turn out to be a node of a cluster."""

from collections.abc import Sequence
from typing import Any

from tidegate._core.operations import Operation, Result
from tidegate._counters.failover import Breaker, Failover
from tidegate._counters.redis.cluster import ClusterStore
from tidegate._counters.redis.server import Connector, Server
from tidegate._counters.redis.store import RedisStore
from tidegate._counters.store import Health, Waiter


class _Endpoint(Server):
    """A server that hands its operations to a cluster's store once it has redirected one."""

    def __init__(self, connector: Connector, failover: Failover) -> None:
        super().__init__(connector, connector.url.addresses[0])
        self.cluster = ClusterStore(connector, failover)
        self.has_redirected = False

    def redirect(self, operation: Operation, waiter: Any, redirection: Exception) -> None:
        self.has_redirected = self.connector.by_slot = True
        if hasattr(waiter, "get_loop"):
            self.cluster.submit(operation, waiter)
        else:  # The waiting thread runs it again by itself.
            waiter.redirect(redirection)


class EndpointStore(RedisStore):
    """Counts on one server until that answers MOVED, ASK or TRYAGAIN, and then on its cluster."""

    server: _Endpoint

    def __init__(self, connector: Connector, failover: Failover) -> None:
        super().__init__(_Endpoint(connector, failover), Breaker(failover))

    def run(self, operation: Operation) -> Result:
        if not self.server.has_redirected:
            answer: object = RedisStore.run(self, operation)
            if isinstance(answer, Result):
                return answer
        return self.server.cluster.run(operation)

    def run_all(self, operations: Sequence[Operation]) -> list[Result]:
        if self.server.has_redirected:
            return self.server.cluster.run_all(operations)
        answers: Sequence[object] = super().run_all(operations)
        return [
            answer if isinstance(answer, Result) else self.server.cluster.run(operation)
            for operation, answer in zip(operations, answers, strict=True)
        ]

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        if self.server.has_redirected:
            self.server.cluster.submit(operation, waiter)
        else:
            RedisStore.submit(self, operation, waiter)

    def probe(self) -> None:
        if not self.server.has_redirected:
            super().probe()
        if self.server.has_redirected:
            self.server.cluster.probe()

    def primaries(self) -> list[Server]:
        return self.server.cluster.primaries() if self.server.has_redirected else [self.server]

    def health(self) -> Health:
        if self.server.has_redirected and self.breaker.tripped:
            self.breaker.reset()  # No check would probe it again, and each shard has its own.
        return super().health()

    def close(self) -> None:
        super().close()
        self.server.cluster.close()

    async def aclose(self) -> None:
        await super().aclose()
        await self.server.cluster.aclose()

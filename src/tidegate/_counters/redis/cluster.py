"""The store for Redis Cluster: it sends operations to their shards, and follows redirections."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from redis.exceptions import AskError, MovedError

from tidegate._core.operations import Operation, Result
from tidegate._counters.failover import Failover
from tidegate._counters.forks import notice_fork
from tidegate._counters.redis.batch import Redirection
from tidegate._counters.redis.script import cluster_slot
from tidegate._counters.redis.server import Connector, Server
from tidegate._counters.redis.shards import Shard, ShardMap
from tidegate._counters.store import Health, Waiter

# A slot that is half moved refuses checks until the move ends. They are sent again this many
# times, spread over one time-out.
_MOST_HOPS = 50
_STILL_MOVING = "a cluster slot took longer to move than the time-out"


class ClusterStore:
    def __init__(self, connector: Connector, failover: Failover) -> None:
        self._map = ShardMap(connector, failover)
        self.failover = failover
        self._pause = connector.timeout / _MOST_HOPS
        self._awaiting_map: dict[asyncio.AbstractEventLoop, list[tuple[Operation, Waiter]]] = {}

    def run(self, operation: Operation) -> Result:
        if not self._map.owners and not self._map.breaker.tripped:
            self._map.discover()
        if not self._map.owners:
            return self._without_a_map(operation)
        route = _Route(self._map, operation)
        while not isinstance(answer := route.shard.run(operation), Result):
            pause = route.follow(answer)
            if route.is_exhausted:
                return self.failover.unmetered(operation, _STILL_MOVING)
            time.sleep(pause * self._pause)
        return answer

    def run_all(self, operations: Sequence[Operation]) -> list[Result]:
        by_shard: defaultdict[Shard, list[int]] = defaultdict(list)
        for index, operation in enumerate(operations if self._map.owners else ()):
            by_shard[_Route(self._map, operation).shard].append(index)
        answers: dict[int, object] = {}
        for shard, indexes in by_shard.items():
            answers |= zip(indexes, shard.run_all([operations[n] for n in indexes]), strict=True)
        # One that was redirected, or that had no map to go by, is run by itself.
        return [
            answer if isinstance(answer := answers.get(index), Result) else self.run(operation)
            for index, operation in enumerate(operations)
        ]

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        # The map is set by another thread, before the checks that wait for it have been sent.
        if self._awaiting_map and (queue := self._awaiting_map.get(waiter.get_loop())):
            queue.append((operation, waiter))
        elif self._map.owners:
            self._send(_Route(self._map, operation), operation, waiter)
        elif not self._map.breaker.tripped:
            loop = waiter.get_loop()
            loop.run_in_executor(None, self._map.discover).add_done_callback(self._submit_queued)
            self._awaiting_map[loop] = [(operation, waiter)]
        elif not waiter.done():
            waiter.set_result(self._without_a_map(operation))

    def probe(self) -> None:
        self._map.refresh()
        for address in set(self._map.owners):
            self._map.shard(address).probe_own_slot()

    def primaries(self) -> list[Server]:
        return [self._map.shard(address).server for address in set(self._map.owners)]

    def health(self) -> Health:
        return self.failover.health()

    def close(self) -> None:
        for shard in list(self._map.shards.values()):
            shard.close()

    async def aclose(self) -> None:
        for shard in list(self._map.shards.values()):
            await shard.aclose()

    def _send(self, route: "_Route", operation: Operation, waiter: Waiter) -> None:
        on_redirect = partial(self._send_again, route, operation, waiter)
        route.shard.submit(operation, _Attempt(waiter, on_redirect))

    def _send_again(
        self, route: "_Route", operation: Operation, waiter: Waiter, redirection: Redirection
    ) -> None:
        pause = route.follow(redirection)
        if route.is_exhausted:
            waiter.set_result(self.failover.unmetered(operation, _STILL_MOVING))
        elif pause:
            waiter.get_loop().call_later(self._pause, self._send, route, operation, waiter)
        else:
            self._send(route, operation, waiter)

    def _submit_queued(self, discovery: asyncio.Future[None]) -> None:
        for operation, waiter in self._awaiting_map.pop(discovery.get_loop()):
            self.submit(operation, waiter)

    def _without_a_map(self, operation: Operation) -> Result:
        notice_fork()
        result = self._map.breaker.unmetered(operation)
        self._map.breaker.probe_when_due(self._map.refresh)
        return result


class _Route:
    """Tracks which shard one operation goes to next."""

    __slots__ = ("_hops", "_map", "_slot", "shard")

    def __init__(self, shards: ShardMap, operation: Operation) -> None:
        self._map = shards
        self._slot = cluster_slot(operation.namespace, operation.tenant, operation.key)
        self._hops = 0
        self.shard: Shard = shards.shard(shards.owners[self._slot])

    @property
    def is_exhausted(self) -> bool:
        return self._hops > _MOST_HOPS

    def follow(self, redirection: Redirection) -> bool:
        """Chooses the next shard, and returns whether to pause first."""
        self._hops += 1
        if isinstance(redirection, AskError):
            address = redirection.host or self.shard.server.address[0], redirection.port
            moved = isinstance(redirection, MovedError)
            if moved:
                self._map.note_move(self._slot, address)
            self.shard = self._map.shard(address, asking=not moved)
            return self._hops > 2  # Nodes disagree for a moment as a move ends.
        self.shard = self._map.shard(self._map.owners[self._slot])
        return True


class _Attempt:
    """A waiter for one shard's answer."""

    __slots__ = ("_on_redirect", "_redirected", "_waiter")

    def __init__(self, waiter: Waiter, on_redirect: Callable[[Redirection], None]) -> None:
        self._waiter = waiter
        self._on_redirect = on_redirect
        self._redirected = False

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._waiter.get_loop()

    def done(self) -> bool:
        return self._redirected or self._waiter.done()

    def set_result(self, result: Result) -> None:
        self._waiter.set_result(result)

    def redirect(self, redirection: Redirection) -> None:
        if not self.done():
            self._redirected = True
            self._on_redirect(redirection)

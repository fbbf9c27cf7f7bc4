"""The store for Redis Cluster: it sends each check to its shard, and follows redirections."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from redis.exceptions import AskError, MovedError

from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._counters.failover import Failover
from tidegate._counters.redis.batch import Redirection
from tidegate._counters.redis.names import cluster_slot
from tidegate._counters.redis.server import Connector
from tidegate._counters.redis.shards import Shard, ShardMap
from tidegate._counters.store import Health, Waiter

_Question = tuple[Terms, str, str | None, str | None]

# A slot that is half moved refuses checks until the move ends. They are sent again this many
# times, spread over one time-out.
_MOST_HOPS = 50
_STILL_MOVING = "a cluster slot took longer to move than the time-out"


class ClusterStore:
    def __init__(self, connector: Connector, failover: Failover) -> None:
        self._map = ShardMap(connector, failover)
        self._failover = failover
        self._pause = connector.timeout / _MOST_HOPS
        self._awaiting_map: dict[asyncio.AbstractEventLoop, list[tuple[_Question, Waiter]]] = {}

    def check(self, terms: Terms, space: str, tenant: str | None, key: str | None) -> Verdict:
        question = terms, space, tenant, key
        if not self._map.owners and not self._map.breaker.lost:
            self._map.discover()
        if not self._map.owners:
            return self._without_a_map(question)
        route = _Route(self._map, question)
        while not isinstance(outcome := route.shard.check(*question), Verdict):
            pause = route.follow(outcome)
            if route.is_exhausted:
                return self._failover.verdict(*question, _STILL_MOVING)
            time.sleep(pause * self._pause)
        return outcome

    def submit(
        self, terms: Terms, space: str, tenant: str | None, key: str | None, waiter: Waiter
    ) -> None:
        question = terms, space, tenant, key
        # The map is set by another thread, before the checks that wait for it have been sent.
        if self._awaiting_map and (queue := self._awaiting_map.get(waiter.get_loop())):
            queue.append((question, waiter))
        elif self._map.owners:
            self._send(_Route(self._map, question), question, waiter)
        elif not self._map.breaker.lost:
            loop = waiter.get_loop()
            loop.run_in_executor(None, self._map.discover).add_done_callback(self._submit_queued)
            self._awaiting_map[loop] = [(question, waiter)]
        elif not waiter.done():
            waiter.set_result(self._without_a_map(question))

    def probe(self) -> None:
        self._map.refresh()
        for address in set(self._map.owners):
            self._map.shard(address).probe_own_slot()

    def health(self) -> Health:
        return self._failover.health()

    def close(self) -> None:
        for shard in list(self._map.shards.values()):
            shard.close()

    async def aclose(self) -> None:
        for shard in list(self._map.shards.values()):
            await shard.aclose()

    def _send(self, route: "_Route", question: _Question, waiter: Waiter) -> None:
        on_redirect = partial(self._send_again, route, question, waiter)
        route.shard.submit(*question, _Attempt(waiter, on_redirect))

    def _send_again(
        self, route: "_Route", question: _Question, waiter: Waiter, redirection: Redirection
    ) -> None:
        pause = route.follow(redirection)
        if route.is_exhausted:
            waiter.set_result(self._failover.verdict(*question, _STILL_MOVING))
        elif pause:
            waiter.get_loop().call_later(self._pause, self._send, route, question, waiter)
        else:
            self._send(route, question, waiter)

    def _submit_queued(self, discovery: asyncio.Future[None]) -> None:
        for question, waiter in self._awaiting_map.pop(discovery.get_loop()):
            self.submit(*question, waiter)

    def _without_a_map(self, question: _Question) -> Verdict:
        verdict = self._map.breaker.verdict(*question)
        self._map.breaker.probe_when_due(self._map.refresh)
        return verdict


class _Route:
    """Where one check goes next."""

    __slots__ = ("_hops", "_map", "_slot", "shard")

    def __init__(self, shards: ShardMap, question: _Question) -> None:
        self._map = shards
        self._slot = cluster_slot(*question[1:])
        self._hops = 0
        self.shard: Shard = shards.shard(shards.owners[self._slot])

    @property
    def is_exhausted(self) -> bool:
        return self._hops > _MOST_HOPS

    def follow(self, redirection: Redirection) -> bool:
        """Choose the next shard, and say whether to pause first."""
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

    def set_result(self, verdict: Verdict) -> None:
        self._waiter.set_result(verdict)

    def redirect(self, redirection: Redirection) -> None:
        if not self.done():
            self._redirected = True
            self._on_redirect(redirection)

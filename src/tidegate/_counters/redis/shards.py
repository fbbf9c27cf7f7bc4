"""Tracks a cluster's shards, and which one serves each slot."""

import threading
from itertools import count
from typing import Any

from tidegate._counters.failover import Breaker, Failover, in_background
from tidegate._counters.forks import notice_fork, watch_forks
from tidegate._counters.redis.script import CLUSTER_SLOTS, cluster_slot
from tidegate._counters.redis.server import STORE_ERRORS, Connector, Server, describe
from tidegate._counters.redis.store import RedisStore
from tidegate._counters.redis.urls import Address
from tidegate._counters.store import PROBE_NAMESPACE


class Shard(RedisStore):
    def __init__(self, server: Server, breaker: Breaker, shards: "ShardMap") -> None:
        super().__init__(server, breaker)
        self._shards = shards

    def probe(self) -> None:
        # A replica may have taken this shard's slots over, which also ends its outage.
        self._shards.refresh()
        self.probe_own_slot()

    def probe_own_slot(self) -> None:
        owners = self._shards.owners.copy()
        if self.server.address in owners:
            keys = map(str, count())
            address = self.server.address
            self.probe_with(
                next(k for k in keys if owners[cluster_slot(PROBE_NAMESPACE, None, k)] == address)
            )
        else:
            self.breaker.reset()


class ShardMap:
    def __init__(self, connector: Connector, failover: Failover) -> None:
        self.owners: list[Address] = []
        """The primary of each slot. It is empty until a node has answered."""
        self.breaker = Breaker(failover)
        """Tripped while no node has ever answered."""
        self.shards: dict[tuple[Address, bool], Shard] = {}
        self._connector = connector
        self._nodes = connector.url.addresses
        self._breakers: dict[Address, Breaker] = {}
        self._after_fork()
        watch_forks(self)

    def _after_fork(self) -> None:
        self._refreshing = threading.Lock()

    def shard(self, address: Address, asking: bool = False) -> Shard:
        if found := self.shards.get((address, asking)):
            return found
        breaker = self._breakers.setdefault(address, Breaker(self.breaker.failover))
        made = Shard(Server(self._connector, address, asking=asking), breaker, self)
        return self.shards.setdefault((address, asking), made)

    def discover(self) -> None:
        """Makes the first map. Callers that arrive meanwhile share the one attempt."""
        notice_fork()
        with self._refreshing:
            if not self.owners and not self.breaker.tripped:
                self._read_slots()

    def refresh(self) -> None:
        with self._refreshing:
            self._read_slots()

    def note_move(self, slot: int, address: Address) -> None:
        """Records that a slot has moved, and refreshes the map because others may have too."""
        if self.owners[slot] != address:
            self.owners[slot] = address
            if not self._refreshing.locked():
                in_background(self.refresh)

    def _read_slots(self) -> None:
        lost = {address for address, breaker in self._breakers.copy().items() if breaker.tripped}
        try:
            source, ranges = self._connector.ask_any(
                sorted(self._nodes, key=lost.__contains__),
                self._connector.url.options,
                *("CLUSTER", "SLOTS"),
            )
        except STORE_ERRORS as error:
            if not self.owners:
                self.breaker.trip(describe(error))
            return
        owners, nodes = [source] * CLUSTER_SLOTS, [source]
        for first, last, *holders in ranges:
            # A node that doesn't know its own name means the one that we reached it by.
            primary, *replicas = [((h or b"").decode() or source[0], p) for h, p, *_ in holders]
            for address, holder in zip([primary, *replicas], holders, strict=True):
                if name := _host_name(holder):
                    self._connector.note_host_name(address, name)
            owners[first : last + 1] = [primary] * (last + 1 - first)
            nodes += [primary, *replicas]
        self.owners = owners
        self._nodes = list(dict.fromkeys(nodes + self._connector.url.addresses))
        self.breaker.reset()
        for replaced in lost.difference(owners):
            self._breakers[replaced].reset()


def _host_name(node: list[Any]) -> str:
    """Returns the host name in a node's entry of `CLUSTER SLOTS`, if it announces one."""
    details = node[3] if len(node) > 3 and isinstance(node[3], list) else []
    name: bytes = dict(zip(details[::2], details[1::2], strict=False)).get(b"hostname", b"")
    return name.decode()

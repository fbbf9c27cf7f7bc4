"""Checks that share one round trip: how they are gathered, sent and answered. No I/O."""

import hashlib
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any

import hiredis
from redis.exceptions import AskError, NoScriptError, ResponseError, TryAgainError

from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict
from tidegate._counters.failover import Breaker
from tidegate._counters.redis.names import cluster_slot, name_prefixes
from tidegate._counters.redis.server import Server

MAX_COUNTERS_PER_CALL = 512

Check = tuple[Terms, str, str | None, str | None, Any]
"""Terms, space, tenant, key and a Waiter. In a cluster, the waiter also has `redirect`."""

Redirection = AskError | TryAgainError
"""A cluster's word that a call did not run. MOVED is a kind of AskError."""

_SCRIPT = files(__package__).joinpath("check.lua").read_bytes()
_BY_DIGEST = (b"EVALSHA", hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest().encode())
_BY_SOURCE = (b"EVAL", _SCRIPT)
_pack: Callable[[Any], bytes] = hiredis.pack_command
_ASKING = _pack((b"ASKING",))
_unpack_readings = struct.Struct("<qqq").iter_unpack

_UNREADABLE = "a counter in Redis is damaged, or was written by a newer release"

_Call = tuple[list[Check], tuple[Any, ...]]


class Batch:
    """The checks at the head of a queue, as one script call, or in a cluster one for each slot."""

    __slots__ = ("_failover", "_heard", "_in_cluster", "_preface", "awaited", "checks")

    def __init__(self, queue: deque[Check], server: Server, breaker: Breaker) -> None:
        self._failover = breaker.failover
        clock = breaker.failover.time.redis_clock
        self.checks = _take(queue)
        self._in_cluster = server.connector.url.kind == "cluster"
        self._preface = _ASKING if server.asking else b""
        groups = _by_slot(self.checks) if self._in_cluster else [self.checks]
        now = clock() if clock else b""
        self.awaited: deque[_Call] = deque([(each, _arguments(each, now)) for each in groups])
        self._heard: list[tuple[list[Check], Any]] = []

    def request(self) -> bytes:
        return b"".join([self._preface + _pack(_BY_DIGEST + call[1]) for call in self.awaited])

    def hear(self, reply: Any) -> bytes | None:
        """Take Redis's next reply, and return anything to send again. Raises a failure."""
        if type(reply) is list or (self._in_cluster and isinstance(reply, Redirection)):
            self._heard.append((self.awaited.popleft()[0], reply))
        elif isinstance(reply, NoScriptError):  # So it did not run.
            self.awaited.rotate(-1)
            return self._preface + _pack(_BY_SOURCE + self.awaited[-1][1])
        elif not (self._preface and reply == b"OK"):
            raise reply if isinstance(reply, Exception) else ResponseError("unexpected reply")
        return None

    def answer(self) -> None:
        """Hand out what has been heard."""
        heard, self._heard = self._heard, []
        for checks, reply in heard:
            if type(reply) is list:
                now, denied, unreadable, numbers = reply
                for terms, space, tenant, key, waiter in map(checks.__getitem__, unreadable):
                    if not waiter.done():
                        verdict = self._failover.verdict(terms, space, tenant, key, _UNREADABLE)
                        waiter.set_result(verdict)
                _hand_out(checks, now, denied, numbers)
            else:
                for *_, waiter in checks:
                    waiter.redirect(reply)


def answer_unmetered(checks: Iterable[Check], breaker: Breaker) -> None:
    for terms, space, tenant, key, waiter in checks:
        if not waiter.done():
            waiter.set_result(breaker.verdict(terms, space, tenant, key))


def _take(queue: deque[Check]) -> list[Check]:
    checks = []
    room = MAX_COUNTERS_PER_CALL
    while queue and (size := len(queue[0][0].rules) or 1) <= room:
        check = queue.popleft()
        if not check[4].done():
            checks.append(check)
            room -= size
    return checks


def _by_slot(checks: list[Check]) -> list[list[Check]]:
    groups = defaultdict(list)
    for check in checks:
        groups[cluster_slot(*check[1:4])].append(check)
    return [*groups.values()] or [[]]


def _arguments(checks: list[Check], now: int | bytes) -> tuple[Any, ...]:
    names, packed_terms = [], []
    for terms, space, tenant, key, _ in checks:
        of_tenant, of_key = name_prefixes(space, tenant, key)
        for rule in terms.rules:
            names.append((of_key if rule.per_key else of_tenant) + rule.counter)
        packed_terms.append(terms.packed)
    return len(names), *names, now, *packed_terms


def _hand_out(checks: list[Check], now: int, denied_indexes: list[int], numbers: bytes) -> None:
    denied = set(denied_indexes)
    readings = list(_unpack_readings(numbers))
    start = 0
    for index, (terms, _, _, _, waiter) in enumerate(checks):
        end = start + len(terms.rules)
        if not waiter.done():
            waiter.set_result(Verdict(index not in denied, True, now, terms, readings[start:end]))
        start = end

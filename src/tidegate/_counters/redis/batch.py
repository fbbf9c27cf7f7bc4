"""Gathers the operations that share one round trip to Redis, and hands out their results."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import hiredis
import msgspec
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    MovedError,
    NoScriptError,
    OutOfMemoryError,
    ReadOnlyError,
    ResponseError,
    TryAgainError,
)

from tidegate._core.operations import Operation
from tidegate._counters.failover import Breaker, WrongSetup
from tidegate._counters.redis.script import (
    USUAL,
    WHEN_FULL,
    Script,
    cluster_slot,
    denied_command,
    script_arguments,
    script_results,
)
from tidegate._counters.redis.server import Server

MAX_COUNTERS_PER_CALL = 512

Pending = tuple[Operation, Any]
"""An operation and its `Waiter`. In a cluster, the waiter also has `redirect`."""

Redirection = AskError | TryAgainError
"""A cluster's reply that a call did not run. MOVED is a kind of AskError."""

pack_command: Callable[[Any], bytes] = hiredis.pack_command
_ASKING = pack_command((b"ASKING",))

# Before version 6, redis-py gives these classes only to its own cluster client.
_CLUSTER_REPLIES = {
    "MOVED": MovedError,
    "ASK": AskError,
    "TRYAGAIN": TryAgainError,
    "CROSSSLOT": ClusterCrossSlotError,
}

_UNREADABLE = "a counter in Redis is damaged, or was written by a newer release"
_FULL = "Redis is out of memory, so it can count only the counters that exist"


class _Call(msgspec.Struct, gc=False):
    """One run of the script. Its operations and their waiters are in the same order."""

    operations: list[Operation]
    waiters: list[Any]
    arguments: tuple[Any, ...] = ()
    reply: Any = None
    script: Script = USUAL


class Batch:
    """The operations at the head of a queue, as one script call, or in a cluster one for each slot.

    It does no I/O: a channel sends `request`, and passes each reply to `receive`.
    """

    __slots__ = ("_answered", "_breaker", "_preface", "_server", "awaited")

    def __init__(self, queue: deque[Pending], server: Server, breaker: Breaker) -> None:
        self._breaker = breaker
        self._server = server
        self._preface = _ASKING if server.asking else b""
        self._answered: list[_Call] = []
        taken = _take(queue)
        self.awaited = _by_slot(taken) if server.connector.by_slot else [taken]
        """The calls whose replies are still to come, in the order in which they were sent."""

    def request(self) -> bytes:
        clock = self._breaker.failover.time.redis_clock
        request, now = b"", clock() if clock else b""
        for call in self.awaited:
            call.arguments = script_arguments(call.operations, now)
            request += self._preface + pack_command(call.script.by_digest + call.arguments)
        return request

    def has_lost_a_waiter(self) -> bool:
        """Says whether a caller has stopped waiting, whose operation must then not be sent."""
        return True in [waiter.done() for call in self.awaited for waiter in call.waiters]

    def receive(self, reply: Any) -> bytes | None:
        """Takes Redis's next reply, and returns anything to send again. Raises a failure."""
        # The script's own reply is a list, or a string that starts with a zero.
        if (
            (type(reply) is bytes and reply.startswith(b"\0"))
            or type(reply) is list
            or self._is_redirection(reply := _classified(reply))
        ):
            call = self.awaited.pop(0)
            call.reply = reply
            self._answered.append(call)
        elif isinstance(reply, NoScriptError):  # The call did not run, so it is safe to repeat.
            self.awaited.append(call := self.awaited.pop(0))
            return self._preface + pack_command(call.script.by_source + call.arguments)
        elif isinstance(reply, OutOfMemoryError) and self.awaited[0].script is USUAL:
            # Nothing ran. The counters that exist need no more room, and so can still refuse.
            self.awaited.append(call := self.awaited.pop(0))
            call.script = WHEN_FULL
            call.arguments += (bytes(map(self._breaker.failover.may_pass, call.operations)),)
            return self._preface + pack_command(call.script.by_digest + call.arguments)
        elif (
            isinstance(reply, ClusterCrossSlotError) and len(calls := _by_slot(self.awaited[0])) > 1
        ):
            # Nothing ran. Until a server has said this, a batch is a single call.
            self._server.connector.by_slot = True
            self.awaited = calls
            return self.request()
        elif not (self._preface and reply == b"OK"):
            raise reply if isinstance(reply, Exception) else ResponseError("unexpected reply")
        return None

    def note_room(self) -> None:
        """Tells the breaker whether the replies so far came from a server that is full."""
        for call in self._answered:
            self._note_room(call)

    def deliver(self) -> None:
        """Hands the replies that have arrived to their waiters."""
        answered, self._answered = self._answered, []
        for call in answered:
            if call.script is WHEN_FULL or self._breaker.lack_of_room is not None:
                self._note_room(call)
            if isinstance(call.reply, Exception):
                for operation, waiter in zip(call.operations, call.waiters, strict=True):
                    self._server.redirect(operation, waiter, call.reply)
                continue
            results = script_results(call.operations, call.reply)
            for operation, waiter, result in zip(call.operations, call.waiters, results):  # noqa: B905
                if not waiter.done():
                    if result is None:
                        result = self._breaker.failover.unmetered(operation, _cause(call))
                    waiter.set_result(result)

    def put_back(self, failure: BaseException, queue: deque[Pending]) -> bool:
        """Returns the operations to the head of the queue, if a new connection may run them.

        READONLY proves that nothing ran, and after a failover the address leads to a new primary.
        """
        if not isinstance(failure, ReadOnlyError) or len(self.awaited) > 1 or self._answered:
            return False
        call = self.awaited.pop()
        queue.extendleft(reversed([*zip(call.operations, call.waiters, strict=True)]))
        return True

    def abandon(self) -> None:
        """Delivers the replies that have arrived, and answers everything else unmetered."""
        self.deliver()
        for call in self.awaited:
            answer_unmetered(zip(call.operations, call.waiters, strict=True), self._breaker)

    def _note_room(self, call: _Call) -> None:
        if call.script is WHEN_FULL:
            self._breaker.note_full(_FULL)
        elif self._breaker.lack_of_room is not None:
            self._breaker.note_room()

    def _is_redirection(self, reply: Any) -> bool:
        return isinstance(reply, Redirection) and self._server.connector.url.kind != "sentinel"


def _cause(call: _Call) -> str:
    """Says why the script could not count some of a call's operations."""
    if command := denied_command(call.reply):
        return WrongSetup(f"concurrent limits need {command}, which the Redis user's ACL forbids")
    return _FULL if call.script is WHEN_FULL else _UNREADABLE


def _classified(reply: Any) -> Any:
    if type(reply) is ResponseError:
        code, _, rest = str(reply).partition(" ")
        if code in _CLUSTER_REPLIES:
            return _CLUSTER_REPLIES[code](rest)
    return reply


def answer_unmetered(waiting: Iterable[Pending], breaker: Breaker) -> None:
    for operation, waiter in waiting:
        if not waiter.done():
            waiter.set_result(breaker.unmetered(operation))


def _take(queue: deque[Pending]) -> _Call:
    operations, waiters = [], []
    room = MAX_COUNTERS_PER_CALL
    while queue:
        operation, waiter = queue.popleft()
        if not waiter.done():
            room -= len(operation.limits.counted) or 1
            if room < 0:
                queue.appendleft((operation, waiter))
                break
            operations.append(operation)
            waiters.append(waiter)
    return _Call(operations, waiters)


def _by_slot(taken: _Call) -> list[_Call]:
    calls: defaultdict[int, _Call] = defaultdict(lambda: _Call([], []))
    for operation, waiter in zip(taken.operations, taken.waiters, strict=True):
        call = calls[cluster_slot(operation.namespace, operation.tenant, operation.key)]
        call.operations.append(operation)
        call.waiters.append(waiter)
    return [*calls.values()] or [taken]

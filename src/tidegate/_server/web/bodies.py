"""Reads request bodies, and bounds the memory that each workspace's or tenant's requests hold."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from starlette.requests import Request

from tidegate._core.bounds import MAX_JSON_BYTES, MB
from tidegate._core.errors import TidegateError
from tidegate._core.refusals import body_too_large
from tidegate._server.time_sharing import LARGE_READ_BYTES, Kind, take_turn

MAX_HELD_BYTES = 128 * MB
MAX_NODE_HELD_BYTES = 512 * MB
LEAST_HELD_BYTES = 16 * 1024


class RequestMemory:
    """Counts the bodies of the requests that are under way, by their owner.

    An owner holds at most MAX_HELD_BYTES. Its large bodies also take no more of the node's room
    than they leave free, so that several busy owners still leave some to the next.
    """

    def __init__(self) -> None:
        self.total = 0
        self._held = Counter[Hashable]()

    @contextmanager
    def holding(self, request: Request, owner: Hashable) -> Iterator[None]:
        """Counts the request, and what `read_body` reads of it, until the block ends.

        Either raises SERVER_BUSY when the owner has no room.
        """
        held = 0

        def grow_to(size: int) -> None:
            nonlocal held
            if (added := size - held) <= 0:
                return
            most = MAX_HELD_BYTES
            if size > LEAST_HELD_BYTES:
                most = min(most, MAX_NODE_HELD_BYTES - self.total)
            if self._held[owner] + added > most:
                message = "Too many of your requests are under way. Try again when some have ended."
                details = {"maxBytes": MAX_HELD_BYTES}
                raise TidegateError("SERVER_BUSY", message, details, headers={"Retry-After": "1"})
            self._held[owner] += added
            self.total += added
            held = size

        grow_to(LEAST_HELD_BYTES)
        request.state.hold_bytes = grow_to
        try:
            yield
        finally:
            del request.state.hold_bytes
            self.total -= held
            self._held[owner] -= held
            if not self._held[owner]:
                del self._held[owner]


async def read_body(
    request: Request, max_bytes: int = MAX_JSON_BYTES, turn: Kind = "request"
) -> bytes:
    """Reads a body, and refuses it as soon as its declared or real size is too large."""
    hold_bytes = getattr(request.state, "hold_bytes", None)

    def admit(size: int) -> None:
        if size > max_bytes:
            raise body_too_large(max_bytes)
        if hold_bytes is not None:
            hold_bytes(size)

    admit(declared_size(request))
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        admit(size)
        chunks.append(chunk)
        if len(chunk) > LARGE_READ_BYTES:  # uvicorn reads no more until the next is asked for.
            await take_turn(turn)
    return b"".join(chunks)


def declared_size(request: Request) -> int:
    return int(request.headers.get("content-length", "").lstrip("0") or 0)

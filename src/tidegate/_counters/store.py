"""What every counter store offers. A store's failure is a verdict, never an exception."""

import asyncio
from datetime import datetime
from typing import Literal, Protocol

import msgspec

from tidegate._core.terms import Terms
from tidegate._core.verdict import Verdict


class Health(msgspec.Struct, frozen=True):
    """Whether checks are being counted. `lost_at` is None while they are."""

    metering: Literal["metered", "unmetered"]
    lost_at: datetime | None
    uncounted_calls: int


class Waiter(Protocol):
    """The part of `asyncio.Future` that a store needs to hand a verdict over."""

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """The running loop. Asking asyncio for it costs a system call before Python 3.12."""

    def done(self) -> bool: ...

    def set_result(self, verdict: Verdict, /) -> None: ...


class Store(Protocol):
    """Subjects are canonical, and present wherever the terms count them."""

    def check(self, terms: Terms, space: str, tenant: str | None, key: str | None) -> Verdict:
        """Decide, blocking this thread."""

    def submit(
        self, terms: Terms, space: str, tenant: str | None, key: str | None, waiter: Waiter
    ) -> None:
        """Decide without blocking the running event loop, in the order submitted.

        The waiter may get its verdict before this returns. One that is done already is dropped.
        """

    def probe(self) -> None:
        """Find out now whether the store can count, blocking this thread."""

    def health(self) -> Health: ...

    def close(self) -> None:
        """Let go of connections. A later check opens them again."""

    async def aclose(self) -> None: ...

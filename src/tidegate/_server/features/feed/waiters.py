"""Wakes the long polls that wait for the feed to change."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tidegate._server.features.feed.service import Feed


@dataclass(eq=False)
class Waiter:
    seen: int | None = None
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class FeedWaiters:
    """Wakes long polls when their project changes.

    This node's changes wake them at once. One shared query in `poll` finds other nodes' changes.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._waiting: dict[str, set[Waiter]] = {}

    @contextmanager
    def watching(self, project_id: str) -> Iterator[Waiter]:
        """Registers a waiter for the length of the block.

        Enter it before reading the feed, so that no change falls between the read and the wait.
        """
        waiters = self._waiting.setdefault(project_id, set())
        waiters.add(waiter := Waiter())
        try:
            yield waiter
        finally:
            waiters.remove(waiter)
            if not waiters:
                del self._waiting[project_id]

    def notice(self, project_id: str, *_: object) -> None:
        for waiter in self._waiting.get(project_id, ()):
            waiter.woken.set()

    async def poll(self) -> None:
        polling = [
            (project_id, waiter)
            for project_id, waiters in self._waiting.items()
            for waiter in waiters
            if waiter.seen is not None
        ]
        if polling:
            heads = await self._feed.heads({project_id for project_id, _ in polling})
            for project_id, waiter in polling:
                if heads.get(project_id) != waiter.seen:
                    waiter.woken.set()

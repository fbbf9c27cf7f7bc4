"""Wakes long polls: at once for this node's changes, and by one shared query for other nodes'."""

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
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._waiting: dict[str, set[Waiter]] = {}

    @contextmanager
    def watching(self, project_id: str) -> Iterator[Waiter]:
        """Enter before reading the feed, so that no change falls between the read and the wait."""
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
        asked = [
            (project_id, waiter)
            for project_id, waiters in self._waiting.items()
            for waiter in waiters
            if waiter.seen is not None
        ]
        if asked:
            heads = await self._feed.heads({project_id for project_id, _ in asked})
            for project_id, waiter in asked:
                if heads.get(project_id) != waiter.seen:
                    waiter.woken.set()

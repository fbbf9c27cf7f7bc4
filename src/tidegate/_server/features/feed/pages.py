"""Builds each page of the feed once, and shares its bytes among the SDKs that ask for it.

A page is reused until its project changes. One from the middle of a snapshot is reused after that
too, because its readers go on to read every change since the snapshot began.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from tidegate._core.bounds import MB
from tidegate._core.feed import FEED_VERSION, FeedPage
from tidegate._core.feed_for_0_1 import notice_for_0_1, page_for_0_1
from tidegate._counters.clock import Pace
from tidegate._server.features.feed.service import Feed
from tidegate._server.time_sharing import off_loop_if_large
from tidegate._server.web.shared_calls import SharedCalls

MAX_SHARED_PAGE_BYTES = 32 * MB
SHARED_PAGE_SECONDS = 60
_BYTES_PER_ENTRY = 1024  # What a page costs besides its body.
# Half of traffic's connections, so that followers leave some to verify and readiness.
_CONCURRENT_READS = 2
_PATIENCE_SECONDS = 10.0  # Under the 15 s for which an SDK waits.
_WARNING_SECONDS = 3_600
_OVERRIDES_NOTICE = (
    "Some overrides are unlimited, or have limits that it can't enforce, or there are boosts, "
    "which it ignores, or imported or restricted keys, which it refuses."
)

logger = logging.getLogger("tidegate")


class _Name(NamedTuple):
    workspace_id: str
    project_id: str
    cursor: str | None
    version: int


class SharedPage(NamedTuple):
    body: bytes
    sequence: int
    is_empty: bool
    """Whether nothing has changed since the cursor that was asked for."""
    head: int | None
    """The project's last change when it was built, or None if later ones don't outdate it."""
    expires_at: float


class SharedPages:
    def __init__(self, feed: Feed, monotonic: Callable[[], float]) -> None:
        self._feed = feed
        self._monotonic = monotonic
        self._pages: dict[_Name, SharedPage] = {}  # The oldest first.
        self._bytes = 0
        self._builds = SharedCalls[SharedPage]()
        self._heads = SharedCalls[int]()
        self._next_head_reads: dict[tuple[str, str], object] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._slots = asyncio.Semaphore(_CONCURRENT_READS)
        self._pace_of = lru_cache(4_096)(lambda project_id, notice: Pace(_WARNING_SECONDS))

    async def read(
        self, workspace_id: str, project_id: str, cursor: str | None, version: int
    ) -> SharedPage:
        """Returns the page after `cursor`, for a reader that knows this version of the feed."""
        name = _Name(workspace_id, project_id, cursor or None, min(version, FEED_VERSION))
        head = await self._head(workspace_id, project_id)
        page = self._unexpired(name)
        if page is not None and page.head in (None, head):
            return page
        build = partial(self._build, name, head)
        return await self._builds.join((name, head), build, _PATIENCE_SECONDS)

    async def aclose(self) -> None:
        await self._heads.drain(_PATIENCE_SECONDS)
        await self._builds.drain(_PATIENCE_SECONDS)

    async def _head(self, workspace_id: str, project_id: str) -> int:
        """Reads the project's last change. Callers share a read that has not yet begun.

        One that has begun could miss a change that was committed just before the call.
        """
        project = workspace_id, project_id

        async def read_head() -> int:
            async with self._connection_for(workspace_id):
                del self._next_head_reads[project]
                return await self._feed.head(*project)

        read = self._next_head_reads.setdefault(project, object())
        return await self._heads.join(read, read_head, _PATIENCE_SECONDS)

    @asynccontextmanager
    async def _connection_for(self, workspace_id: str) -> AsyncIterator[None]:
        async with self._locks.setdefault(workspace_id, asyncio.Lock()), self._slots:
            yield

    async def _build(self, name: _Name, head: int) -> SharedPage:
        async with self._connection_for(name.workspace_id):
            page = await self._feed.read(name.workspace_id, name.project_id, name.cursor)
        expires_at = self._monotonic() + SHARED_PAGE_SECONDS
        _, is_in_snapshot, place = page.cursor.partition(".")
        earlier = self._unexpired(name)
        if page.reset and is_in_snapshot and earlier and earlier.sequence < page.sequence:
            # The reader joins the snapshot that others began, and so shares its later pages.
            page.sequence, expires_at = earlier.sequence, earlier.expires_at
            page.cursor = f"{page.sequence}.{place}"
        body = msgspec.json.encode(page)
        if name.version == 1:
            body = await off_loop_if_large(len(body), self._for_0_1, name.project_id, page)
        is_empty = page.cursor == name.cursor and not page.reset
        outlasts_changes = is_in_snapshot and not page.reset
        shared = SharedPage(
            body, page.sequence, is_empty, None if outlasts_changes else head, expires_at
        )
        self._keep(name, shared)
        return shared

    def _for_0_1(self, project_id: str, page: FeedPage) -> bytes:
        """Encodes the page as release 0.1 reads it, and logs what that changes."""
        sent = page_for_0_1(page)
        of_overrides = (sent.tenants, sent.keys) != (page.tenants, page.keys) and _OVERRIDES_NOTICE
        for notice in (page.policy and notice_for_0_1(page.policy), of_overrides):
            if notice and self._pace_of(project_id, notice).take_turn(self._monotonic()):
                logger.warning("An SDK of release 0.1 follows project %s. %s", project_id, notice)
        return msgspec.json.encode(sent)

    def _unexpired(self, name: _Name) -> SharedPage | None:
        page = self._pages.get(name)
        return page if page is not None and self._monotonic() < page.expires_at else None

    def _keep(self, name: _Name, page: SharedPage) -> None:
        if name in self._pages:
            self._drop(name)
        self._pages[name] = page
        self._bytes += len(page.body) + _BYTES_PER_ENTRY
        while (oldest := next(iter(self._pages), None)) and (
            self._bytes > MAX_SHARED_PAGE_BYTES or not self._unexpired(oldest)
        ):
            self._drop(oldest)

    def _drop(self, name: _Name) -> None:
        self._bytes -= len(self._pages.pop(name).body) + _BYTES_PER_ENTRY

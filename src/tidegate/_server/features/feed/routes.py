import asyncio
import logging
import time
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response

from tidegate._core.feed import MAX_FEED_WAIT_SECONDS, FeedPage
from tidegate._core.feed_for_0_1 import notice_for_0_1, page_for_0_1
from tidegate._counters.clock import Pace
from tidegate._server.features.feed.service import Feed, FeedWaiters
from tidegate._server.web.fields import Uuid
from tidegate._server.web.protocol import on_shutdown
from tidegate._server.web.routing import Authenticated, api_router

_Wait = Annotated[
    float,
    Query(ge=0, description=f"Seconds to wait for a change, clamped to {MAX_FEED_WAIT_SECONDS}."),
]
_Version = Annotated[int, Query(ge=1, description="The newest version that the reader knows.")]
_WARNING_SECONDS = 3_600
_OVERRIDES_NOTICE = "Some overrides are unlimited, or have limits that it can't enforce."

logger = logging.getLogger("tidegate")


def feed_routes(feed: Feed, waiters: FeedWaiters) -> APIRouter:
    router = api_router("Feed", "runtime")
    pace_of = lru_cache(4_096)(lambda project_id, notice: Pace(_WARNING_SECONDS))

    def for_0_1(project_id: str, page: FeedPage) -> FeedPage:
        """Returns the page as release 0.1 reads it, and logs what that changes."""
        sent = page_for_0_1(page)
        of_overrides = (sent.tenants, sent.keys) != (page.tenants, page.keys) and _OVERRIDES_NOTICE
        for notice in (page.policy and notice_for_0_1(page.policy), of_overrides):
            if notice and pace_of(project_id, notice).take_turn(time.monotonic()):
                logger.warning("An SDK of release 0.1 follows project %s. %s", project_id, notice)
        return sent

    @router.get("/projects/{project_id}/feed", response_model=dict[str, Any])
    async def read_feed(
        caller: Authenticated,
        request: Request,
        project_id: Uuid,
        cursor: str | None = None,
        wait: _Wait = 0,
        version: _Version = 1,
    ) -> Response:
        """For Tidegate's own SDK: a paged snapshot, then long-polled changes. Key hashes only."""
        with waiters.watching(project_id) as waiter, on_shutdown(request, waiter.woken.set):
            page = await feed.read(caller.workspace_id, project_id, cursor)
            if wait and page.cursor == cursor and not page.reset:
                waiter.seen = page.sequence
                with suppress(TimeoutError):
                    await asyncio.wait_for(waiter.woken.wait(), min(wait, MAX_FEED_WAIT_SECONDS))
                page = await feed.read(caller.workspace_id, project_id, cursor)
        if version == 1:
            page = for_0_1(project_id, page)
        return Response(msgspec.json.encode(page), media_type="application/json")

    return router

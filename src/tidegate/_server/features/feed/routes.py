import asyncio
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response

from tidegate._core.feed import MAX_FEED_WAIT_SECONDS
from tidegate._server.features.feed.service import Feed, FeedWaiters
from tidegate._server.web.fields import Uuid
from tidegate._server.web.protocol import on_shutdown
from tidegate._server.web.routing import Authenticated, api_router

_Wait = Annotated[
    float,
    Query(ge=0, description=f"Seconds to wait for a change, clamped to {MAX_FEED_WAIT_SECONDS}."),
]


def feed_routes(feed: Feed, waiters: FeedWaiters) -> APIRouter:
    router = api_router("Feed", "runtime")

    @router.get("/projects/{project_id}/feed", response_model=dict[str, Any])
    async def read_feed(
        caller: Authenticated,
        request: Request,
        project_id: Uuid,
        cursor: str | None = None,
        wait: _Wait = 0,
    ) -> Response:
        """For Tidegate's own SDK: a paged snapshot, then long-polled changes. Key hashes only."""
        with waiters.watching(project_id) as waiter, on_shutdown(request, waiter.woken.set):
            page = await feed.read(caller.workspace_id, project_id, cursor)
            if wait and page.cursor == cursor and not page.reset:
                waiter.seen = page.sequence
                with suppress(TimeoutError):
                    await asyncio.wait_for(waiter.woken.wait(), min(wait, MAX_FEED_WAIT_SECONDS))
                page = await feed.read(caller.workspace_id, project_id, cursor)
        return Response(msgspec.json.encode(page), media_type="application/json")

    return router

"""Serves the routes for the feed."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from tidegate._core.feed import MAX_FEED_WAIT_SECONDS
from tidegate._server.features.feed.followers import OldFollowers
from tidegate._server.features.feed.pages import SharedPages
from tidegate._server.features.feed.waiters import FeedWaiters
from tidegate._server.time_sharing import take_turn
from tidegate._server.web.fields import Uuid
from tidegate._server.web.interruptions import on_shutdown
from tidegate._server.web.routing import Authenticated, api_router

_Wait = Annotated[
    float,
    Query(ge=0, description=f"Seconds to wait for a change, clamped to {MAX_FEED_WAIT_SECONDS}."),
]
_Version = Annotated[int, Query(ge=1, description="The newest version that the reader knows.")]


def feed_routes(pages: SharedPages, waiters: FeedWaiters, old: OldFollowers) -> APIRouter:
    router = api_router("Feed", "runtime", support_reads=False)

    @router.get("/projects/{project_id}/feed", response_model=dict[str, Any])
    async def read_feed(
        caller: Authenticated,
        request: Request,
        project_id: Uuid,
        cursor: str | None = None,
        wait: _Wait = 0,
        version: _Version = 1,
    ) -> Response:
        """Read a page of the feed, which is for Tidegate's own SDKs.

        It gives a snapshot, and then changes by long polling. It holds only the hashes of keys.
        """
        read = partial(pages.read, caller.workspace_id, project_id, cursor, version)
        with waiters.watching(project_id) as waiter, on_shutdown(request, waiter.woken.set):
            page = await read()
            if version == 1:
                old.note(project_id)
            if wait and page.is_empty:
                waiter.seen = page.sequence
                with suppress(TimeoutError):
                    await asyncio.wait_for(waiter.woken.wait(), min(wait, MAX_FEED_WAIT_SECONDS))
                await take_turn("request")  # A change wakes all of a project's followers at once.
                page = await read()
        await take_turn("request")
        return Response(page.body, media_type="application/json")

    return router

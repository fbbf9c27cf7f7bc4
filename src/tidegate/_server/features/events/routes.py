from fastapi import APIRouter, Response

from tidegate._core.api_keys import Env
from tidegate._core.events import published_event
from tidegate._server.features.events.service import Events
from tidegate._server.features.events.shapes import EventType, LedgerPage, NewEvent, Published
from tidegate._server.web.fields import Uuid
from tidegate._server.web.lists import Paged, list_response
from tidegate._server.web.routing import Authenticated, api_router


def publish_routes(events: Events) -> APIRouter:
    router = api_router("Events", "runtime")
    repeat = {"model": Published, "description": "It was already published, and is not sent again"}

    @router.post("/events", status_code=202, responses={200: repeat})
    async def publish_event(caller: Authenticated, new: NewEvent, response: Response) -> Published:
        """The event and its deliveries are committed when this answers."""
        event_id, is_new = await events.publish(caller.workspace_id, published_event(**dict(new)))
        response.status_code = 202 if is_new else 200
        return Published(id=event_id)

    return router


def ledger_routes(events: Events) -> APIRouter:
    router = api_router("Events")

    @router.get("/events", response_model=LedgerPage)
    async def list_events(
        caller: Authenticated,
        paging: Paged,
        project_id: Uuid | None = None,
        tenant_id: Uuid | None = None,
        env: Env | None = None,
        type: EventType | None = None,
    ) -> Response:
        """In commit order, so a reader that follows its cursor misses nothing."""
        page = await events.page(
            caller.workspace_id,
            paging,
            project_id=project_id,
            tenant_id=tenant_id,
            env=env,
            type=type,
        )
        return list_response(page)

    return router

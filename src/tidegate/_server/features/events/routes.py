"""Serves the routes that publish events and list them.

The publishing routes read their own bodies, so that an event's `data` is never parsed and encoded
again.
"""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import TypeAdapter

from tidegate._core.api_keys import Env
from tidegate._core.errors import TidegateError, envelope, invalid, invalid_fields
from tidegate._core.events import MAX_EVENTS_PER_BATCH, PublishedEvent, published_event
from tidegate._core.json_input import parse_json, raw_fields, raw_items
from tidegate._server.features.events.service import Events, Receipt
from tidegate._server.features.events.shapes import (
    EventType,
    LedgerPage,
    NewEvent,
    NewEvents,
    Published,
    PublishResults,
)
from tidegate._server.features.tenants.scopes import TenantFilter
from tidegate._server.time_sharing import off_loop, off_loop_if_large
from tidegate._server.web.bodies import read_body
from tidegate._server.web.fields import MAX_NAME_LENGTH, Uuid, validate
from tidegate._server.web.lists import Paged, list_response
from tidegate._server.web.openapi import documented_body
from tidegate._server.web.routing import Authenticated, api_router

_NEW_EVENT = TypeAdapter(NewEvent)
_PARSED_FIELDS = NewEvent.model_fields.keys() - {"data"}


def publish_routes(events: Events) -> APIRouter:
    router = api_router("Events", "runtime")
    repeat = {"model": Published, "description": "It was already published, and is not sent again"}

    @router.post(
        "/events", status_code=202, responses={200: repeat}, openapi_extra=documented_body(NewEvent)
    )
    async def publish_event(
        caller: Authenticated, request: Request, response: Response
    ) -> Published:
        """Publish an event. It and its deliveries are committed when this answers."""
        body = await read_body(request)
        event = await off_loop_if_large(len(body), _read_event, body)
        receipt = await events.publish(caller.workspace_id, event)
        response.status_code = _status(receipt)
        return Published(id=receipt.id)

    @router.post(
        "/events/batch", response_model=PublishResults, openapi_extra=documented_body(NewEvents)
    )
    async def publish_events(caller: Authenticated, request: Request) -> Response:
        """Publish events in order, with one commit. A refused one does not stop the others."""
        body = await read_body(request)
        read = await off_loop(lambda: [_event_or_error(bytes(each)) for each in _read_batch(body)])
        valid = [each for each in read if isinstance(each, PublishedEvent)]
        outcomes = iter(await events.publish_batch(caller.workspace_id, valid))
        results = [
            _result(each if isinstance(each, TidegateError) else next(outcomes)) for each in read
        ]
        return Response(msgspec.json.encode({"results": results}), media_type="application/json")

    return router


def ledger_routes(events: Events) -> APIRouter:
    router = api_router("Events")

    @router.get("/events", response_model=LedgerPage)
    async def list_events(
        caller: Authenticated,
        paging: Paged,
        project_id: Uuid | None = None,
        tenant_id: TenantFilter = None,
        env: Env | None = None,
        type: EventType | None = None,
    ) -> Response:
        """List events in commit order, so that a reader that follows its cursor misses nothing."""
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


def _read_event(body: bytes) -> PublishedEvent:
    values = {
        name: parse_json(bytes(value), name) if name in _PARSED_FIELDS else value
        for name, value in raw_fields(body).items()
    }
    return published_event(**dict(validate(_NEW_EVENT, values)))


def _read_batch(body: bytes) -> list[msgspec.Raw]:
    fields = raw_fields(body)
    if "events" not in fields:
        raise invalid("events", "is required")
    items = raw_items(bytes(fields.pop("events")), "events", MAX_EVENTS_PER_BATCH)
    if fields:
        raise invalid_fields({name[:MAX_NAME_LENGTH]: ["is not a known field"] for name in fields})
    if len(items) > MAX_EVENTS_PER_BATCH:
        raise invalid("events", f"must have at most {MAX_EVENTS_PER_BATCH} events")
    return items


def _event_or_error(body: bytes) -> PublishedEvent | TidegateError:
    try:
        return _read_event(body)
    except TidegateError as error:
        return error


def _status(receipt: Receipt) -> int:
    return 202 if receipt.is_new else 200


def _result(outcome: Receipt | TidegateError) -> dict[str, Any]:
    if isinstance(outcome, TidegateError):
        return {"status": outcome.status, "id": None, "error": envelope(outcome)}
    return {"status": _status(outcome), "id": outcome.id, "error": None}

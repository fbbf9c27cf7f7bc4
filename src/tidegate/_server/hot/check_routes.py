"""Declares the routes under /v1/ratelimit, which answer through the lanes of `checks.py`."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from tidegate._server.hot import shapes
from tidegate._server.hot.lanes import Lane, answer_through_asgi
from tidegate._server.web.openapi import documented_body
from tidegate._server.web.routing import api_router

_ROUTES: dict[str, tuple[type[BaseModel], type[BaseModel], str]] = {
    "check": (
        shapes.CheckRequest,
        shapes.Verdict,
        "Charge all of the limits, or none. A denial is a 200 too: the 429 is yours to send.",
    ),
    "batch": (
        shapes.BatchRequest,
        shapes.BatchReply,
        "Decide several checks, in order. One invalid check is a 400, and charges nothing.",
    ),
    "reserve": (
        shapes.ReserveRequest,
        shapes.ReserveReply,
        "Make a check that can be corrected later, and take a slot of each concurrent limit.",
    ),
    "amend": (
        shapes.AmendRequest,
        shapes.AmendReply,
        "Replace or add a reservation's estimates, if they fit. A denial changes nothing.",
    ),
    "settle": (
        shapes.SettleRequest,
        shapes.Applied,
        "End a reservation: free its slots, and replace estimates with what was really used.",
    ),
    "cancel": (
        shapes.CancelRequest,
        shapes.Applied,
        "End a reservation: free its slots, and give back its cost and amounts.",
    ),
    "renew": (shapes.RenewRequest, shapes.Applied, "Extend a lease that has not yet ended."),
    "reset": (
        shapes.CheckRequest,
        shapes.Applied,
        "Forget the usage of every limit that has its subject, whatever its unit.",
    ),
    "operations": (
        shapes.OperationsRequest,
        shapes.OperationsReply,
        "For Tidegate's own SDKs: a batch of any kind. Release 0.1 answers it with 404.",
    ),
}


def check_routes(lanes: dict[str, Lane]) -> APIRouter:
    router = api_router("Checks", "runtime", tolerant=True)

    def endpoint(lane: Lane) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            return await answer_through_asgi(lane, request)

        return answer

    for name, (body, reply, description) in _ROUTES.items():
        router.post(
            f"/ratelimit/{name}",
            name=name,
            description=description,
            response_model=reply,
            openapi_extra=documented_body(body),
        )(endpoint(lanes[name]))
    return router

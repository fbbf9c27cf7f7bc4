from fastapi import APIRouter, Request, Response

from tidegate._server.hot import shapes
from tidegate._server.hot.checks import BatchLane, CheckLane
from tidegate._server.hot.lanes import answer_through_asgi
from tidegate._server.web.openapi import documented_body
from tidegate._server.web.routing import api_router


def check_routes(checks: CheckLane, batches: BatchLane) -> APIRouter:
    router = api_router("Checks", "runtime", tolerant=True)

    @router.post(
        "/ratelimit/check",
        response_model=shapes.Verdict,
        openapi_extra=documented_body(shapes.CheckRequest),
    )
    async def check(request: Request) -> Response:
        """Charge all of the limits, or none. A denial is a 200 too: the 429 is yours to send."""
        return await answer_through_asgi(checks, request)

    @router.post(
        "/ratelimit/batch",
        response_model=shapes.BatchReply,
        openapi_extra=documented_body(shapes.BatchRequest),
    )
    async def batch(request: Request) -> Response:
        """Decide several checks, in order. One invalid check is a 400, and charges nothing."""
        return await answer_through_asgi(batches, request)

    return router

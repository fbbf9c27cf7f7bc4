"""Rate limits for FastAPI."""

from collections.abc import Callable
from typing import Any, Unpack

from fastapi import FastAPI, Request, Response, routing
from fastapi.exceptions import RequestValidationError
from starlette.applications import Starlette
from starlette.routing import Router

from tidegate._core.errors import TidegateError
from tidegate._sdk.enforcement.middleware import Enforcement, Options
from tidegate._sdk.enforcement.responses import error_answer, invalid_model
from tidegate._sdk.enforcement.routers import StarletteRoutes, recognisers
from tidegate._sdk.enforcement.throttles import GivenRefunds, Handler, Per, make_throttle
from tidegate.asgi import RateLimitMiddleware

__all__ = ["install", "install_error_handlers", "throttle"]


def install(app: FastAPI, **options: Unpack[Options]) -> None:
    """Add the middleware, with its options checked now.

    `app.add_middleware` alone would leave an error in the policy to the first request.
    """
    Enforcement(**options)
    app.add_middleware(RateLimitMiddleware, **options)


def throttle(
    rate: str | None = None, *, per: Per = "ip", cost: int = 1, refund_on: GivenRefunds = None
) -> Callable[[Handler], Handler]:
    """Limit an endpoint, as an entry in the policy's `routes` would."""
    return make_throttle(rate, per, cost, refund_on, routed_by_decorator=True)


def install_error_handlers(app: FastAPI) -> None:
    """Answer invalid requests with 400 and `details.fieldErrors`, and a TidegateError in kind."""
    app.add_exception_handler(RequestValidationError, _handle)
    app.add_exception_handler(TidegateError, _handle)


async def _handle(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = invalid_model(error.errors(), skip=1)  # The first step is "body", "query"…
    assert isinstance(error, TidegateError)
    status, headers, body = error_answer(error)
    return Response(body, status, headers)


def _recognise(app: Any) -> StarletteRoutes | None:
    if not isinstance(app, Starlette | Router):
        return None
    # Older releases copy an included router's routes into their parent.
    return StarletteRoutes(app.routes, getattr(routing, "iter_route_contexts", iter))


recognisers.append(_recognise)

"""Rate limits for FastAPI."""

from collections.abc import Callable
from typing import Any, Unpack

from fastapi import APIRouter, Depends, FastAPI, Request, Response, routing
from fastapi.dependencies.utils import get_parameterless_sub_dependant
from fastapi.exceptions import RequestValidationError
from starlette.applications import Starlette
from starlette.routing import Router

from tidegate._core.errors import TidegateError
from tidegate._sdk.enforcement.custom_refusals import CUSTOM_ANSWER
from tidegate._sdk.enforcement.middleware import Enforcement, Options
from tidegate._sdk.enforcement.outcome import ReserveRefused
from tidegate._sdk.enforcement.responses import error_answer, invalid_model
from tidegate._sdk.enforcement.routers import StarletteRoutes, recognisers
from tidegate._sdk.enforcement.throttle_entries import GivenCost, GivenRate, GivenRefunds, Per, When
from tidegate._sdk.enforcement.throttles import Handler, make_throttle
from tidegate.asgi import RateLimitMiddleware

__all__ = ["install", "install_error_handlers", "throttle"]


def install(app: FastAPI, **options: Unpack[Options]) -> None:
    """Add the middleware, with its options checked now.

    `app.add_middleware` alone would leave an error in the policy to the first request.
    """
    Enforcement(**options)
    app.add_middleware(RateLimitMiddleware, **options)


def throttle(
    rate: GivenRate = None,
    *,
    per: Per = "ip",
    cost: GivenCost = 1,
    when: When = None,
    refund_on: GivenRefunds = None,
) -> Callable[[Handler], Handler]:
    """Limit an endpoint, or each endpoint of a router, as an entry in `routes` would.

    `rate`, `per`, `cost` and `when` may each be a function of the request, sync or async.
    """
    group = APIRouter, _throttle_router
    return make_throttle(rate, per, cost, when, refund_on, routed_by_decorator=True, group=group)


def install_error_handlers(app: FastAPI) -> None:
    """Answer invalid requests with 400 and `details.fieldErrors`, and a TidegateError in kind."""
    app.add_exception_handler(RequestValidationError, _handle)
    app.add_exception_handler(TidegateError, _handle)


def _throttle_router(router: APIRouter, decorator: Callable[[], None]) -> None:
    """Makes the throttle a dependency of the endpoints that it has, and of those added later."""
    dependency = Depends(decorator)
    router.dependencies.append(dependency)
    for route in router.routes:
        # Older releases copy an included router's routes, and newer ones keep it in a context.
        owner = getattr(route, "include_context", route)
        if hasattr(owner, "dependencies"):
            owner.dependencies.append(dependency)
        if isinstance(route, routing.APIRoute | routing.APIWebSocketRoute):
            own = get_parameterless_sub_dependant(depends=dependency, path=route.path_format)
            route.dependant.dependencies.insert(0, own)
    getattr(router, "_mark_routes_changed", lambda: None)()


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, ReserveRefused) and CUSTOM_ANSWER in request.scope:
        raise error  # The middleware gives it to `on_refusal`.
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

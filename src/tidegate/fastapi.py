"""Rate limits for FastAPI."""

from collections import defaultdict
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

_COPIES_ROUTES = not hasattr(routing, "iter_route_contexts")
"""Older releases copy an included router's routes, and newer ones keep it in a context."""
_ENDPOINTS = (routing.APIRoute, routing.APIWebSocketRoute)

_throttled_routes: list[tuple[Any, str, Any]] = []
"""The endpoint, the path and the dependency of each route that a router had when throttled."""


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
        _add_dependency(route, dependency)
        if _COPIES_ROUTES and isinstance(route, _ENDPOINTS):
            _throttled_routes.append((route.endpoint, route.path, dependency))
    getattr(router, "_mark_routes_changed", lambda: None)()


def _add_dependency(route: Any, dependency: Any) -> None:
    owner = getattr(route, "include_context", route)
    if hasattr(owner, "dependencies"):
        owner.dependencies.append(dependency)
    if isinstance(route, _ENDPOINTS):
        own = get_parameterless_sub_dependant(depends=dependency, path=route.path_format)
        route.dependant.dependencies.insert(0, own)


def _with_late_throttles(routes: list[Any]) -> list[Any]:
    """Gives a router's throttle to the copies of its routes that were made before it had one."""
    by_endpoint = defaultdict(list)
    for route in routes:
        if isinstance(route, _ENDPOINTS):
            by_endpoint[id(route.endpoint)].append(route)
    for endpoint, path, dependency in _throttled_routes:
        copies = [route for route in by_endpoint[id(endpoint)] if route.path.endswith(path)]
        # If one has it, the throttle came in time, and the others belong to other routers.
        if not any(each is dependency for route in copies for each in route.dependencies):
            for route in copies:
                _add_dependency(route, dependency)
    return routes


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
    expand = _with_late_throttles if _COPIES_ROUTES else routing.iter_route_contexts
    return StarletteRoutes(app.routes, expand)


recognisers.append(_recognise)

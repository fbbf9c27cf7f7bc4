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
    """Adds the middleware to `app`, and raises at once if an option or the policy is wrong.

    The usual options are `gate`, which says where to count, `policy`, and either `identify` or
    `api_keys`, which say who is calling. The others are `read_key`, `exempt_when`, `on_refusal`,
    `trusted_proxies`, `max_json_bytes` and `cors_origins`.

    A handler finds the caller and the verdict in `request.state.tidegate`.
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
    """Returns a decorator that limits an endpoint, or each endpoint of a router.

    `rate` is a rate such as `"5/minute"`, and `per` says what to count it by: `"ip"`, `"key"` or
    `"tenant"`. `cost` is what a request spends of the caller's plan. A response whose status is in
    `refund_on` is not charged. If `when` returns false, the throttle is skipped.

    `rate`, `per`, `cost` and `when` may each be a function of the request, sync or async. The
    middleware does the counting, so it must be installed.
    """
    group = APIRouter, _throttle_router
    return make_throttle(rate, per, cost, when, refund_on, routed_by_decorator=True, group=group)


def install_error_handlers(app: FastAPI) -> None:
    """Makes `app` answer errors in Tidegate's format.

    An invalid request gets a 400 with `details.fieldErrors`. A `TidegateError` that a handler
    raises gets its own status and code.
    """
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

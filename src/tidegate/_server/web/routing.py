"""Routers for `/v1`. A route authenticates before it reads a byte of the body."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders

from tidegate._core.errors import TidegateError
from tidegate._core.json_input import parse_json
from tidegate._server.web.authentication import Authenticator
from tidegate._server.web.bodies import read_body
from tidegate._server.web.errors import Error
from tidegate._server.web.secret_keys import Principal, Role


class _KeyedRoute(APIRoute):
    role: ClassVar[Role]
    tolerant: ClassVar[bool]

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def authenticate_then_handle(request: Request) -> Response:
            authenticator: Authenticator = request.app.state.authenticator
            principal = await authenticator.authenticate(request, tolerant=self.tolerant)
            if self.role == "admin" and principal.role != "admin":
                raise TidegateError("FORBIDDEN", "This route needs a secret key of role admin.")
            request.state.principal = principal
            return await handle(await _with_json(request) if self.body_field else request)

        return authenticate_then_handle


class _JsonRequest(Request):
    """Gives FastAPI a body that is already bounded and parsed."""

    raw: bytes
    parsed: Any

    async def body(self) -> bytes:
        return self.raw

    async def json(self) -> Any:
        return self.parsed


async def _with_json(original: Request) -> Request:
    raw = await read_body(original)
    # `curl -d` labels its body as a form. With no cookies here, the label guards nothing.
    MutableHeaders(scope=original.scope)["content-type"] = "application/json"
    request = _JsonRequest(original.scope, original.receive)
    request.raw, request.parsed = raw, parse_json(raw) if raw else None
    return request


def api_router(tag: str, role: Role = "admin", *, tolerant: bool = False) -> APIRouter:
    """Routes for secret keys of at least `role`. See SecretKeyCache for `tolerant`."""
    return APIRouter(
        prefix="/v1",
        tags=[tag],
        route_class=type("KeyedRoute", (_KeyedRoute,), {"role": role, "tolerant": tolerant}),
        responses={"default": {"model": Error, "description": "An error"}},
    )


async def _principal(request: Request) -> Principal:
    principal: Principal = request.state.principal
    return principal


Authenticated = Annotated[Principal, Depends(_principal)]
"""A route's parameter of this type is the secret key's bearer."""

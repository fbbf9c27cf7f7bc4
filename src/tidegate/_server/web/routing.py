"""Makes the routers for `/v1`. A route authenticates before it reads a byte of the body."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Annotated, Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

from fastapi import APIRouter, Depends, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders

from tidegate._core.errors import invalid
from tidegate._core.json_input import parse_json
from tidegate._server.time_sharing import MAX_ON_LOOP_BYTES, off_loop_if_large
from tidegate._server.web.authentication import Authenticator
from tidegate._server.web.bodies import RequestMemory, read_body
from tidegate._server.web.errors import Error
from tidegate._server.web.fields import MAX_NAME_LENGTH, field_errors
from tidegate._server.web.secret_keys import Principal, Role

LARGE_BODY_BYTES = 512 * 1024
CONCURRENT_LARGE_BODIES = 2

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])

_large_body_slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()


class _KeyedRoute(APIRoute):
    role: ClassVar[Role]
    tolerant: ClassVar[bool]
    support_reads: ClassVar[bool]

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        parameters = sorted(set(_query_parameters(self.dependant)))
        roles: set[Role] = {"admin", self.role, *getattr(self.endpoint, "other_roles", ())}
        if self.support_reads and self.methods == {"GET"}:
            roles.add("support")

        async def authenticate_then_handle(request: Request) -> Response:
            authenticator: Authenticator = request.app.state.authenticator
            principal = await authenticator.authenticate(request, tolerant=self.tolerant)
            principal.require(roles)
            if self.role != "runtime":
                _check_query(request, parameters)
            request.state.principal = principal
            memory: RequestMemory = request.app.state.request_memory
            # Each route has its own room, so that a workspace's reports can't take its checks'.
            with memory.holding(request, (principal.workspace_id, self.path)):
                if not self.body_field:
                    return await handle(request)
                raw = await read_body(request)
                async with _slot_for(raw, principal.workspace_id):
                    return await handle(await self._with_json(request, raw))

        return authenticate_then_handle

    async def _with_json(self, original: Request, raw: bytes) -> Request:
        # `curl -d` labels its body as a form. With no cookies here, the label guards nothing.
        MutableHeaders(scope=original.scope)["content-type"] = "application/json"
        request = _JsonRequest(original.scope, original.receive)
        request.raw = raw
        request.parsed = await off_loop_if_large(len(raw), self._parse, raw) if raw else None
        return request

    def _parse(self, raw: bytes) -> Any:
        """Parses a body. A large one is validated too, and FastAPI takes the model as it is."""
        parsed = parse_json(raw)
        if len(raw) <= MAX_ON_LOOP_BYTES or parsed is None or self.body_field is None:
            return parsed
        model, problems = self.body_field.validate(parsed)
        if problems:
            raise field_errors(problems)
        return model


class _JsonRequest(Request):
    """Gives FastAPI a body that is already bounded and parsed."""

    raw: bytes
    parsed: Any

    async def body(self) -> bytes:
        return self.raw

    async def json(self) -> Any:
        return self.parsed


def _slot_for(body: bytes, workspace_id: str) -> AbstractAsyncContextManager[None]:
    """Makes a workspace's large bodies take turns, since each is ten times as large once parsed."""
    if len(body) < LARGE_BODY_BYTES:
        return nullcontext()
    return _large_body_slots.setdefault(workspace_id, asyncio.Semaphore(CONCURRENT_LARGE_BODIES))


def _query_parameters(dependant: Dependant) -> Iterator[str]:
    yield from (field.alias for field in dependant.query_params)
    for dependency in dependant.dependencies:
        yield from _query_parameters(dependency)


def _check_query(request: Request, known: Sequence[str]) -> None:
    """Refuses a query parameter that would be ignored, since a list would then show too much."""
    takes = f"it takes {', '.join(known)}" if known else "it takes none"
    seen: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if name not in known:
            raise invalid(name[:MAX_NAME_LENGTH], f"is not a parameter of this route; {takes}")
        if seen.setdefault(name, value) != value:
            raise invalid(name, "is given twice, with different values")


def api_router(
    tag: str, role: Role = "admin", *, tolerant: bool = False, support_reads: bool = True
) -> APIRouter:
    """Returns a router for admin keys and keys of `role`. Support keys may call its GET routes.

    See SecretKeyCache for `tolerant`.
    """
    options = {"role": role, "tolerant": tolerant, "support_reads": support_reads}
    return APIRouter(
        prefix="/v1",
        tags=[tag],
        route_class=type("KeyedRoute", (_KeyedRoute,), options),
        responses={"default": {"model": Error, "description": "An error"}},
    )


def also_for(*roles: Role) -> Callable[[_Endpoint], _Endpoint]:
    """Opens one route to more roles than its router's. It goes below the route's decorator."""

    def mark(endpoint: _Endpoint) -> _Endpoint:
        vars(endpoint)["other_roles"] = roles
        return endpoint

    return mark


async def _principal(request: Request) -> Principal:
    principal: Principal = request.state.principal
    return principal


Authenticated = Annotated[Principal, Depends(_principal)]
"""A route's parameter of this type is the secret key's bearer."""

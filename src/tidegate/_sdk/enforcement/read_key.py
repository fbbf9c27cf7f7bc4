"""Lets an application's `read_key` find an API key where Tidegate would not look."""

from collections.abc import Awaitable
from inspect import isawaitable

from msgspec.structs import replace

from tidegate._sdk.enforcement.functions import Function, read_text
from tidegate._sdk.enforcement.identity import Identified, Identify
from tidegate._sdk.enforcement.request import AsgiHeaders, Request


def with_read_key(verify: Identify, read_key: object) -> Identify:
    """Returns `verify`, for the key that `read_key` finds. With none, the usual headers count."""
    function = Function("read_key", read_key, read_text)

    def identify(request: Request) -> Identified | Awaitable[Identified]:
        key = function.call(request)
        return later(request, key) if isinstance(key, Awaitable) else verify(_with(request, key))

    async def later(request: Request, key: Awaitable[str | None]) -> Identified:
        found = verify(_with(request, await key))
        return await found if isawaitable(found) else found

    return identify


def _with(request: Request, key: str | None) -> Request:
    """Returns the request as it would be with this key in X-API-Key, and no other credentials."""
    if not key:
        return request
    client = request.headers.get("x-client-id", "").encode("latin-1", errors="replace")
    pairs = [(b"x-api-key", key.encode(errors="replace")), (b"x-client-id", client)]
    return replace(request, headers=AsgiHeaders(pairs))

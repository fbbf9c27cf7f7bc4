"""Rate limits for any ASGI application."""

from collections import deque
from collections.abc import Awaitable
from functools import partial
from typing import Unpack

import msgspec

from tidegate._core.errors import TidegateError
from tidegate._sdk.enforcement.asgi_settling import App, Message, Receive, Send, SettlingExchange
from tidegate._sdk.enforcement.middleware import Enforcement, Options
from tidegate._sdk.enforcement.outcome import Outcome
from tidegate._sdk.enforcement.proxy_fixes import ProxyFixes, keep_additions
from tidegate._sdk.enforcement.request import AsgiHeaders, Request
from tidegate._sdk.enforcement.responses import encoded_limit_headers
from tidegate._sdk.enforcement.routers import Router, layers
from tidegate._sdk.enforcement.throttles import Throttle, enforced, note_enforced

__all__ = ["RateLimitMiddleware"]

_RESPONSE_STARTS = {"http.response.start", "websocket.accept", "websocket.http.response.start"}
_POLICY_VIOLATION = 1008


class RateLimitMiddleware:
    """Enforces a policy on an ASGI application's HTTP requests and WebSocket handshakes.

    The usual options are `gate`, which says where to count, `policy`, and either `identify` or
    `api_keys`, which say who is calling. The others are `read_key`, `exempt_when`, `on_refusal`,
    `trusted_proxies`, `max_json_bytes` and `cors_origins`.

    A handler finds the caller and the verdict in `scope["state"]["tidegate"]`.
    """

    def __init__(self, app: App, **options: Unpack[Options]) -> None:
        self.app = app
        self._enforcement = Enforcement(**options)
        self._router = Router(app)
        self._fixes = ProxyFixes(app, is_asgi=True)
        # FastAPI(root_path=…) puts its own in the scope, after any middleware that wraps it.
        roots = (getattr(layer, "root_path", None) for layer in layers(app))
        self._root_path = next((root for root in roots if root and isinstance(root, str)), "")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, partial(self._send_lifespan, scope, send))
        fixed = await self._fixes.fixed_scope(scope) if self._fixes.known else scope
        request = self._request(fixed)
        declared = self._router.declared(request, scope.get("app")) if Throttle.made else None
        body = _Body(scope, receive)
        outcome = await self._enforcement.decide_async(request, declared, body.exceeds)
        origin = request.headers.origin
        if outcome.refusal is not None:
            return await self._refuse(scope, send, request, outcome)
        if fixed is not scope:
            keep_additions(fixed, scope)
        scope.setdefault("state", {})["tidegate"] = outcome

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] in _RESPONSE_STARTS:
                headers = list(message.get("headers") or ())
                if origin is not None:
                    given = ((k.decode("latin-1"), v.decode("latin-1")) for k, v in headers)
                    self._enforcement.refusals.note_grants(origin, given)
                # A handler that reports on a check of its own keeps the one set of headers.
                for name, _ in headers:
                    if name.lower() == b"x-ratelimit-limit":
                        return send({**message, "headers": headers})
                headers += encoded_limit_headers(outcome, origin)
                message = {**message, "headers": headers}
            return send(message)

        token = note_enforced(declared.throttles if declared else ()) if Throttle.made else None
        try:
            if body.held:
                receive = body.replay
            if outcome.settlement is None:
                await self.app(scope, receive, send_with_headers)
            else:
                refuse = partial(self._refuse, scope, send, request, outcome)
                self._enforcement.leave_custom_answer(request, scope)
                exchange = SettlingExchange(outcome, outcome.settlement, send_with_headers, refuse)
                await exchange.run(self.app, scope, receive)
        finally:
            if token is not None:
                enforced.reset(token)
        if fixed is scope and (client := scope.get("client")) and client[0] != request.peer:
            self._fixes.note_change(request, client[0])
        return None

    async def _refuse(self, scope: Message, send: Send, request: Request, outcome: Outcome) -> None:
        kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
        if scope["type"] == "http" or kind in (scope.get("extensions") or ()):
            enforcement = self._enforcement
            status, headers, body = (
                enforcement.refusals.encoded_answer(outcome, request.headers.origin)
                if enforcement.custom is None
                else await enforcement.custom_answer_async(request, outcome)
            )
            await send({"type": f"{kind}.start", "status": status, "headers": headers})
            await send({"type": f"{kind}.body", "body": body})
        else:  # Such a server can only answer a handshake with 403.
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION})

    async def _send_lifespan(self, scope: Message, send: Send, message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            try:
                self._enforcement.refuse_unfit(self._router.all_declared(scope.get("app")))
            except TidegateError as error:
                message = {"type": "lifespan.startup.failed", "message": str(error)}
        # uvicorn ends by raising its signal again, so no exit handler would report the last usage.
        if message["type"].startswith("lifespan.shutdown."):
            await self._enforcement.shut_down()
        await send(message)

    def _request(self, scope: Message) -> Request:
        path: str = scope["path"]
        if root := self._root_path or scope.get("root_path"):
            root = root.rstrip("/")
            if path == root or path.startswith(f"{root}/"):
                path = path[len(root) :]
        client, headers = scope.get("client"), AsgiHeaders(scope["headers"])
        request = Request(
            scope.get("method", "GET").upper(),
            path if path[:1] == "/" else f"/{path}",
            headers,
            client[0] if client else None,
            scope,
        )
        # FastAPI can be set to parse a body with no Content-Type as JSON, and older releases do.
        if (
            not headers.has_content_type
            and headers.may_have_body(request.method)
            and self._router.may_parse_body(request, scope.get("app"))
        ):
            headers.take_body_as_json()
        return request


class _Body(msgspec.Struct):
    """Measures a body of undeclared length as it arrives, and keeps it for the application."""

    _scope: Message
    _receive: Receive
    held: deque[Message] | None = None

    async def exceeds(self, most_bytes: int) -> bool:
        if self._scope["type"] != "http":
            return False
        # One buffer, since a message for each tiny chunk would take far more than the cap.
        data = bytearray()
        while True:
            message = await self._receive()
            data += message.get("body", b"")
            if len(data) > most_bytes:
                return True
            if not message.get("more_body"):
                break
        gone = message["type"] != "http.request"
        whole: Message = {"type": "http.request", "body": bytes(data), "more_body": gone}
        self.held = deque([whole, message] if gone else [whole])
        return False

    async def replay(self) -> Message:
        return self.held.popleft() if self.held else await self._receive()

"""Rate limits for any WSGI application."""

from collections.abc import Iterable
from functools import partial
from http.client import responses
from io import BytesIO
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from tidegate._sdk.enforcement.middleware import Enforcement, Options
from tidegate._sdk.enforcement.proxy_fixes import ProxyFixes, keep_additions
from tidegate._sdk.enforcement.request import Request, WsgiHeaders
from tidegate._sdk.enforcement.responses import limit_headers
from tidegate._sdk.enforcement.routers import Router
from tidegate._sdk.enforcement.throttles import enforced, note_enforced
from tidegate._sdk.enforcement.wsgi_settling import run_and_settle

__all__ = ["RateLimitMiddleware"]


class RateLimitMiddleware:
    """Enforces a policy on every request to a WSGI application.

    The usual options are `gate`, which says where to count, `policy`, and either `identify` or
    `api_keys`, which say who is calling. The others are `read_key`, `exempt_when`, `on_refusal`,
    `trusted_proxies`, `max_json_bytes` and `cors_origins`.

    A handler finds the caller and the verdict in `environ["tidegate"]`.
    """

    def __init__(self, app: WSGIApplication, **options: Unpack[Options]) -> None:
        self.app = app
        self._enforcement = Enforcement(**options)
        self._router = Router(app)
        self._fixes = ProxyFixes(app)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        fixed = self._fixes.fixed_environ(environ) if self._fixes.known else environ
        request = _request(fixed)
        declared = self._router.declared(request)
        outcome = self._enforcement.decide(request, declared, partial(_body_exceeds, environ))
        origin = environ.get("HTTP_ORIGIN")

        def refuse() -> list[bytes]:
            status, headers, body = self._enforcement.answer(request, outcome)
            start_response(f"{status} {responses.get(status, 'Refused')}", list(headers.items()))
            return [] if request.method == "HEAD" else [body]

        if outcome.refusal is not None:
            return refuse()
        if fixed is not environ:
            keep_additions(fixed, environ)
        environ["tidegate"] = outcome
        if outcome.settlement is not None:
            self._enforcement.leave_custom_answer(request, environ)

        def start_with_headers(
            status: str, headers: list[tuple[str, str]], exc_info: Any = None
        ) -> Any:
            if origin is not None:
                self._enforcement.refusals.note_grants(origin, headers)
            # A handler that reports on a check of its own keeps the one set of headers.
            if "x-ratelimit-limit" not in [name.lower() for name, _ in headers]:
                headers = [*headers, *limit_headers(outcome, origin).items()]
            return start_response(status, headers, *([exc_info] if exc_info else []))

        token = note_enforced(declared.throttles if declared else ())
        try:
            if outcome.settlement is None:
                return self.app(environ, start_with_headers)
            return run_and_settle(self.app, environ, start_with_headers, outcome, refuse)
        finally:
            enforced.reset(token)
            if fixed is environ and environ.get("REMOTE_ADDR") != request.peer:
                self._fixes.note_change(request, environ.get("REMOTE_ADDR"))


def _request(environ: WSGIEnvironment) -> Request:
    path = environ.get("PATH_INFO", "").encode("latin-1").decode(errors="replace")
    return Request(
        environ["REQUEST_METHOD"].upper(),
        path if path[:1] == "/" else f"/{path}",
        WsgiHeaders(environ),
        environ.get("REMOTE_ADDR"),
        environ,
    )


def _body_exceeds(environ: WSGIEnvironment, most_bytes: int) -> bool:
    # Unless the server says that it marks the body's end, reading would block for ever.
    if not environ.get("wsgi.input_terminated"):
        length = environ.get("CONTENT_LENGTH", "")
        return bool(length.isdecimal() and float(length) > most_bytes)
    held = BytesIO()
    while chunk := environ["wsgi.input"].read(min(65_536, most_bytes + 1)):
        held.write(chunk)
        if held.tell() > most_bytes:
            return True
    held.seek(0)
    environ["wsgi.input"] = held
    return False

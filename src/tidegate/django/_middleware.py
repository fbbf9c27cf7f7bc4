"""The entry for Django's MIDDLEWARE setting."""

import sys
from collections.abc import Callable
from functools import cache, partial
from io import BytesIO
from typing import Any, cast

from django.conf import settings
from django.core.exceptions import NON_FIELD_ERRORS, BadRequest, ValidationError
from django.core.handlers.wsgi import WSGIRequest
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.module_loading import import_string

from tidegate._core.errors import TidegateError
from tidegate._sdk.enforcement.custom_refusals import CUSTOM_ANSWER
from tidegate._sdk.enforcement.middleware import Enforcement
from tidegate._sdk.enforcement.outcome import Outcome, ReserveRefused, Settlement
from tidegate._sdk.enforcement.proxy_fixes import ProxyFixes
from tidegate._sdk.enforcement.request import Request, WsgiHeaders
from tidegate._sdk.enforcement.responses import Answer, error_answer, invalid_input, limit_headers
from tidegate._sdk.enforcement.throttles import enforced, note_enforced
from tidegate._sdk.enforcement.wsgi_settling import SettlingBody, settling_stream
from tidegate._sdk.gates import Gate
from tidegate.django._views import all_declared, look_up, parses_body, path_without_format

_EXPOSE = "Access-Control-Expose-Headers"


class RateLimitMiddleware:
    """Enforces a policy on every request. Add it to Django's MIDDLEWARE setting.

    Its options go in a dict, the TIDEGATE setting. There, `gate` may also be a URL, and each
    function a dotted path. A view finds the caller and the verdict in `request.tidegate`.
    """

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponseBase]) -> None:
        self._get_response = get_response
        options = {name.lower(): value for name, value in getattr(settings, "TIDEGATE", {}).items()}
        if isinstance(url := options.get("gate") or "memory://", str):
            options["gate"] = _gate(url)
        for name in ("identify", "read_key", "exempt_when", "on_refusal"):
            if isinstance(options.get(name), str):
                options[name] = import_string(options[name])
        self._enforcement = Enforcement(**options)
        self._enforcement.refuse_unfit(all_declared())
        self._fixes = ProxyFixes()

    def __call__(self, raw: HttpRequest) -> HttpResponseBase:
        path = raw.path_info if raw.path_info[:1] == "/" else f"/{raw.path_info}"
        peer = raw.META.get("REMOTE_ADDR")
        request = Request(raw.method or "GET", path, WsgiHeaders(raw.META), peer, raw)
        request.alias = path_without_format(request)
        if "ninja" in sys.modules and _may_have_body(raw) and parses_body(request):
            request.headers.take_body_as_json()
        declared = look_up(request)
        outcome = self._enforcement.decide(request, declared, partial(_body_exceeds, raw))
        origin = raw.META.get("HTTP_ORIGIN")
        if outcome.refusal is not None:
            return _response(self._enforcement.answer(request, outcome))
        raw.tidegate = raw.META["tidegate"] = outcome  # type: ignore[attr-defined]
        if outcome.settlement is not None:
            self._enforcement.leave_custom_answer(request, raw.META)

        token = note_enforced(declared.throttles if declared else ())
        try:
            response = (
                self._get_response(raw)
                if outcome.settlement is None
                else self._settled(raw, outcome, outcome.settlement)
            )
        finally:
            enforced.reset(token)
        if raw.META.get("REMOTE_ADDR") != peer:
            self._fixes.note_change(request, raw.META.get("REMOTE_ADDR"))
        if origin is not None:
            self._enforcement.refusals.note_grants(origin, response.items())
        if "X-RateLimit-Limit" not in response:
            for name, value in limit_headers(outcome, origin).items():
                joins = name == _EXPOSE and name in response
                response[name] = f"{response[name]}, {value}" if joins else value
        return response

    def _settled(
        self, raw: HttpRequest, outcome: Outcome, settlement: Settlement
    ) -> HttpResponseBase:
        """Returns the view's response, and ends the reservations when that response ends."""
        settlement.always_blocks = isinstance(raw, WSGIRequest)
        body = SettlingBody(outcome, settlement)
        try:
            response: Any = self._get_response(raw)
        except BaseException as error:
            body.note_failure(error)
            raise
        if settlement.refused is not None and settlement.hides_refusal(response.status_code):
            response = self._refuse(raw, settlement.refused)
        settlement.status = response.status_code
        if not response.streaming:
            settlement.end(outcome)
            return cast(HttpResponseBase, response)
        # Outer middleware may drop this response unclosed, but Django always closes the request.
        raw.close = partial(_close_each, body.close, raw.close)  # type: ignore[method-assign]
        if response.is_async:
            response.streaming_content = settling_stream(response._iterator, outcome, settlement)
        else:
            body.chunks, body.has_started = response.streaming_content, True
            body.expect_length(response.get("Content-Length", ""))
            response.streaming_content = body
        return cast(HttpResponseBase, response)

    def _refuse(self, raw: HttpRequest, error: ReserveRefused) -> HttpResponse:
        usual = self._enforcement.refusals.answer_error(error, raw.META.get("HTTP_ORIGIN"))
        custom = raw.META.get(CUSTOM_ANSWER)
        return _response(usual if custom is None else custom(error, usual))

    def process_exception(self, _: HttpRequest, error: Exception) -> HttpResponse | None:
        """Answers a view's ValidationError, BadRequest or TidegateError in Tidegate's format."""
        if isinstance(error, ReserveRefused):
            return self._refuse(_, error)  # Release 0.1 gave the request this name.
        if isinstance(error, ValidationError):
            fields = error.message_dict if hasattr(error, "error_dict") else {}
            error = invalid_input(
                (() if name == NON_FIELD_ERRORS else [name], message)
                for name, messages in (fields or {NON_FIELD_ERRORS: error.messages}).items()
                for message in messages
            )
        elif isinstance(error, BadRequest):
            error = invalid_input([((), str(error) or "is not valid")])
        return _response(error_answer(error)) if isinstance(error, TidegateError) else None


@cache
def _gate(url: str) -> Gate:
    """Returns the process's one gate, since Django makes its middleware anew for each handler."""
    return Gate(url)


@receiver(setting_changed)
def _forget_gates(setting: str, **_: object) -> None:
    """Gives a test that overrides these settings new counters."""
    if setting in ("TIDEGATE", "MIDDLEWARE"):
        _gate.cache_clear()


def _close_each(first: Callable[[], None], second: Callable[[], None]) -> None:
    try:
        first()
    finally:
        second()


def _may_have_body(request: HttpRequest) -> bool:
    return request.method != "GET" or bool(request.META.get("CONTENT_LENGTH"))


def _response(answer: Answer) -> HttpResponse:
    return HttpResponse(answer.body, status=answer.status, headers=answer.headers)


def _body_exceeds(request: Any, most_bytes: int) -> bool:
    # `request.body` would read it all first, and `request.read` would use it up.
    if hasattr(request, "_body"):
        return len(request.body) > most_bytes
    data = request._stream.read(most_bytes + 1)
    request._stream.close()  # Under ASGI it is a file, and Django 4.2 closes only `_stream`.
    request._stream = BytesIO(data)
    return len(data) > most_bytes

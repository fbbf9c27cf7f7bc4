"""Lets an application's `on_refusal` answer a refused request in its own way."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from inspect import iscoroutine
from typing import Any

import msgspec

from tidegate._core.errors import TidegateError
from tidegate._core.refusals import refusal
from tidegate._sdk.enforcement.functions import Function, WrongResult, wrong_type
from tidegate._sdk.enforcement.outcome import Denial, Outcome, ReserveRefused
from tidegate._sdk.enforcement.request import Request
from tidegate._sdk.enforcement.responses import Answer

CUSTOM_ANSWER = "tidegate.on_refusal"
"""Where a scope or an environ holds the request's `CustomAnswer`, if there is an `on_refusal`."""

CustomAnswer = Callable[[TidegateError, Answer], Answer]

_is_header_name = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+").fullmatch
_is_header_value = re.compile(r"[\t\x20-\x7e\xa0-\xff]*").fullmatch
_FRAMING = ("content-length", "transfer-encoding")
_WITHOUT_BODY = (204, 304)


class CustomRefusals:
    """If the function fails, that is logged, and the request gets the `usual` answer."""

    def __init__(self, on_refusal: object) -> None:
        self._function = Function("on_refusal", on_refusal, _read_answer, ("request", "error"))

    def answer(self, request: Request, error: TidegateError, usual: Answer) -> Answer:
        own: Any = None
        with suppress(TidegateError):
            found = self._function.call(request, error)
            own = asyncio.run(found) if iscoroutine(found) else found
        return _merged(own, usual, error)

    async def answer_async(self, request: Request, error: TidegateError, usual: Answer) -> Answer:
        own: Any = None
        with suppress(TidegateError):
            found = self._function.call(request, error)
            own = await found if isinstance(found, Coroutine) else found
        return _merged(own, usual, error)


def error_of(outcome: Outcome) -> TidegateError:
    """Returns the error that a refused request stands for."""
    error = outcome.refusal
    if isinstance(error, Denial):
        assert outcome.result is not None
        return refusal(outcome.result, error.scope)
    assert error is not None
    return error


def _merged(own: Answer | None, usual: Answer, error: TidegateError) -> Answer:
    """Keeps the usual headers, such as Retry-After, wherever the application gives no other."""
    if own is None:
        return usual
    if isinstance(error, ReserveRefused):
        error.status = own.status  # The request is free only if its response has this status.
    given = {name.lower() for name in own.headers}
    kept = {name: value for name, value in usual.headers.items() if name.lower() not in given}
    return Answer(own.status, kept | own.headers, own.body)


def _read_answer(value: object) -> Answer | None:
    if value is None:
        return None
    if not isinstance(value, tuple | list) or len(value) != 3:
        raise wrong_type(value, "(status, headers, body) or None")
    status, given_headers, given_body = value
    if not isinstance(status, int) or not 200 <= status <= 599:
        raise WrongResult("must return a status from 200 to 599 first")
    body, content_type = _read_body(given_body)
    if body and status in _WITHOUT_BODY:
        raise WrongResult(f"must return no body with the status {status:d}")
    headers = _read_headers(given_headers)
    if "content-type" not in map(str.lower, headers):
        headers["Content-Type"] = content_type
    return Answer(int(status), headers | {"Content-Length": str(len(body))}, body)


def _read_body(body: object) -> tuple[bytes, str]:
    if isinstance(body, dict | list):
        try:
            return msgspec.json.encode(body), "application/json"
        except (TypeError, ValueError) as problem:
            raise WrongResult(f"returned a body that can't be sent as JSON: {problem}") from None
    if body is not None and not isinstance(body, str | bytes):
        raise wrong_type(body, "a body that is bytes, a string, a dict or a list")
    data = body.encode(errors="replace") if isinstance(body, str) else body or b""
    return data, "text/plain; charset=utf-8"


def _read_headers(given: Any) -> dict[str, str]:
    try:
        pairs = dict(given or {})
    except (TypeError, ValueError):
        raise wrong_type(given, "headers that are a dict or a list of pairs") from None
    headers = {}
    for name, value in pairs.items():
        text = str(value) if type(value) is int else value
        is_text = isinstance(name, str) and isinstance(text, str)
        if not (is_text and _is_header_name(name) and _is_header_value(text)):
            raise WrongResult(f"returned the header {name!r:.60}, which HTTP can't carry")
        if name.lower() not in _FRAMING:
            headers[name] = text.strip()
    return headers

"""Answers every failure as `{code, message, details}`, the framework's own included."""

from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match, Route

from tidegate._core.errors import TidegateError, envelope
from tidegate._server.web.fields import field_errors

_FRAMEWORK_CODES = {400: "VALIDATION_FAILED", 404: "NOT_FOUND", 405: "METHOD_NOT_ALLOWED"}


class Error(BaseModel):
    code: str
    message: str
    details: dict[str, Any]


def install_error_handlers(app: FastAPI) -> None:
    for kind in (TidegateError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)


async def _handle(request: Request, error: Exception) -> Response:
    coded = _coded(error)
    body = msgspec.json.encode(envelope(coded))
    response = Response(body, coded.status, coded.headers, "application/json")
    if coded.code == "METHOD_NOT_ALLOWED" and (methods := _other_methods(request)):
        response.headers["Allow"] = ", ".join(sorted(methods))
    return response


def _other_methods(request: Request) -> set[str]:
    """Returns every method that the path takes. Starlette names only its first route's."""
    return {
        method
        for route in request.app.routes
        if isinstance(route, Route) and route.matches(request.scope)[0] is Match.PARTIAL
        for method in route.methods or ()
    }


def _coded(error: Exception) -> TidegateError:
    match error:
        case TidegateError():
            return error
        case RequestValidationError() if any(each["loc"][0] == "path" for each in error.errors()):
            return TidegateError("NOT_FOUND")  # A malformed id names nothing.
        case RequestValidationError():
            # Each place starts with "body", "query" or "path".
            return field_errors(each | {"loc": each["loc"][1:]} for each in error.errors())
        case HTTPException() if error.status_code in _FRAMEWORK_CODES:
            return TidegateError(_FRAMEWORK_CODES[error.status_code], headers=error.headers)
        case ClientDisconnect():
            return TidegateError("REQUEST_TIMED_OUT")
    # uvicorn logs the exception, and then drops the connection.
    return TidegateError("INTERNAL", headers={"Connection": "close"})

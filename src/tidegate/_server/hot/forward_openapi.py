"""Describes forward-auth in the OpenAPI document, which lists only FastAPI's routes."""

from typing import Any

from fastapi import Response
from fastapi.routing import APIRoute

from tidegate._server.web.errors import Error

_DESCRIPTION = """A proxy asks whether a request may pass, and the request is charged.

Any method works. A sub-path is taken as the client's path, and the call's method as the client's.
"""
_SECRET = "X-Tidegate-Secret"
_SENT = {
    _SECRET: "An admin or runtime secret key.",
    "X-API-Key": "The client's API key. `Authorization: Bearer` also works.",
    "X-Client-Id": "The client that a partner key acts for.",
    "X-Forwarded-Method": "The client's method.",
    "X-Forwarded-Uri": "The client's path, as it was written.",
    "X-Forwarded-For": "The client's address. Read only from TIDEGATE_TRUSTED_PROXIES.",
    "X-Forwarded-Content-Length": "Holds a JSON body to 5 MB.",
    "X-Tidegate-Refusal": "`headers` makes a refusal a 403, with X-Tidegate-Status and -Body.",
}
_ANSWERED = (
    "X-Tenant-Id",
    "X-Key-Id",
    "X-Client-Id",
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
)


def described_route(prefix: str, env: str) -> APIRoute:
    """Returns a route that is only documented. It must follow the one that serves the path."""
    return APIRoute(
        f"{prefix}/{{project_id}}",
        lambda: None,
        name=f"forward_auth_{env}",
        summary=f"Forward-auth for {env} keys",
        description=_DESCRIPTION,
        tags=["Forward-auth"],
        response_class=Response,
        response_description="The request may pass.",
        responses={
            200: {"headers": {name: {"schema": {"type": "string"}} for name in _ANSWERED}},
            "default": {"model": Error, "description": "The refusal to send to the client"},
        },
        openapi_extra={
            "security": [],  # Authorization is the client's here.
            "parameters": [
                _parameter("project_id", "path", "The project's id."),
                *(_parameter(name, "header", meaning) for name, meaning in _SENT.items()),
            ],
        },
    )


def _parameter(name: str, place: str, meaning: str) -> dict[str, Any]:
    required = place == "path" or name == _SECRET
    return {
        "name": name,
        "in": place,
        "required": required,
        "description": meaning,
        "schema": {"type": "string"},
    }

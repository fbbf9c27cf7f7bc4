"""Renders the portal's pages with the console's templates, in words for a vendor's customer."""

from typing import Any

from fastapi import Response
from jinja2 import ChoiceLoader, PackageLoader

from tidegate._core.errors import TidegateError
from tidegate._server.console import rendering as console
from tidegate._server.outbound.guard import NOT_IN_ALLOW
from tidegate._server.portal.links import Grant

ROOT = "/portal"

assert console.templates.loader is not None
templates = console.templates.overlay(
    loader=ChoiceLoader([PackageLoader(__package__), console.templates.loader])
)
templates.globals = console.templates.globals | {"root": ROOT, "site_name": "Your account"}
# The error of a stored attempt may name one of the server's settings.
templates.filters = console.templates.filters | {"failure": lambda t: t.replace(NOT_IN_ALLOW, "")}

_TRY_AGAIN = "The service is having trouble. Try again in a moment."


def render(template: str, status: int, grant: Grant | None, /, **values: Any) -> Response:
    """Renders a page that stands alone. It bears the vendor's name, if the grant is known."""
    named = {"site_name": grant.project.name} if grant else {}
    page = templates.get_template(f"portal/{template}")
    return console.render(page, status, grant=grant, **named, **values)


def for_customers(error: TidegateError) -> TidegateError:
    """Rewords an error that speaks to the vendor: of tenants, settings, logs or its workspace."""
    code, details = error.code, dict(error.details)
    match code:
        case "API_KEY_LIMIT_REACHED":
            most = console.counted(details["limit"], "active key")
            message = f"Your plan allows {most}, live and test together. Revoke one to make room."
        case "WEBHOOK_LIMIT_REACHED":
            most = console.counted(details["limit"], "webhook")
            message = f"Your plan allows {most}, live and test together. Delete one to make room."
        case "URL_NOT_ALLOWED":
            message = error.message.replace(NOT_IN_ALLOW, "")
            details["fieldErrors"] = {"url": [message]}
        case "RATE_LIMITED":
            wait = console.duration(details.pop("retryAfterSeconds") * 1000)
            what = "made too many requests here"
            if details["scope"] != "portal":
                what = "started as many runs as your plan allows"
            message = f"You have {what}. Try again in {wait}."
        case "STORAGE_LIMIT_REACHED":
            message = "Your account has stored as much as it may. Try again later."
        case "NOT_FOUND":
            message = "That doesn't exist in your account. It may have been deleted."
        case _ if error.status >= 500:
            message = _TRY_AGAIN
        case _:
            return error
    return TidegateError(code, message, details, headers=error.headers)

"""Lists every error code, with its HTTP status and its meaning, and builds the usual errors."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ErrorKind(NamedTuple):
    status: int
    meaning: str


CATALOGUE: Mapping[str, ErrorKind] = {
    "VALIDATION_FAILED": ErrorKind(400, "The input is not valid."),
    "COST_EXCEEDS_LIMIT": ErrorKind(400, "The request costs more than a limit can ever admit."),
    "CLIENT_REQUIRED": ErrorKind(400, "A partner key must name its client in X-Client-Id."),
    "URL_NOT_ALLOWED": ErrorKind(400, "The URL is not a public http or https address."),
    "DOCUMENT_NOT_DOCX": ErrorKind(400, "The file is not a .docx document."),
    "PO_DOCUMENT_NOT_PDF": ErrorKind(400, "The file is not a PDF."),
    "PO_DOCUMENT_INFECTED": ErrorKind(400, "The virus scanner found something in the file."),
    "PATTERN_REFUSED": ErrorKind(400, "The pattern is invalid, too slow or too long."),
    "UNAUTHENTICATED": ErrorKind(401, "Send a valid secret key as 'Authorization: Bearer krsk_…'."),
    "API_KEY_MISSING": ErrorKind(401, "The request has no API key."),
    "API_KEY_INVALID": ErrorKind(401, "The API key is not valid here."),
    "API_KEY_EXPIRED": ErrorKind(401, "The API key has expired."),
    "API_KEY_REVOKED": ErrorKind(401, "The API key has been revoked."),
    "FORBIDDEN": ErrorKind(403, "This key's role does not allow that."),
    "PERMISSION_DENIED": ErrorKind(403, "The caller lacks a permission that the route requires."),
    "CLIENT_NOT_ALLOWED": ErrorKind(403, "The partner key may not act for that client."),
    "TENANT_DISABLED": ErrorKind(403, "The account is disabled."),
    "NOT_FOUND": ErrorKind(404, "There is no such route or resource."),
    "METHOD_NOT_ALLOWED": ErrorKind(405, "The route does not take that method."),
    "REQUEST_TIMED_OUT": ErrorKind(408, "The request did not arrive in time."),
    "CONFLICT": ErrorKind(409, "The change conflicts with what is stored."),
    "API_KEY_LIMIT_REACHED": ErrorKind(409, "The tenant has as many active keys as it may."),
    "WEBHOOK_LIMIT_REACHED": ErrorKind(409, "The tenant has as many webhooks as it may."),
    "STORAGE_LIMIT_REACHED": ErrorKind(409, "The tenant has stored as many bytes as it may."),
    "REQUEST_BODY_TOO_LARGE": ErrorKind(413, "The request's body is too large."),
    "DOCUMENT_UNCOMPRESSED_TOO_LARGE": ErrorKind(413, "The document expands to too much."),
    "RATE_LIMITED": ErrorKind(429, "Too many requests. Try again after Retry-After seconds."),
    "QUOTA_EXCEEDED": ErrorKind(429, "The quota for this billing period is used up."),
    "REQUEST_HEADERS_TOO_LARGE": ErrorKind(431, "The request's headers are too large."),
    "INTERNAL": ErrorKind(500, "Something went wrong in Tidegate. Its log has the cause."),
    "EXTRA_MISSING": ErrorKind(500, "The feature needs an extra that is not installed."),
    "WORKFLOW_UNREACHABLE": ErrorKind(502, "The workflow's target could not be reached."),
    "LIMITER_UNAVAILABLE": ErrorKind(503, "The rate limiter is unavailable."),
    "DATABASE_UNAVAILABLE": ErrorKind(503, "The database is unavailable."),
    "PO_DOCUMENT_SCAN_UNAVAILABLE": ErrorKind(503, "The file could not be scanned."),
    "SERVER_BUSY": ErrorKind(503, "The server has no room for the request. Try again shortly."),
    "GUARDS_BUSY": ErrorKind(503, "Too many guard checks are running. Try again shortly."),
    "WORKFLOW_TIMED_OUT": ErrorKind(504, "The workflow's target did not answer in time."),
}

MAX_FIELD_ERRORS = 100


class TidegateError(Exception):
    """Any error that Tidegate raises.

    `code`, such as `VALIDATION_FAILED`, is stable, so test that. `message` is for people, and may
    change. `details` holds facts about the cause. `status` and `headers` are those of the HTTP
    response that the error becomes.
    """

    def __init__(
        self,
        code: str,
        message: str | None = None,
        details: Mapping[str, Any] | None = None,
        *,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        # A newer server may send a code that this release doesn't know.
        kind = CATALOGUE.get(code, CATALOGUE["INTERNAL"])
        self.code = code
        self.status = kind.status
        self.message = message or kind.meaning
        self.details = dict(details or {})
        self.headers = dict(headers or {})
        super().__init__(code, self.message)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def envelope(error: TidegateError) -> dict[str, Any]:
    return {"code": error.code, "message": error.message, "details": error.details}


def invalid_fields(problems: Mapping[str, list[str]]) -> TidegateError:
    """Builds a VALIDATION_FAILED error from problems by place, such as `limits.0.window_ms`."""
    shown = dict(list(problems.items())[:MAX_FIELD_ERRORS])
    message = "; ".join(f"{place}: {texts[0]}" for place, texts in list(shown.items())[:3])
    if len(problems) > 3:
        message += f"; and {len(problems) - 3} more"
    if len(problems) > len(shown):
        message += f" (the first {len(shown)} are listed)"
    return TidegateError("VALIDATION_FAILED", message, {"fieldErrors": shown})


def invalid(place: str, problem: str) -> TidegateError:
    return invalid_fields({place: [problem]})


def extra_missing(feature: str, extra: str) -> TidegateError:
    return TidegateError(
        "EXTRA_MISSING",
        f"{feature} needs the '{extra}' extra, tidegate[{extra}]. "
        f"In a checkout of Tidegate, run: pip install '.[{extra}]'",
        {"extra": extra},
    )

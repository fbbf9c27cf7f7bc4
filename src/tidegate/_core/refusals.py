"""Builds the errors with which Tidegate itself refuses a request."""

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError
from tidegate._core.headers import result_headers
from tidegate._core.operations import NEVER, CompiledLimit, Result
from tidegate._core.periods import time_text


def refusal(result: Result, scope: str | None = None, message: str | None = None) -> TidegateError:
    """Returns the 429, 400 or 503 for a denial.

    `scope` defaults to that of the refusing limit, and `message` replaces the usual one of a 429.
    """
    headline = result.headline()
    if headline is None:
        return TidegateError("LIMITER_UNAVAILABLE")
    limit, headers = headline.limit, result_headers(result)
    scope = scope or limit.source.scope
    if limit.quota is not None:
        return _quota_exceeded(result, limit, headers)
    if headline.retry_after_ms is not None:
        error = rate_limited(scope, headline.reset_after_seconds, message)
        error.headers = headers | error.headers
        return error
    most = f"{limit.capacity:,} {limit.unit or 'units'}"
    return TidegateError(
        "COST_EXCEEDS_LIMIT",
        f"The request costs more than the {most} that {limit.source.id} can ever admit.",
        {"scope": scope, "limit": limit.capacity},
        headers=headers,
    )


def _quota_exceeded(result: Result, quota: CompiledLimit, headers: dict[str, str]) -> TidegateError:
    index = result.operation.limits.counted.index(quota)
    resets_at = time_text(result.readings[index].reset_at_ms)
    what = f"The quota of {quota.size:,} {quota.unit or 'requests'} a {quota.period}"
    if result.waits[index] == NEVER:
        message = f"{what} can't cover this request, and waiting will not help."
    else:
        message = f"{what} has too little left for this request. It resets at {resets_at}."
    details = {"scope": "tenant", "unit": quota.unit, "resetsAt": resets_at}
    return TidegateError("QUOTA_EXCEEDED", message, details, headers=headers)


def rate_limited(scope: str, seconds: int, message: str | None = None) -> TidegateError:
    """Returns a 429 that lacks only the headers of its limits."""
    return TidegateError(
        "RATE_LIMITED",
        message or f"Too many requests. Try again in {seconds} s.",
        {"scope": scope, "retryAfterSeconds": seconds},
        headers={"Retry-After": str(seconds)},
    )


def body_too_large(most_bytes: int) -> TidegateError:
    size = f"{most_bytes:,} bytes" if most_bytes % MB else f"{most_bytes // MB} MB"
    message = f"The request's body is larger than {size}."
    return TidegateError("REQUEST_BODY_TOO_LARGE", message, {"maxBytes": most_bytes})

"""The error that a denied verdict becomes, where Tidegate itself refuses a request."""

from tidegate._core.bounds import MB
from tidegate._core.errors import TidegateError
from tidegate._core.verdict import Verdict


def rate_limited(verdict: Verdict, scope: str, message: str | None = None) -> TidegateError:
    """The 429 for a verdict that has a wait."""
    assert verdict.retry_after_ms is not None
    seconds = (verdict.retry_after_ms + 999) // 1000
    return TidegateError(
        "RATE_LIMITED",
        message or f"Too many requests. Try again in {seconds} s.",
        {"scope": scope, "retryAfterSeconds": seconds},
        headers=verdict.headers | {"Retry-After": str(seconds)},
    )


def refusal(verdict: Verdict, scope: str | None = None) -> TidegateError:
    """The 429, 400 or 503 for any denial. `scope` defaults to that of the refusing limit."""
    denied_by = verdict.denied_by
    if denied_by is None:
        return TidegateError("LIMITER_UNAVAILABLE")
    state = next(state for state in verdict.limits if state.id == denied_by)
    if verdict.retry_after_ms is not None:
        return rate_limited(verdict, scope or state.scope)
    return TidegateError(
        "COST_EXCEEDS_LIMIT",
        f"The request costs more than the {state.limit:,} units that {denied_by} can ever admit.",
        {"scope": scope or state.scope, "limit": state.limit},
        headers=verdict.headers,
    )


def body_too_large(most_bytes: int) -> TidegateError:
    size = f"{most_bytes:,} bytes" if most_bytes % MB else f"{most_bytes // MB} MB"
    message = f"The request's body is larger than {size}."
    return TidegateError("REQUEST_BODY_TOO_LARGE", message, {"maxBytes": most_bytes})

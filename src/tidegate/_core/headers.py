"""The response headers that describe a verdict."""

from functools import lru_cache

from tidegate._core.terms import Rule, Terms


def limit_headers(
    terms: Terms, rule: Rule, *, remaining: int, now_ms: int, until_ms: int, retry: bool
) -> dict[str, str]:
    """Headers for `rule`, whose Reset is `until_ms` from now. Seconds round up."""
    seconds = (until_ms + 999) // 1000
    headers = header_fields(terms, rule, remaining, (now_ms + until_ms + 999) // 1000, seconds)
    if retry:
        headers["Retry-After"] = f"{seconds}"
    return headers


def header_fields(
    terms: Terms, rule: Rule, remaining: int | str, reset_at: int | str, seconds: int | str
) -> dict[str, str]:
    """The one place that spells the fields. A template passes placeholders for the numbers."""
    return {
        "X-RateLimit-Limit": f"{rule.limit}",
        "X-RateLimit-Remaining": f"{remaining}",
        "X-RateLimit-Reset": f"{reset_at}",
        # Draft 10 of the IETF RateLimit fields. Limit ids need no escaping inside quotes.
        "RateLimit-Policy": _policy_field(terms),
        "RateLimit": f'"{rule.id}";r={remaining};t={seconds}',
    }


@lru_cache(maxsize=1024)
def _policy_field(terms: Terms) -> str:
    return ", ".join(f'"{r.id}";q={r.limit};w={(r.window_ms + 999) // 1000}' for r in terms.rules)

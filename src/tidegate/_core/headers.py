"""Writes the response headers that describe a result. Only this module spells their fields."""

from functools import lru_cache

from tidegate._core.operations import CompiledLimit, Headline, LimitSet, Result


def result_headers(result: Result) -> dict[str, str]:
    """Returns the headers for the result's headline limit, or none if it has no such limit."""
    headline = result.headline()
    if headline is None:
        return {}
    limits = result.operation.limits
    periods = result.period_lengths() if limits.with_periods else ()
    headers = _fields(limits, periods, headline.limit, *template_numbers(headline))
    if headline.retry_after_ms is not None and result.operation.kind != "peek":
        headers["Retry-After"] = f"{headline.reset_after_seconds}"
    return headers


def header_template(
    limits: LimitSet, periods: tuple[int, ...], headline: CompiledLimit
) -> dict[str, str]:
    """Returns the headers, less Retry-After, with a `%d` for each of `template_numbers`.

    No id holds a percent sign, so hot paths can encode this once and fill it in for each result.
    The ASGI middleware relies on their order. `periods` comes from `Result.period_lengths`.
    """
    return _fields(limits, periods, headline, "%d", "%d", "%d", "%d")


def template_numbers(headline: Headline) -> tuple[int, int, int, int]:
    remaining = headline.remaining
    return remaining, headline.reset_at_seconds, remaining, headline.reset_after_seconds


def _fields(
    limits: LimitSet,
    periods: tuple[int, ...],
    headline: CompiledLimit,
    remaining: int | str,
    reset_at: int | str,
    remaining_again: int | str,
    reset_after: int | str,
) -> dict[str, str]:
    return {
        "X-RateLimit-Limit": f"{headline.capacity}",
        "X-RateLimit-Remaining": f"{remaining}",
        "X-RateLimit-Reset": f"{reset_at}",
        # These two follow draft 10 of the IETF RateLimit fields. An id needs no escaping in quotes.
        "RateLimit-Policy": _policy_field(limits, periods),
        "RateLimit": f'"{headline.source.id}";r={remaining_again};t={reset_after}',
    }


@lru_cache(maxsize=1024)
def _policy_field(limits: LimitSet, periods: tuple[int, ...]) -> str:
    lengths = dict(zip(limits.with_periods, periods, strict=True))
    return ", ".join(_policy_item(limits.counted[n], lengths.get(n)) for n in limits.enforced)


def _policy_item(limit: CompiledLimit, period_ms: int | None) -> str:
    if limit.has_slots:
        return f'"{limit.source.id}";q={limit.size};qu="concurrent-requests"'
    item = f'"{limit.source.id}";q={limit.size};w={((period_ms or limit.window_ms) + 999) // 1000}'
    return item if limit.unit is None else f'{item};tidegate-unit="{limit.unit}"'

"""Presents a store's result to users, in Python and as the fields of the HTTP API."""

from typing import Any

import msgspec
from msgspec.structs import replace

from tidegate._core.errors import TidegateError
from tidegate._core.headers import result_headers
from tidegate._core.limits import Scope
from tidegate._core.operations import Result
from tidegate._core.refusals import refusal


class LimitState(
    msgspec.Struct, frozen=True, gc=False, omit_defaults=True, repr_omit_defaults=True
):
    """One limit as it stands after a check. A bucket's `remaining` is out of its `burst`.

    A calendar limit's `window_ms` is the length of the running period. A quota's `remaining`
    includes the tenant's credits.
    """

    id: str
    scope: Scope
    limit: int
    window_ms: int
    allowed: bool
    remaining: int
    reset_after_ms: int
    burst: int | None = None
    unit: str | None = None
    shadow: bool = False


class Verdict(msgspec.Struct, frozen=True, gc=False):
    """Says whether a check passed, and why. It is truthy when allowed.

    `metered` is false when the counter store did not count it. Waits count from `now_ms`, the
    store's clock at the decision.
    """

    allowed: bool
    metered: bool
    now_ms: int
    # Most callers read only `allowed`, so the rest is derived on demand.
    _result: Result

    def __bool__(self) -> bool:
        return self.allowed

    def __reduce__(self) -> tuple[object, ...]:
        result = self._result
        operation = replace(result.operation, amounts=dict(result.operation.amounts))
        return verdict_of, (replace(result, operation=operation, _headline=None),)

    def __repr__(self) -> str:
        fields: tuple[str, ...] = (
            "allowed",
            "metered",
            "denied_by",
            "retry_after_ms",
            "limits",
            "skipped",
        )
        fields += ("shadow_denied_by",) if self.shadow_denied_by else ()
        return f"Verdict({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"

    @property
    def denied_by(self) -> str | None:
        """The id of the refusing limit with the longest wait."""
        return self._result.denied_by

    @property
    def shadow_denied_by(self) -> list[str]:
        """The ids of the shadow limits that would have refused, had they been enforced."""
        return list(self._result.shadow_denied_by)

    @property
    def retry_after_ms(self) -> int | None:
        """When the same check would pass. None if it did, or if waiting cannot help."""
        headline = None if self.allowed else self._result.headline()
        return None if headline is None else headline.retry_after_ms

    @property
    def limits(self) -> list[LimitState]:
        """The counted limits, in the order given."""
        result = self._result
        counted, waits = result.operation.limits.counted, result.waits
        periods = dict(
            zip(result.operation.limits.with_periods, result.period_lengths(), strict=False)
        )
        return [
            LimitState(
                limit.source.id,
                limit.source.scope,
                limit.size,
                periods.get(index, limit.window_ms),
                not (waits and waits[index]),
                limit.capacity - reading.used if reading.used < limit.capacity else 0,
                reading.reset_at_ms - result.now_ms,
                limit.source.burst,
                limit.unit,
                limit.shadow,
            )
            for index, (limit, reading) in enumerate(zip(counted, result.readings, strict=False))
        ]

    @property
    def skipped(self) -> list[str]:
        """The ids of limits that were not counted because their subject or amount is missing."""
        return list(self._result.operation.limits.skipped)

    @property
    def headers(self) -> dict[str, str]:
        """Response headers for the refusing limit, or else the one with fewest requests left."""
        return result_headers(self._result)


def verdict_of(result: Result) -> Verdict:
    return Verdict(result.allowed, result.metered, result.now_ms, result)


def refusal_for(verdict: Verdict, scope: str) -> TidegateError:
    """Returns the error that a denied verdict becomes."""
    return refusal(verdict._result, scope)


def verdict_fields(verdict: Verdict, *, with_headers: bool = True) -> dict[str, Any]:
    """Returns the verdict as the HTTP API shows it, ready for msgspec to encode."""
    fields: dict[str, Any] = {
        "allowed": verdict.allowed,
        "metered": verdict.metered,
        "now_ms": verdict.now_ms,
        "denied_by": verdict.denied_by,
        "shadow_denied_by": verdict.shadow_denied_by,
        "retry_after_ms": verdict.retry_after_ms,
        "limits": verdict.limits,
        "skipped": verdict.skipped,
    }
    if with_headers:
        fields["headers"] = verdict.headers
    return fields

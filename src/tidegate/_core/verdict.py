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
    """One limit as it stands after a check."""

    id: str
    """The limit's id."""
    scope: Scope
    """Whom it is counted for: each `key`, or each `tenant`."""
    limit: int
    """The limit's size."""
    window_ms: int
    """The window's length. For a calendar limit, it is that of the running period."""
    allowed: bool
    """Whether this limit had room. Another limit may still have refused the check."""
    remaining: int
    """What is left. A bucket's is out of its `burst`, and a quota's includes credits."""
    reset_after_ms: int
    """How long until all of the limit is back, if nothing more is spent."""
    burst: int | None = None
    """The most that a bucket holds. It is None for other algorithms."""
    unit: str | None = None
    """What the limit counts, such as `tokens`. It is None for requests."""
    shadow: bool = False
    """Whether the limit only reports, and never refuses."""


class Verdict(msgspec.Struct, frozen=True, gc=False):
    """Says whether a check passed, and why. It is truthy when allowed."""

    allowed: bool
    """Whether the call may go ahead."""
    metered: bool
    """Whether the counter store counted the check. If not, the gate's `on_failure` decided it."""
    now_ms: int
    """The store's clock at the decision, in Unix milliseconds. Waits count from it."""
    # Most callers read only `allowed`, so the rest is derived on demand.
    _result: Result

    def __bool__(self) -> bool:
        return self.allowed

    def __reduce__(self) -> tuple[object, ...]:
        result = self._result
        operation = replace(result.operation, amounts=dict(result.operation.amounts))
        return verdict_of, (replace(result, operation=operation, _refusing=None),)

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
        """How long until the same check would pass. It is None if it did, or if no wait helps."""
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
        """The headers to send, for the refusing limit or else the one with fewest requests left."""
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

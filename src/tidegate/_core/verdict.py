"""The answer to a check."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tidegate._core.headers import limit_headers
from tidegate._core.limits import Scope
from tidegate._core.terms import Terms
from tidegate._core.windows import NEVER


class LimitState(msgspec.Struct, frozen=True, gc=False):
    """One limit, after the check."""

    id: str
    scope: Scope
    limit: int
    window_ms: int
    allowed: bool
    remaining: int
    reset_after_ms: int


class Verdict(msgspec.Struct, frozen=True, gc=False):
    """Whether a check passed, and why. It is truthy when allowed.

    `metered` is false when the counter store did not count it. Waits count from `now_ms`, the
    store's clock at the decision.
    """

    allowed: bool
    metered: bool
    now_ms: int
    # Most callers read only `allowed`, so the rest is derived on demand. Each rule has a reading
    # that starts with (units in use, last expiry); in a denial the wait follows.
    _terms: Terms
    _readings: Sequence[tuple[Any, ...]]

    def __bool__(self) -> bool:
        return self.allowed

    def __repr__(self) -> str:
        fields = ("allowed", "metered", "denied_by", "retry_after_ms", "limits", "skipped")
        return f"Verdict({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"

    @property
    def denied_by(self) -> str | None:
        """The id of the refusing limit with the longest wait."""
        index = self._refusing()
        return None if index is None else self._terms.rules[index].id

    @property
    def retry_after_ms(self) -> int | None:
        """When the same check would pass. None if it did, or if waiting cannot help."""
        index = self._refusing()
        wait: int = NEVER if index is None else self._readings[index][2]
        return None if wait == NEVER else wait

    @property
    def limits(self) -> list[LimitState]:
        """The counted limits, in the order given."""
        now, allowed = self.now_ms, self.allowed
        return [
            LimitState(
                rule.id,
                "key" if rule.per_key else "tenant",
                rule.limit,
                rule.window_ms,
                allowed or reading[2] == 0,
                rule.limit - reading[0] if reading[0] < rule.limit else 0,
                reading[1] - now,
            )
            for rule, reading in zip(self._terms.rules, self._readings, strict=False)
        ]

    @property
    def skipped(self) -> list[str]:
        """The ids of limits that were not counted because their subject was not given."""
        return list(self._terms.skipped)

    @property
    def headers(self) -> dict[str, str]:
        """Response headers for the refusing limit, or else the one with the least remaining."""
        return self._headers(self.limits)

    def _headers(self, states: list[LimitState]) -> dict[str, str]:
        if not states:
            return {}
        index = self._refusing()
        wait = NEVER
        if index is None:
            left = [state.remaining for state in states]
            index = left.index(min(left))
        else:
            wait = self._readings[index][2]
        return limit_headers(
            self._terms,
            self._terms.rules[index],
            remaining=states[index].remaining,
            now_ms=self.now_ms,
            until_ms=states[index].reset_after_ms if wait == NEVER else wait,
            retry=wait != NEVER and not self._terms.peek,
        )

    def _refusing(self) -> int | None:
        if self.allowed or not self._readings:
            return None
        waits = [reading[2] for reading in self._readings]
        return waits.index(NEVER if NEVER in waits else max(waits))


def verdict_fields(verdict: Verdict, *, with_headers: bool = True) -> dict[str, Any]:
    """The verdict as the HTTP API shows it, ready for msgspec to encode."""
    states = verdict.limits
    fields: dict[str, Any] = {
        "allowed": verdict.allowed,
        "metered": verdict.metered,
        "now_ms": verdict.now_ms,
        "denied_by": verdict.denied_by,
        "retry_after_ms": verdict.retry_after_ms,
        "limits": states,
        "skipped": verdict._terms.skipped,
    }
    if with_headers:
        fields["headers"] = verdict._headers(states)
    return fields

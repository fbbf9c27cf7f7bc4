"""A fixed window over a day, week, month or year. Its state is a plain `Reading`."""

from typing import TYPE_CHECKING

from tidegate._core.algorithms import fixed
from tidegate._core.algorithms.interface import Reading
from tidegate._core.periods import period_around

if TYPE_CHECKING:
    from tidegate._core.operations import CompiledLimit

TAG = "p"

load, read, test = fixed.load, fixed.read, fixed.test


def apply(state: Reading | None, limit: "CompiledLimit", amount: int, now: int) -> Reading | None:
    if state is None or state.reset_at_ms <= now:
        used, end = amount, _period_end(limit, now)
    else:
        used, end = state.used + amount, state.reset_at_ms
    return Reading(used, end) if used <= limit.capacity else None


def refund(
    current: Reading, limit: "CompiledLimit", amount: int, charged_at: int, now: int
) -> Reading:
    if _period_end(limit, charged_at) != current.reset_at_ms:
        return current
    return Reading(max(current.used - amount, 0), current.reset_at_ms)


def _period_end(limit: "CompiledLimit", at: int) -> int:
    assert limit.period is not None
    return period_around(limit.period, limit.anchor_ms, at)[1]

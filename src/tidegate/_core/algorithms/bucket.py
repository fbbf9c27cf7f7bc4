"""The token bucket, kept as what has been taken from it and has not yet been refilled.

The arithmetic is in whole parts. A unit has as many parts as the window has milliseconds, so
`size` parts come back in each millisecond, and no fraction is ever rounded away.
"""

from typing import TYPE_CHECKING, Any

import msgspec

from tidegate._core.algorithms.interface import Reading
from tidegate._core.bounds import MAX_TOTAL

if TYPE_CHECKING:
    from tidegate._core.operations import CompiledLimit

TAG = "b"


class Bucket(Reading, frozen=True):
    """A bucket that lacked `used` units at `at_ms`, less `refilled_parts` of the last one.

    It is full again at `reset_at_ms`, even if its rate is lowered before the next charge.
    """

    refilled_parts: int
    at_ms: int


def load(fields: list[Any]) -> Bucket:
    return msgspec.convert(fields, Bucket)


def read(state: Bucket | None, limit: "CompiledLimit", now: int) -> Bucket:
    if state is None or state.reset_at_ms <= now:
        return Bucket(0, now, 0, now)
    window, rate, at = limit.window_ms, limit.size, max(now, state.at_ms)
    lacking = state.used * window - state.refilled_parts - (at - state.at_ms) * rate
    if lacking <= 0:
        return Bucket(0, now, 0, now)
    full_at = min(at - -lacking // rate, state.reset_at_ms)
    return Bucket(-(-lacking // window), full_at, -lacking % window, at)


def test(current: Bucket, limit: "CompiledLimit", amount: int, now: int) -> int:
    excess = current.used + amount - limit.capacity
    if excess <= 0:
        return 0
    lacking = excess * limit.window_ms - current.refilled_parts
    return min(current.at_ms - -lacking // limit.size, current.reset_at_ms) - now


def apply(state: Bucket | None, limit: "CompiledLimit", amount: int, now: int) -> Bucket | None:
    window, rate = limit.window_ms, limit.size
    lacking = amount * window
    if state is not None and state.reset_at_ms > now:
        if (at := state.at_ms) > now:  # The clock stepped back, so nothing has been refilled.
            now = at
        before = state.used * window - state.refilled_parts - (now - at) * rate
        if before > 0:
            lacking += before
    used = -(-lacking // window)
    if used > limit.capacity:
        return None
    full_at = now - -lacking // rate
    return Bucket(used, full_at if full_at < MAX_TOTAL else MAX_TOTAL, -lacking % window, now)


def refund(
    current: Bucket, limit: "CompiledLimit", amount: int, charged_at: int, now: int
) -> Bucket:
    window, rate, at = limit.window_ms, limit.size, current.at_ms
    not_yet_refilled = amount * window - max(at - charged_at, 0) * rate
    if not_yet_refilled <= 0:
        return current
    lacking = current.used * window - current.refilled_parts - not_yet_refilled
    if lacking <= 0:
        return read(None, limit, now)
    full_at = min(at - -lacking // rate, current.reset_at_ms)
    return Bucket(-(-lacking // window), full_at, -lacking % window, at)

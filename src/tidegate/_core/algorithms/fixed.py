"""The fixed window, which is aligned to the Unix epoch. Its state is a plain `Reading`."""

from typing import TYPE_CHECKING, Any

import msgspec

from tidegate._core.algorithms.interface import Reading

if TYPE_CHECKING:
    from tidegate._core.operations import CompiledLimit

TAG = "f"


def load(fields: list[Any]) -> Reading:
    # Version 1 of the counter file has three more fields, which a fixed window does not need.
    return msgspec.convert(fields, Reading)


def read(state: Reading | None, limit: "CompiledLimit", now: int) -> Reading:
    return Reading(0, now) if state is None or state.reset_at_ms <= now else state


def test(current: Reading, limit: "CompiledLimit", amount: int, now: int) -> int:
    return 0 if current.used + amount <= limit.size else current.reset_at_ms - now


def apply(state: Reading | None, limit: "CompiledLimit", amount: int, now: int) -> Reading | None:
    if state is None or state.reset_at_ms <= now:
        used, end = amount, now - now % limit.window_ms + limit.window_ms
    else:  # If the clock has stepped back, the counter stays in the window of its last write.
        used, end = state.used + amount, state.reset_at_ms
    return Reading(used, end) if used <= limit.capacity else None


def refund(
    current: Reading, limit: "CompiledLimit", amount: int, charged_at: int, now: int
) -> Reading:
    if charged_at - charged_at % limit.window_ms + limit.window_ms != current.reset_at_ms:
        return current
    return Reading(max(current.used - amount, 0), current.reset_at_ms)

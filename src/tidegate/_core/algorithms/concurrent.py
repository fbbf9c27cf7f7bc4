"""The concurrent limit: each open reservation holds one slot, until it ends or its lease does.

Unlike the other algorithms' states, a set of slots is changed in place, so that a reservation
costs the same however many are open. A store calls `hold` only once it has decided.
"""

import heapq
from typing import TYPE_CHECKING, Any

import msgspec

from tidegate._core.algorithms.interface import Reading

if TYPE_CHECKING:
    from tidegate._core.operations import CompiledLimit

TAG = "c"

HINTED_WAIT_MS = 1_000
"""Nobody knows when a slot will be free, so a denial can only suggest when to try again."""


class Slots(Reading, frozen=True):
    """The slots of one subject. No lease ends after `reset_at_ms`."""

    lease_ends: dict[str, int]
    """When each lease ends, by the id of its reservation."""
    by_end: list[tuple[int, str]]
    """A heap of the same leases. It may also hold ends that have been replaced."""


def load(fields: list[Any]) -> Slots:
    return msgspec.convert(fields, Slots)


def read(state: Slots | None, limit: "CompiledLimit", now: int) -> Reading:
    if state is None or state.reset_at_ms <= now:
        return Reading(0, now)
    while state.by_end and state.by_end[0][0] <= now:
        end, holder = heapq.heappop(state.by_end)
        if state.lease_ends.get(holder) == end:
            del state.lease_ends[holder]
    return Reading(len(state.lease_ends), now + HINTED_WAIT_MS if state.lease_ends else now)


def test(current: Reading, limit: "CompiledLimit", amount: int, now: int) -> int:
    return 0 if current.used < limit.size else HINTED_WAIT_MS


def apply(state: Slots | None, limit: "CompiledLimit", amount: int, now: int) -> None:
    """Admits no amount, because a slot is taken only by `hold`."""


def refund(
    current: Reading, limit: "CompiledLimit", amount: int, charged_at: int, now: int
) -> Reading:
    """Changes nothing, because a slot is given back only by `hold`."""
    return current


def hold(state: Any, holder: str, lease_end: int, now: int) -> Slots:
    """Takes or renews a reservation's slot. A lease that has already ended frees it."""
    if state is None or state.reset_at_ms <= now:
        state = Slots(0, now, {}, [])
    lease_ends, by_end = state.lease_ends, state.by_end
    if lease_end > now:
        lease_ends[holder] = lease_end
        heapq.heappush(by_end, (lease_end, holder))
    else:
        lease_ends.pop(holder, None)
    if len(by_end) > 2 * len(lease_ends) + 8:
        by_end = sorted((end, each) for each, end in lease_ends.items())
    last_end = max(state.reset_at_ms, lease_end) if lease_ends else now
    return Slots(len(lease_ends), last_end, lease_ends, by_end)

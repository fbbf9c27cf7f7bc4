"""Defines what a store needs from a counting algorithm."""

from typing import TYPE_CHECKING, Any, Protocol

import msgspec

if TYPE_CHECKING:
    from tidegate._core.operations import CompiledLimit

NEVER = -1
"""The wait for an amount that is more than the limit can ever admit."""


class Reading(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """How much of a limit is in use, and when all of it will be back.

    An algorithm's state is a subclass, so the state that a charge leaves is also its reading. The
    counter file holds a state as the list of its fields, which makes their order a stored format.
    """

    used: int
    reset_at_ms: int


class Algorithm(Protocol):
    """The pure functions that count one limit. The store supplies the clock and the atomicity.

    A `state` of None is a counter that does not exist. From its `reset_at_ms` on, a state must
    count the same as None, because a store may then drop it.
    """

    TAG: str
    """The letter that marks the algorithm in a counter's name. It is a stored format."""

    def load(self, fields: list[Any]) -> Reading:
        """Rebuilds a state from its fields in the counter file."""

    def read(self, state: Any, limit: "CompiledLimit", now: int) -> Reading:
        """Returns the state as it stands at `now`."""

    def test(self, current: Any, limit: "CompiledLimit", amount: int, now: int) -> int:
        """Returns the milliseconds until `amount` fits, or 0 if it fits now.

        `current` comes from `read`, and `amount` is from 1 to the limit's capacity.
        """

    def apply(self, state: Any, limit: "CompiledLimit", amount: int, now: int) -> Reading | None:
        """Returns the state after charging `amount`, or None if it does not fit."""

    def refund(
        self, current: Any, limit: "CompiledLimit", amount: int, charged_at: int, now: int
    ) -> Reading:
        """Gives back as much of a past charge as is still held. `current` comes from `read`."""

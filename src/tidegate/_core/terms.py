"""The terms of a check: all but who it is for. They are worked out once and reused."""

import struct
from collections.abc import Sequence
from typing import Literal

import msgspec

from tidegate._core.bounds import CHECK_COST, LIMITS_PER_CHECK
from tidegate._core.errors import invalid
from tidegate._core.limits import Limit

OnFailure = Literal["open", "closed", "local"]


class Rule(msgspec.Struct, frozen=True, gc=False):
    """One counted limit, with the units that this check asks of it."""

    id: str
    limit: int
    window_ms: int
    sliding: bool
    per_key: bool
    units: int
    counter: str
    """Which of a subject's counters this is. A stored format."""


class Terms:
    __slots__ = ("on_failure", "packed", "peek", "rules", "skipped")

    def __init__(
        self,
        limits: Sequence[Limit],
        cost: int,
        *,
        has_key: bool,
        has_tenant: bool,
        on_failure: OnFailure | None = None,
    ) -> None:
        if not CHECK_COST.holds(cost):
            raise invalid("cost", CHECK_COST.rule)
        if problem := set_problem([limit.id for limit in limits]):
            raise invalid("limits", problem)
        counted = {"key": has_key, "tenant": has_tenant}
        self.on_failure = on_failure  # None leaves it to the store.
        self.peek = cost == 0
        self.rules = tuple(_rule(limit, cost) for limit in limits if counted[limit.scope])
        self.skipped = tuple(limit.id for limit in limits if not counted[limit.scope])
        # The same terms as check.lua reads them.
        self.packed = struct.pack("<B", self.peek) + b"".join(
            struct.pack("<IIHB", rule.limit, rule.window_ms, rule.units, rule.sliding)
            for rule in self.rules
        )


def set_problem(ids: Sequence[str]) -> str | None:
    """Why limits with these ids can't be checked together, if they can't."""
    if not LIMITS_PER_CHECK.holds(len(ids)):
        return f"must hold 1 to {LIMITS_PER_CHECK.most} limits, not {len(ids)}"
    for index, limit_id in enumerate(ids):
        if limit_id in ids[:index]:
            return f"ids must be distinct, but {limit_id!r} is repeated"
    return None


def _rule(limit: Limit, cost: int) -> Rule:
    return Rule(
        id=limit.id,
        limit=limit.limit,
        window_ms=limit.window_ms,
        sliding=limit.algorithm == "sliding",
        per_key=limit.scope == "key",
        # A peek asks whether one unit would pass.
        units=(limit.cost or cost) if cost else 1,
        counter=f"{limit.id}:{limit.window_ms}:{limit.algorithm[0]}",
    )

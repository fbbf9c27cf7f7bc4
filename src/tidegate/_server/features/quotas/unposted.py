"""Adds up what one worker has seen of a quota's account since it last posted that to the books."""

import msgspec

from tidegate._core.limits import Quota
from tidegate._core.quotas import Billing, QuotaUse
from tidegate._server.features.quotas.figures import Figures, Move

AccountName = tuple[str, str, str]
"""An account's namespace, tenant and quota id."""


class PeriodUse(msgspec.Struct, gc=False):
    """The charges and refunds of one period and generation."""

    period_start: int
    period_end: int
    generation: int
    largest_size: int = 0
    """The largest quota that was charged."""
    used: int = 0
    used_refunded: int = 0
    credits: int = 0
    credits_refunded: int = 0
    overage: int = 0
    overage_refunded: int = 0
    moves: tuple[Move, ...] = ()

    def figures(self) -> Figures:
        return (
            self.used,
            self.used_refunded,
            self.credits,
            self.credits_refunded,
            self.overage,
            self.overage_refunded,
        )


class Unposted(msgspec.Struct, gc=False):
    quota: Quota
    billing: Billing | None
    """None if the account is only to be observed."""
    periods: tuple[PeriodUse, ...] = ()

    def add(self, use: QuotaUse, size: int) -> None:
        """Adds a charge to a quota of this size, or a refund."""
        sums = self._period_of(use)
        sums.used += use.used
        if use.credits or use.overage:
            sums.credits += use.credits
            sums.overage += use.overage
        if use.used < 0:
            sums.used_refunded -= use.used
            sums.credits_refunded -= use.credits
            sums.overage_refunded -= use.overage
        elif size > sums.largest_size:
            sums.largest_size = size

    def add_move(self, move: Move) -> None:
        self._period_of(move.use).moves += (move,)

    def _period_of(self, use: QuotaUse) -> PeriodUse:
        for sums in self.periods:
            if sums.period_start == use.period_start and sums.generation == use.generation:
                return sums
        sums = PeriodUse(use.period_start, use.period_end, use.generation)
        self.periods += (sums,)
        return sums

"""Adds up what one worker has seen of a quota's account since it last posted that to the books."""

import msgspec

from tidegate._core.limits import Quota
from tidegate._core.quotas import Billing, QuotaUse
from tidegate._server.features.quotas.figures import Figures, Move

AccountName = tuple[str, str, str]
"""An account's namespace, tenant and quota id."""

_NO_PERIOD = -1


class PeriodUse(msgspec.Struct, gc=False):
    """The charges and refunds of one period and generation."""

    period_start: int = _NO_PERIOD
    period_end: int = _NO_PERIOD
    generation: int = 0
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


class Unposted(PeriodUse, kw_only=True):
    """Its own figures are those of the first period that was used, usually the only one."""

    quota: Quota
    billing: Billing | None
    """None if the account is only to be observed."""
    charged_to: Quota | None = None
    """`quota`, once its size is in this object's own `largest_size`, which a check then skips."""
    other_periods: tuple[PeriodUse, ...] = ()

    def periods(self) -> tuple[PeriodUse, ...]:
        return () if self.period_start == _NO_PERIOD else (self, *self.other_periods)

    def add(self, use: QuotaUse, quota: Quota) -> None:
        """Adds a charge to this quota, or a refund."""
        sums = self._period_of(use)
        sums.used += use.used
        sums.credits += use.credits
        sums.overage += use.overage
        if use.used < 0:
            sums.used_refunded -= use.used
            sums.credits_refunded -= use.credits
            sums.overage_refunded -= use.overage
        else:
            sums.largest_size = max(sums.largest_size, quota.limit)
            if sums is self and quota is self.quota:
                self.charged_to = quota

    def add_move(self, move: Move) -> None:
        self._period_of(move.use).moves += (move,)

    def _period_of(self, use: QuotaUse) -> PeriodUse:
        if self.period_start == _NO_PERIOD:
            self.period_start, self.period_end = use.period_start, use.period_end
            self.generation = use.generation
            return self
        for sums in self.periods():
            if sums.period_start == use.period_start and sums.generation == use.generation:
                return sums
        sums = PeriodUse(use.period_start, use.period_end, use.generation)
        self.other_periods += (sums,)
        return sums

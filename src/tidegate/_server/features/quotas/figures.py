"""Combines what the nodes and the counter store each know of a quota, counting nothing twice.

The books have two sources for each figure. Nodes report each charge and refund that they saw, and
miss those of a node that was killed. The store's account is observed, and misses what the store
has lost. Neither can hold more charges or refunds than there were, so the larger of each is the
best that is known. Taking the larger twice changes nothing, which lets any number of nodes do it.
"""

from operator import add, attrgetter, le
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tidegate._core.accounts import FIGURES, Account
from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.quotas import QuotaUse

Figures = tuple[int, ...]
"""Pairs of a net figure and the sum of its refunds.

A period has the pairs `used`, `credits` and `overage`. A balance has one, the credits spent.
"""

USED, CREDITS, OVERAGE = 0, 2, 4
"""Where each pair starts."""
NO_USE: Figures = (0,) * 6
NO_SPENDING: Figures = (0, 0)

period_figures = attrgetter(*FIGURES[:6])
balance_figures = attrgetter(*FIGURES[6:])


class Move(NamedTuple):
    """What a repair has moved to credits and overage. Negative credits became overage."""

    use: QuotaUse
    after: Account


class Sources(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A stored format."""

    reported: Figures
    observed: Figures
    least_charged: int = 0
    """What was known to be charged after the latest ingest, which the account had not seen."""
    most_included: int = 0
    """The most that the store has included, which a smaller quota later does not take back.

    It can't be read from `observed`, whose pairs may come from different accounts.
    """

    def known(self) -> Figures:
        reported, observed = self.reported, self.observed
        best = reported if reported == observed else larger(reported, observed)
        least = self.least_charged - best[USED + 1]
        return (min(least, MAX_TOTAL), *best[1:]) if least > best[USED] else best

    def updated(self, reported: Figures | None, observed: Figures | None) -> "Sources":
        return Sources(
            added(self.reported, reported) if reported else self.reported,
            larger(self.observed, observed) if observed else self.observed,
            self.least_charged,
            self.most_included,
        )

    def with_ingested(self, amount: int) -> "Sources":
        """Notes reported use that is surely new, so that a larger `observed` can't hide it."""
        return replace(self, least_charged=sum(self.known()[:CREDITS]) + amount)

    def with_included(self, included: int) -> "Sources":
        if included <= self.most_included:
            return self
        return Sources(self.reported, self.observed, self.least_charged, included)

    def with_move(self, move: Move) -> "Sources":
        """Reports a move, but only as far as the account's own split.

        A node that repairs before it has seen another's move can move the same use again.
        """
        reported, taken_back = self.reported, max(-move.use.credits, 0)
        unsplit = max(included_in(reported) - move.after.included, 0)
        credits = min(move.use.credits + taken_back, unsplit)
        overage = min(move.use.overage - taken_back, unsplit - credits)
        taken_back = min(taken_back, max(reported[CREDITS] - move.after.credits, 0))
        return self.updated((0, 0, credits - taken_back, taken_back, overage + taken_back, 0), None)


UNUSED, UNSPENT = Sources(NO_USE, NO_USE), Sources(NO_SPENDING, NO_SPENDING)


def added(first: Figures, second: Figures) -> Figures:
    sums = (*map(add, first, second),)
    return sums if max(sums) <= MAX_TOTAL else tuple(min(each, MAX_TOTAL) for each in sums)


def larger(first: Figures, second: Figures) -> Figures:
    """Returns the figures with the larger sum of charges, and the larger sum of refunds."""
    if all(map(le, first, second)):  # This is usual, since without refunds each figure only grows.
        return second
    best = list(first)
    for at in range(0, len(first), 2):
        refunded = max(first[at + 1], second[at + 1])
        charged = max(first[at] + first[at + 1], second[at] + second[at + 1])
        best[at], best[at + 1] = charged - refunded, refunded
    if len(best) > OVERAGE:
        # The same use may be credits in one and overage in the other.
        beyond_quota = max(first[CREDITS] + first[OVERAGE], second[CREDITS] + second[OVERAGE])
        best[OVERAGE] = min(best[OVERAGE], beyond_quota - best[CREDITS])
    return tuple(best)


def included_in(figures: Figures) -> int:
    return figures[USED] - figures[CREDITS] - figures[OVERAGE]


def credits_change(before: Figures, after: Figures) -> Figures:
    """Returns what a period's change adds to its balance's figures."""
    return after[CREDITS] - before[CREDITS], after[CREDITS + 1] - before[CREDITS + 1]


def consistent(figures: Figures) -> Figures:
    """Keeps a period's parts within its whole, although a refund may come before its charge."""
    used, used_refunded, credits, credits_refunded, overage, overage_refunded = figures
    if credits >= 0 and 0 <= overage <= used - credits:
        return figures
    used = max(used, 0)
    credits = min(max(credits, 0), used)
    overage = min(max(overage, 0), used - credits)
    return used, used_refunded, credits, credits_refunded, overage, overage_refunded


def billed(sources: Sources, known: Figures, size: int) -> tuple[int, int, int]:
    """Returns a period's `used`, `credits_used` and `overage`. `known` is `sources.known()`.

    Use that no store has split, such as ingested calls, is included up to the quota's size.
    """
    used, _, credits, _, overage, _ = consistent(known)
    if used - credits - overage > size:
        overage = max(overage, used - credits - max(size, sources.most_included))
    return used, credits, overage

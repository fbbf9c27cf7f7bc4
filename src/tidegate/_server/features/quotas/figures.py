"""Combines what the nodes and the counter store each know of a quota, counting nothing twice.

The books have two sources for each figure. Nodes report each charge and refund that they saw, and
miss those of a node that was killed. The store's account is observed, and misses what the store
has lost. Neither can hold more charges or refunds than there were, so the larger of each is the
best that is known. Taking the larger twice changes nothing, which lets any number of nodes do it.
"""

from operator import attrgetter
from typing import NamedTuple

import msgspec

from tidegate._core.accounts import FIGURES, Account
from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.quotas import QuotaUse

Figures = tuple[int, ...]
"""Pairs of a net figure and the sum of its refunds.

A period has the pairs `used`, `credits` and `overage`. A balance has one, the credits spent.
"""

NO_USE: Figures = (0,) * 6
NO_SPENDING: Figures = (0, 0)

_figures_of = attrgetter(*FIGURES)


class Sources(NamedTuple):
    """A stored format."""

    reported: Figures
    observed: Figures
    least_charged: int = 0
    """What was known to be charged after the latest ingest, which the account had not seen."""
    most_included: int = 0
    """The most that checks have included, which a smaller quota later does not take back."""

    def known(self) -> Figures:
        best = larger(self.reported, self.observed)
        least = min(self.least_charged - best[1], MAX_TOTAL)
        return (least, *best[1:]) if least > best[0] else best

    def with_ingested(self, amount: int) -> "Sources":
        """Notes reported use that is surely new, so that a larger `observed` can't hide it."""
        return self._replace(least_charged=sum(self.known()[:2]) + amount)

    def updated(self, reported: Figures | None, observed: Figures | None) -> "Sources":
        return Sources(
            added(self.reported, reported) if reported else self.reported,
            larger(self.observed, observed) if observed else self.observed,
            self.least_charged,
            self.most_included,
        )

    def with_included_up_to(self, size: int) -> "Sources":
        """Notes that checks have just been included in a quota of this size."""
        included = min(included_in(self.known()), size)
        return self._replace(most_included=included) if included > self.most_included else self

    def text(self) -> str:
        return _encode(self).decode()


_encode = msgspec.json.Encoder().encode
read_sources = msgspec.json.Decoder(Sources).decode


def of_account(account: Account) -> tuple[Figures, Figures]:
    """Returns the figures of an account's period, and those of its balance."""
    figures: Figures = _figures_of(account)
    return figures[:6], figures[6:]


def add_use(sums: list[int], use: QuotaUse) -> None:
    """Adds a charge or a refund to a period's figures."""
    for index, change in enumerate((use.used, use.credits, use.overage)):
        sums[2 * index] += change
        if change < 0:
            sums[2 * index + 1] -= change


def added(first: Figures, second: Figures) -> Figures:
    sums = tuple(map(int.__add__, first, second))
    return sums if max(sums) <= MAX_TOTAL else tuple(min(each, MAX_TOTAL) for each in sums)


def larger(first: Figures, second: Figures) -> Figures:
    """Returns the figures with the larger sum of charges, and the larger sum of refunds."""
    if first == second:
        return first
    best: Figures = ()
    for at in range(0, len(first), 2):
        refunded = max(first[at + 1], second[at + 1])
        charged = max(first[at] + first[at + 1], second[at] + second[at + 1])
        best += (charged - refunded, refunded)
    return best


def included_in(figures: Figures) -> int:
    return figures[0] - figures[2] - figures[4]


def consistent(figures: Figures) -> Figures:
    """Keeps a period's parts within its whole, although a refund may come before its charge."""
    used = max(figures[0], 0)
    credits = min(max(figures[2], 0), used)
    overage = min(max(figures[4], 0), used - credits)
    return used, figures[1], credits, figures[3], overage, figures[5]


def billed(sources: Sources, size: int) -> tuple[int, int, int]:
    """Returns a period's `used`, `credits_used` and `overage`.

    Use that no store has split, such as ingested calls, is included up to the quota's size.
    """
    figures = consistent(sources.known())
    most = max(size, sources.most_included, included_in(sources.observed))
    unsplit = max(included_in(figures) - most, 0)
    return figures[0], figures[2], figures[4] + unsplit

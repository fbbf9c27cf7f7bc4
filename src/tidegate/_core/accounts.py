"""Counts a quota: what a tenant has used of it in this period, and of its credits.

Its twin is `_counters/redis/lua/accounts.lua`. Use comes from the quota first, then from credits,
and the rest is overage. A store reads and tests a quota as it does an algorithm. It charges one
with `charge`, which also says how the amount was split.
"""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from tidegate._core.algorithms.interface import NEVER, Reading
from tidegate._core.bounds import AMOUNT, MAX_TOTAL
from tidegate._core.limits import Quota
from tidegate._core.periods import DEFAULT_ANCHOR_MS
from tidegate._core.quotas import Billing, QuotaUse

if TYPE_CHECKING:
    from tidegate._core.operations import CompiledLimit

TAG = "q"

_KEPT_MS, _KEPT_WITH_CREDITS_MS = 86_400_000, 400 * 86_400_000
"""How long an account outlasts its period."""


class Account(Reading, frozen=True):
    """The state of one quota. `used` is all use in this period and generation.

    `reset_at_ms` is when a store may drop it. Each figure is net of refunds, and has the sum of
    those beside it. Charges and refunds so only ever grow, which lets a server compare an account
    with its ledger and see what either has missed.
    """

    anchor_ms: int
    anchored_at_ms: int
    generation: int
    period_start: int
    period_end: int
    repair_id: int = 0
    used_refunded: int = 0
    credits: int = 0
    credits_refunded: int = 0
    overage: int = 0
    overage_refunded: int = 0
    spent: int = 0
    """The credits that were used in all periods."""
    spent_refunded: int = 0

    @property
    def included(self) -> int:
        return self.used - self.credits - self.overage


FIGURES = Account.__struct_fields__[:1] + Account.__struct_fields__[-7:]


class Repair(msgspec.Struct, frozen=True, gc=False):
    """Adds to an account what it has missed, unless another repair has done so first."""

    period_start: int
    generation: int
    after_repair_id: int
    repair_id: int
    missed: tuple[int, ...]
    """What to add to each of `FIGURES`."""
    known_included: int
    known_spent: int
    """With `known_included`, what a whole account once held. Up to these, use is split already."""


class _Standing(Reading, frozen=True):
    """A reading whose `used` is the quota's size less all that is left, credits included."""

    room: int
    room_in_next_period: int


def load(fields: list[Any]) -> Account:
    return msgspec.convert(fields, Account)


def current(state: Any, quota: Quota, billing: Billing, now: int) -> Account:
    """Returns the account for the running period, which is a new one if its own has ended."""
    if state is None or state.reset_at_ms <= now:
        return _opened(None, quota, billing, now)
    account: Account = state
    if billing.generation < account.generation:  # The operation's sender has not yet heard.
        billing = Billing(account.anchor_ms, account.anchored_at_ms, account.generation)
    if account.period_end <= now or billing.generation > account.generation:
        return _opened(account, quota, billing, now)
    if billing.anchor_ms not in (account.anchor_ms, DEFAULT_ANCHOR_MS):
        # A `Caller` has a new anchor, and no server has said since when.
        return _opened(account, quota, replace(billing, anchored_at_ms=now), now)
    return account


def _opened(last: Account | None, quota: Quota, billing: Billing, now: int) -> Account:
    start, end = billing.period_at(quota.period, now)
    account = Account(
        0, end + _KEPT_MS, billing.anchor_ms, billing.anchored_at_ms, billing.generation, start, end
    )
    if last is None:
        return account
    return _changed(
        account, repair_id=last.repair_id, spent=last.spent, spent_refunded=last.spent_refunded
    )


def _changed(account: Account, **changes: int) -> Account:
    """Adds to the named fields, which stop at the largest total."""
    sums = {name: min(getattr(account, name) + more, MAX_TOTAL) for name, more in changes.items()}
    if sums.get("spent"):
        sums["reset_at_ms"] = account.period_end + _KEPT_WITH_CREDITS_MS
    return replace(account, **sums)


def left(account: Account, quota: Quota, billing: Billing) -> tuple[int, int]:
    """Returns what is left of the quota, and the balance of credits."""
    balance = billing.granted_for(quota) - account.spent
    return max(quota.limit - account.included, 0), max(balance, 0)


def read(state: Any, limit: "CompiledLimit", now: int) -> Reading:
    quota, billing = limit.quota, limit.billing
    assert quota is not None
    account = current(state, quota, billing, now)
    of_quota, balance = left(account, quota, billing)
    remaining = min(of_quota + balance, AMOUNT.most)
    room = MAX_TOTAL if quota.overage == "allow" else remaining
    return _Standing(quota.limit - remaining, account.period_end, room, quota.limit + balance)


def test(current: Any, limit: "CompiledLimit", amount: int, now: int) -> int:
    if amount <= current.room:
        return 0
    return int(current.reset_at_ms - now) if amount <= current.room_in_next_period else NEVER


def charge(state: Any, limit: "CompiledLimit", amount: int, now: int) -> tuple[Account, QuotaUse]:
    """Charges an amount, whether or not it fits."""
    quota, billing = limit.quota, limit.billing
    assert quota is not None
    account = current(state, quota, billing, now)
    of_quota, balance = left(account, quota, billing)
    amount = min(amount, MAX_TOTAL - account.used)
    credits = overage = 0
    if amount <= of_quota:
        account = replace(account, used=account.used + amount)
    else:
        credits = min(amount - of_quota, balance)
        overage = amount - of_quota - credits
        account = _changed(account, used=amount, credits=credits, overage=overage, spent=credits)
    return account, _use(account, amount, credits, overage)


def refund(
    state: Any, limit: "CompiledLimit", held: QuotaUse, amount: int, now: int
) -> tuple[Account, QuotaUse]:
    """Gives back some of a charge: overage first, then credits, then what the quota included.

    Credits always go back to the balance. The rest makes room only in the period that was charged.
    """
    assert limit.quota is not None
    account = current(state, limit.quota, limit.billing, now)
    overage = min(amount, held.overage)
    credits = min(amount - overage, held.credits)
    given_back = replace(held, used=-amount, credits=-credits, overage=-overage)
    # An account that a store has lost may hold less than the charge.
    unspent = min(credits, account.spent)
    changes = {"spent": -unspent, "spent_refunded": unspent}
    if (held.period_start, held.generation) == (account.period_start, account.generation):
        included = min(amount - overage - credits, account.included)
        credits, overage = min(credits, account.credits), min(overage, account.overage)
        used = included + credits + overage
        for name, figure in (("used", used), ("credits", credits), ("overage", overage)):
            changes |= {name: -figure, f"{name}_refunded": figure}
    return _changed(account, **changes), given_back


def repaired(
    state: Any, limit: "CompiledLimit", repair: Repair, now: int
) -> tuple[Account, QuotaUse] | None:
    """Returns the account after a repair, or None if the repair is out of date.

    While an account lacks earlier use, it admits calls as included that are not. They move to
    credits and overage here, and the use that is returned says how much has moved.
    """
    quota, billing = limit.quota, limit.billing
    assert quota is not None
    before = current(state, quota, billing, now)
    expected = repair.period_start, repair.generation, repair.after_repair_id
    if (before.period_start, before.generation, before.repair_id) != expected:
        return None
    account = _changed(before, **dict(zip(FIGURES, repair.missed, strict=True)))
    granted = billing.granted_for(quota)
    overspent = account.spent - max(granted, before.spent, repair.known_spent)
    overspent = min(max(overspent, 0), account.credits) if quota.takes_credits else 0
    excess = max(account.included - max(quota.limit, before.included, repair.known_included), 0)
    credits = min(excess, max(granted - account.spent, 0)) - overspent
    account = _changed(
        replace(account, repair_id=repair.repair_id),
        **dict.fromkeys(("credits", "spent"), credits),
        **dict.fromkeys(("credits_refunded", "spent_refunded"), overspent),
        overage=excess - credits,
    )
    return account, _use(account, 0, credits, excess - credits)


def _use(account: Account, used: int, credits: int, overage: int) -> QuotaUse:
    return QuotaUse(
        account.period_start, account.period_end, account.generation, used, credits, overage
    )

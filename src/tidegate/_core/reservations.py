"""Works out what reserving, amending, settling, cancelling or renewing does to the counters.

Its twin is `_counters/redis/lua/reservations.lua`. All five are one step: each limit has a target,
and is charged or refunded the difference from what the reservation's record says that it holds.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from tidegate._core import accounts
from tidegate._core.algorithms.interface import Reading
from tidegate._core.bounds import MAX_TOTAL
from tidegate._core.operations import (
    NEVER,
    REFUSED,
    Adjustment,
    CompiledLimit,
    Operation,
    PriorCheck,
    Result,
)
from tidegate._core.quotas import QuotaUse

CORRECTABLE_AFTER_LEASE_MS = 3_600_000
MAX_REFUNDABLE_CHARGES = 8
"""How many charges to a limit a reservation keeps. Each amend that raises an estimate adds one."""


class Charge(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """What a reservation holds of one limit."""

    estimate: int
    last_reset: int
    """The counter's latest reset when it was charged. After a later one, nothing is refunded."""
    parts: tuple[tuple[int, int], ...] = ()
    """The time and amount of each charge that can be refunded, oldest first."""
    quota_uses: tuple[QuotaUse, ...] = ()
    """A quota has these in place of `parts`."""


class Record(Reading, frozen=True):
    """A reservation as a store keeps it. Deleting it is what makes a second ending harmless."""

    lease_end: int
    lease_ms: int
    charges: dict[str, Charge]
    """What it holds of each limit, by the limit's id."""


class Plan(msgspec.Struct, gc=False):
    """What a store must write for an operation. It writes nothing if `result` has no adjustment."""

    result: Result
    states: dict[int, Reading] = {}
    """The counters that change, by their index in the operation."""
    slots: list[int] = []
    """The concurrent limits whose slot lasts until the adjustment's `lease_end_after`."""
    record: Record | None = None
    """The reservation's new record. None deletes it."""


def load_record(fields: list[Any]) -> Record:
    return msgspec.convert(fields, Record)


def prior_check(result: Result) -> PriorCheck:
    """Returns what an allowed check or peek has charged."""
    operation, charged = result.operation, {}
    for index, limit in enumerate(operation.limits.counted if operation.cost else ()):
        amount = operation.amounts[limit.unit] if limit.unit else limit.cost or operation.cost
        charged[limit.source.id] = REFUSED if result.waits and result.waits[index] else amount
    uses = {operation.limits.counted[index].source.id: use for index, use in result.quota_uses}
    return PriorCheck(result.now_ms, charged, uses)


def charges_of(check: PriorCheck) -> dict[str, Charge]:
    # A reset's number is at least its time, so one in the check's millisecond counts as after it.
    charges = {
        limit_id: Charge(amount, check.at_ms - 1, ((check.at_ms, amount),) if amount > 0 else ())
        for limit_id, amount in check.charged.items()
    }
    return charges | {
        name: Charge(use.used, 0, (), (use,)) for name, use in check.quota_uses.items()
    }


def plan(
    operation: Operation,
    record: Record | None,
    states: Sequence[Reading | None],
    last_resets: Sequence[int],
    now: int,
) -> Plan:
    """Decides an operation that has a hold. The sequences follow its counted limits."""
    kind, hold, counted = operation.kind, operation.hold, operation.limits_with_billing()
    assert hold is not None
    lease_ms, lease_before = hold.lease_ms or 0, 0
    if kind != "reserve" and record is not None:
        charges = dict(record.charges)
        lease_before = record.lease_end if record.lease_end > now else 0
        lease_ms = record.lease_ms if hold.lease_ms is None else lease_ms
        lease_end = now + lease_ms if kind == "renew" else record.lease_end
    elif kind == "reserve" or hold.prior is not None:
        charges, lease_end = {} if hold.prior is None else charges_of(hold.prior), now + lease_ms
    else:
        return Plan(Result(operation, False, True, now))
    if kind == "renew" and not lease_before:
        return Plan(Result(operation, False, True, now))

    targets = [_target(operation, limit, charges.get(limit.source.id)) for limit in counted]
    readings: list[Reading] = []
    waits: list[int] = []
    if kind in ("reserve", "amend"):
        for limit, state, target in zip(counted, states, targets, strict=True):
            readings.append(limit.algorithm.read(state, limit, now))
            waits.append(_wait(limit, readings[-1], target, charges.get(limit.source.id), now))
        if any(waits[index] for index in operation.limits.enforced):
            return Plan(Result(operation, False, True, now, readings, waits))

    changes = Plan(Result(operation, True, True, now, readings, waits if any(waits) else ()))
    is_above, rises = False, []
    uses: list[tuple[int, QuotaUse]] = []
    for index, (limit, target) in enumerate(zip(counted, targets, strict=True)):
        limit_id = limit.source.id
        if target is None:
            continue
        if waits and waits[index]:
            charges.setdefault(limit_id, Charge(REFUSED, 0))
        elif limit.has_slots:
            charges[limit_id] = Charge(1, 0)
            changes.slots.append(index)
        else:
            charge = charges.get(limit_id) or Charge(0, last_resets[index])
            if last_resets[index] > charge.last_reset:
                charge = Charge(charge.estimate, last_resets[index])
            is_above |= kind == "settle" and target > charge.estimate
            if limit.unit and kind != "reserve" and target != charge.estimate:
                rises.append((index, target - charge.estimate))
            state = states[index]
            if limit.quota is None:
                state, charges[limit_id] = _corrected(limit, state, charge, target, now)
            else:
                state, charges[limit_id], own = _corrected_quota(limit, state, charge, target, now)
                uses += ((index, use) for use in own)
            if state is not None:
                changes.states[index] = state
                if readings:
                    is_kept = state.used or limit.quota
                    readings[index] = limit.algorithm.read(state if is_kept else None, limit, now)

    if kind in ("settle", "cancel"):
        lease_end = 0
    else:
        kept_until = lease_end + CORRECTABLE_AFTER_LEASE_MS
        changes.record = Record(0, kept_until, lease_end, lease_ms, charges)
    changes.result.quota_uses = uses or ()
    lease_after = lease_end * (lease_end > now)
    changes.result.adjustment = Adjustment(lease_before, lease_after, is_above, tuple(rises))
    return changes


def _target(operation: Operation, limit: CompiledLimit, charge: Charge | None) -> int | None:
    """Returns what the reservation should hold of the limit, or None to leave the limit alone."""
    if charge is not None and charge.estimate == REFUSED:
        return None
    if operation.kind == "cancel":
        return None if charge is None else 0
    if limit.unit is not None:
        return operation.amounts[limit.unit]
    if operation.kind == "reserve":
        return 1 if limit.has_slots else limit.cost or operation.cost
    return 1 if limit.has_slots and charge is not None and operation.kind != "amend" else None


def _wait(
    limit: CompiledLimit, reading: Reading, target: int | None, charge: Charge | None, now: int
) -> int:
    if target is None or (charge is not None and target <= charge.estimate):
        return 0
    if target > limit.capacity:
        return NEVER
    more = target - charge.estimate if charge is not None else target or 1
    return limit.algorithm.test(reading, limit, more, now)


def _corrected(
    limit: CompiledLimit, state: Reading | None, charge: Charge, target: int, now: int
) -> tuple[Reading | None, Charge]:
    """Returns the counter, or None if it is unchanged, and the charge, once it holds `target`."""
    algorithm, parts = limit.algorithm, list(charge.parts)
    before = current = algorithm.read(state, limit, now)
    if (more := min(target - charge.estimate, MAX_TOTAL - current.used)) > 0:
        # A settled amount has been used already, so it is charged even past the limit.
        after = algorithm.apply(state, limit, more, now)
        after = after or algorithm.apply(state, replace(limit, capacity=MAX_TOTAL), more, now)
        kept = (*parts, (now, more))[-MAX_REFUNDABLE_CHARGES:]
        return after, Charge(target, charge.last_reset, kept)
    surplus = charge.estimate - target
    while surplus > 0 and parts:
        charged_at, amount = parts.pop()
        if amount > surplus:
            parts.append((charged_at, amount - surplus))
        if current.used:
            current = algorithm.refund(current, limit, min(amount, surplus), charged_at, now)
        surplus -= amount
    return None if current is before else current, Charge(target, charge.last_reset, tuple(parts))


def _corrected_quota(
    limit: CompiledLimit, state: Reading | None, charge: Charge, target: int, now: int
) -> tuple[Reading | None, Charge, list[QuotaUse]]:
    """Does as `_corrected` does for a quota, and also returns what was charged or given back."""
    held, surplus = list(charge.quota_uses), charge.estimate - target
    changes = []
    if surplus < 0:
        state, use = accounts.charge(state, limit, -surplus, now)
        held, changes = [*held, use][-MAX_REFUNDABLE_CHARGES:], [use]
    while surplus > 0 and held:
        last = held.pop()
        state, back = accounts.refund(state, limit, last, min(last.used, surplus), now)
        changes.append(back)
        if last.used > surplus:
            credits, overage = last.credits + back.credits, last.overage + back.overage
            held.append(replace(last, used=last.used - surplus, credits=credits, overage=overage))
        surplus -= last.used
    return state if changes else None, Charge(target, 0, (), tuple(held)), changes

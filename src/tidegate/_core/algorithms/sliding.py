"""The sliding window, kept as a bounded log of (expiry, amount) entries in expiry order."""

import struct
from bisect import bisect_left
from itertools import starmap
from typing import TYPE_CHECKING, Any

import msgspec

from tidegate._core.algorithms.interface import Reading

if TYPE_CHECKING:
    from tidegate._core.operations import CompiledLimit

TAG = "s"

SLOTS = 60
"""Charges in the same sixtieth of a window merge, which bounds a log at 61 entries."""

_ENTRIES = {False: struct.Struct("<QI"), True: struct.Struct("<QQ")}
"""How an entry is packed, by whether its limit is `wide`."""


class Log(Reading, frozen=True):
    """A log whose newest entry expires at `reset_at_ms`."""

    newest_amount: int
    oldest_expiry: int
    older: bytes
    """Every entry but the newest, packed, oldest first."""


def load(fields: list[Any]) -> Log:
    return msgspec.convert(fields, Log)


def read(state: Log | None, limit: "CompiledLimit", now: int) -> Log:
    if state is None or state.reset_at_ms <= now:
        return Log(0, now, 0, now, b"")
    return state if state.oldest_expiry > now else _without_expired(state, limit, now)


def test(current: Log, limit: "CompiledLimit", amount: int, now: int) -> int:
    excess = current.used + amount - limit.size
    if excess <= 0:
        return 0
    for expiry, returned in _ENTRIES[limit.wide].iter_unpack(current.older):
        excess -= returned
        if excess <= 0:
            return int(expiry) - now
    return current.reset_at_ms - now


def apply(state: Log | None, limit: "CompiledLimit", amount: int, now: int) -> Log | None:
    window = limit.window_ms
    expiry = now + window
    if state is None or (newest := state.reset_at_ms) <= now:
        return Log(amount, expiry, amount, expiry, b"") if amount <= limit.capacity else None
    if (oldest := state.oldest_expiry) <= now:
        state = _without_expired(state, limit, now)
        oldest = state.oldest_expiry
    used = state.used + amount
    if used > limit.capacity:
        return None

    older, later_by = state.older, expiry - newest
    # This also covers a clock that stepped back: the counter stays at its last write.
    if later_by <= 0:
        return Log(used, newest, state.newest_amount + amount, oldest, older)
    # This asks whether both expiries are in one slot, with integers that are small and so quick.
    if limit.size > SLOTS and newest % window * SLOTS % window + later_by * SLOTS < window:
        return Log(used, expiry, state.newest_amount + amount, oldest if older else expiry, older)
    entry = _ENTRIES[limit.wide]
    older += entry.pack(newest, state.newest_amount)
    if len(older) > SLOTS * entry.size:
        older = _merge_one_pair(older, entry, window)
        oldest = entry.unpack_from(older)[0]
    return Log(used, expiry, amount, oldest, older)


def refund(current: Log, limit: "CompiledLimit", amount: int, charged_at: int, now: int) -> Log:
    expiry, newest = charged_at + limit.window_ms, current.reset_at_ms
    if not now < expiry <= newest:
        return current
    entry = _ENTRIES[limit.wide]
    entries = [*entry.iter_unpack(current.older), (newest, current.newest_amount)]
    # A merged entry takes the later expiry, so the charge is in the first that is no earlier.
    index = bisect_left(entries, (expiry,))
    expiry, held = entries[index]
    amount = min(amount, held)
    entries[index : index + 1] = [(expiry, held - amount)] if held > amount else []
    if not entries:
        return read(None, limit, now)
    newest, newest_amount = entries[-1]
    older = b"".join(starmap(entry.pack, entries[:-1]))
    return Log(current.used - amount, newest, newest_amount, entries[0][0], older)


def _without_expired(log: Log, limit: "CompiledLimit", now: int) -> Log:
    """Drops the older entries that have expired. The newest one must be live."""
    entry = _ENTRIES[limit.wide]
    used, oldest, live_from = log.used, log.reset_at_ms, 0
    for expiry, amount in entry.iter_unpack(log.older):
        if expiry > now:
            oldest = expiry
            break
        used -= amount
        live_from += entry.size
    return Log(used, log.reset_at_ms, log.newest_amount, oldest, log.older[live_from:])


def _merge_one_pair(older: bytes, entry: struct.Struct, window: int) -> bytes:
    # Only a small limit that was raised or overdrawn gets here. A window touches 61 slots, so of
    # 62 entries two share one.
    entries = list(entry.iter_unpack(older))
    slots = [expiry * SLOTS // window for expiry, _ in entries]
    index = next(index for index, slot in enumerate(slots) if slot == slots[index + 1])
    (_, earlier_amount), (expiry, amount) = entries[index : index + 2]
    entries[index : index + 2] = [(expiry, earlier_amount + amount)]
    return b"".join(entry.pack(*each) for each in entries)

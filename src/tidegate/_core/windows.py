"""The counting algorithm, as pure steps. `check.lua` is its twin: change them together.

A counter is a log of (expiry, units) entries in expiry order. A fixed window is the case where
every admission has the same expiry, so its log has one entry.
"""

import struct

from tidegate._core.terms import Rule

SLOTS = 60
"""Admissions in the same sixtieth of a window merge, which bounds a log at 61 entries."""

NEVER = -1
"""The wait for a cost above the limit's size."""

Log = tuple[int, int, int, int, bytes]
"""Total units, the newest entry's expiry and units, the oldest expiry, and the older entries."""

Reading = tuple[int, int, int]
"""Units in use, when the last of them comes back, and the wait (0 if the units fit now)."""

ENTRY = struct.Struct("<QI")
_ENTRY_SIZE = ENTRY.size


def charge(log: Log | None, rule: Rule, now: int) -> Log | None:
    """The log after admitting the rule's units, or None if they don't fit."""
    units = rule.units
    window = rule.window_ms
    expiry = now + window if rule.sliding else now - now % window + window
    if log is not None and log[3] <= now:
        log = _without_expired(log, now)
    if log is None:
        return (units, expiry, units, expiry, b"") if units <= rule.limit else None

    total, newest, newest_units, oldest, older = log
    total += units
    if total > rule.limit:
        return None

    # This also covers a clock that stepped back: the counter stays at its last write.
    if expiry <= newest:
        return total, newest, newest_units + units, oldest, older
    if rule.limit > SLOTS and expiry * SLOTS // window == newest * SLOTS // window:
        return total, expiry, newest_units + units, oldest if older else expiry, older
    older += ENTRY.pack(newest, newest_units)
    if len(older) > SLOTS * _ENTRY_SIZE:
        older = _merge_one_pair(older, window)
        oldest = ENTRY.unpack_from(older)[0]
    return total, expiry, units, oldest, older


def read(log: Log | None, rule: Rule, now: int) -> Reading:
    """The counter as it stands, and how long until the rule's units would fit."""
    if log is not None and log[3] <= now:
        log = _without_expired(log, now)
    total, newest, _, _, older = log or (0, now, 0, now, b"")
    if rule.units > rule.limit:
        return total, newest, NEVER
    excess = total + rule.units - rule.limit
    if excess <= 0:
        return total, newest, 0
    for expiry, units in ENTRY.iter_unpack(older):
        excess -= units
        if excess <= 0:
            return total, newest, expiry - now
    return total, newest, newest - now


def _without_expired(log: Log, now: int) -> Log | None:
    total, newest, newest_units, _, older = log
    if newest <= now:
        return None
    for index, (expiry, units) in enumerate(ENTRY.iter_unpack(older)):
        if expiry > now:
            return total, newest, newest_units, expiry, older[index * _ENTRY_SIZE :]
        total -= units
    return total, newest, newest_units, newest, b""


def _merge_one_pair(older: bytes, window: int) -> bytes:
    # Only a small limit that was raised gets here. A window touches 61 slots, so of 62 entries
    # two share one.
    entries = list(ENTRY.iter_unpack(older))
    slots = [expiry * SLOTS // window for expiry, _ in entries]
    index = next(index for index, slot in enumerate(slots) if slot == slots[index + 1])
    (_, earlier_units), (expiry, units) = entries[index : index + 2]
    entries[index : index + 2] = [(expiry, earlier_units + units)]
    return b"".join(ENTRY.pack(*entry) for entry in entries)

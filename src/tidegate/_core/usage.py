"""Adds up usage by the minute wherever calls are decided, and divides it into batches."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice

import msgspec

from tidegate._core.bounds import AMOUNT, MAX_AMOUNTS_PER_CHECK, MAX_TOTAL, Range
from tidegate._core.limits import Limit
from tidegate._core.units import NO_AMOUNTS, Amounts

EVENTS_PER_BATCH = Range(0, 10_000)
EVENT_COUNT = Range(0, 1_000_000_000)
EVENT_UNITS = Range(0, 1_000_000_000_000)
MAX_ROUTE_LENGTH = 500
MAX_TALLIED_ROWS = 250_000

MINUTE_MS = 60_000


class UsageEvent(msgspec.Struct, gc=False, omit_defaults=True):
    """Calls that had the same outcome, as `POST /v1/ingest` takes them."""

    at: datetime
    tenant_id: str | None
    key_id: str | None
    route: str
    allowed: bool
    count: int
    units: int
    denied_by: str | None = None
    # These are sent only when they are set, since a server of release 0.1 would refuse them.
    amounts: dict[str, int] | None = None
    shadow_denied_by: Sequence[str] | None = None
    denied_limit: Limit | None = None
    """The limit that `denied_by` names, as it was enforced."""
    metered: bool | None = None
    """Whether Tidegate charged the calls to their quotas. None if it never saw them."""


_Row = tuple[int, str | None, str | None, str, bool, Limit | None, tuple[str, ...], bool]


class _Sums(msgspec.Struct, gc=False):
    count: int = 0
    units: int = 0
    amounts: dict[str, int] | None = None


class UsageTally:
    """One project and env's calls. When it is full, calls that need a new row are `dropped`.

    It takes no lock. To send it, put a new tally in its place first.
    """

    __slots__ = ("_capacity", "_rows", "dropped")

    def __init__(self, capacity: int = MAX_TALLIED_ROWS) -> None:
        self.dropped = 0
        self._capacity = capacity
        self._rows: dict[_Row, _Sums] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def add(
        self,
        at_ms: int,
        tenant_id: str | None,
        key_id: str | None,
        route: str,
        allowed: bool,
        units: int,
        denied_by: Limit | None,
        amounts: Amounts = NO_AMOUNTS,
        shadow_denied_by: tuple[str, ...] = (),
        quotas_charged: bool = True,
        calls: int = 1,
    ) -> None:
        """Counts one call. Its amounts count only if it was allowed."""
        minute, shadows = at_ms // MINUTE_MS, shadow_denied_by
        row = (minute, tenant_id, key_id, route, allowed, denied_by, shadows, quotas_charged)
        sums = self._rows.get(row)
        if sums is None:
            if len(self._rows) >= self._capacity:
                self.dropped += 1
                return
            sums = self._rows[row] = _Sums()
        sums.count += calls
        sums.units += units
        if amounts and allowed:
            totals = sums.amounts = sums.amounts or {}
            for unit, amount in amounts.items():
                totals[unit] = min(totals.get(unit, 0) + amount, MAX_TOTAL)

    def correct(
        self,
        at_ms: int,
        tenant_id: str | None,
        key_id: str | None,
        route: str,
        calls: int,
        units: int,
        amounts: Amounts,
    ) -> None:
        """Adds signed figures to allowed calls that some node has counted. Ingest takes none."""
        self.add(at_ms, tenant_id, key_id, route, True, units, None, amounts, calls=calls)

    def batches(self, size: int) -> Iterator[list[UsageEvent]]:
        events = (event for row, sums in self._rows.items() for event in _events(row, sums))
        while batch := list(islice(events, size)):
            yield batch


def _events(row: _Row, sums: _Sums) -> Iterator[UsageEvent]:
    """Yields a row's event, and then events with no calls for amounts that one can't hold."""
    minute, tenant, key, route, allowed, limit, shadow_denied_by, is_charged = row
    denied_by = None if limit is None else limit.id
    at = datetime.fromtimestamp(minute * 60, UTC)
    parts = _in_parts(sums.amounts or {})
    first, shadows = next(parts, None), shadow_denied_by or None
    yield UsageEvent(
        at,
        tenant,
        key,
        route,
        allowed,
        sums.count,
        sums.units,
        denied_by,
        first,
        shadows,
        limit,
        is_charged,
    )
    for part in parts:
        yield UsageEvent(
            at, tenant, key, route, allowed, 0, 0, denied_by, part, None, None, is_charged
        )


def _in_parts(totals: dict[str, int]) -> Iterator[dict[str, int]]:
    left = dict(totals)
    while left:
        part = {unit: min(left[unit], AMOUNT.most) for unit in islice(left, MAX_AMOUNTS_PER_CHECK)}
        yield part
        left = {unit: rest for unit, total in left.items() if (rest := total - part.get(unit, 0))}

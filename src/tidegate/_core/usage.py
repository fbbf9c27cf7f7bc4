"""Usage, added up by the minute wherever calls are decided, and sent on in batches."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice

import msgspec

from tidegate._core.bounds import Range

EVENTS_PER_BATCH = Range(0, 10_000)
EVENT_COUNT = Range(0, 1_000_000_000)
EVENT_UNITS = Range(0, 1_000_000_000_000)
MAX_ROUTE_LENGTH = 500
MAX_TALLIED_ROWS = 250_000

MINUTE_MS = 60_000


class UsageEvent(msgspec.Struct, gc=False):
    """Calls that had the same outcome, as `POST /v1/ingest` takes them."""

    at: datetime
    tenant_id: str | None
    key_id: str | None
    route: str
    allowed: bool
    count: int
    units: int
    denied_by: str | None = None


_Row = tuple[int, str | None, str | None, str, bool, str | None]


class UsageTally:
    """One project and env's calls. When it is full, calls that need a new row are `dropped`.

    It takes no lock. To send it, put a new tally in its place first.
    """

    __slots__ = ("_capacity", "_rows", "dropped")

    def __init__(self, capacity: int = MAX_TALLIED_ROWS) -> None:
        self.dropped = 0
        self._capacity = capacity
        self._rows: dict[_Row, tuple[int, int]] = {}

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
        denied_by: str | None,
    ) -> None:
        row = (at_ms // MINUTE_MS, tenant_id, key_id, route, allowed, denied_by)
        sums = self._rows.get(row)
        if sums is not None:
            self._rows[row] = (sums[0] + 1, sums[1] + units)
        elif len(self._rows) < self._capacity:
            self._rows[row] = (1, units)
        else:
            self.dropped += 1

    def batches(self, size: int) -> Iterator[list[UsageEvent]]:
        events = (
            UsageEvent(datetime.fromtimestamp(minute * 60, UTC), tenant, key, route, ok, *sums, by)
            for (minute, tenant, key, route, ok, by), sums in self._rows.items()
        )
        while batch := list(islice(events, size)):
            yield batch

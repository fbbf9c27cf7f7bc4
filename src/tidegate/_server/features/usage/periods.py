"""Works out which stored hours and minutes make up the range of a usage report."""

from datetime import datetime
from typing import NamedTuple, Self

from tidegate._core.errors import invalid
from tidegate._core.usage import MINUTE_MS
from tidegate._server.db.schema import milliseconds
from tidegate._server.features.usage.ingest import HOUR_RETENTION_DAYS, MINUTE_RETENTION_DAYS

_HOUR, _DAY = 60, 1_440


class Period(NamedTuple):
    """A range of minutes since the epoch, which leaves out `end`, divided into steps."""

    start: int
    end: int
    step: int
    offset: int
    """How far each step's start is past a multiple of `step`."""

    @classmethod
    def of(cls, start: datetime | None, end: datetime | None, step: int, now_ms: int) -> Self:
        """Returns the minutes that overlap a range, which by default is the last 24 hours."""
        if start and end and start > end:
            raise invalid("from", "must not be after `to`")
        end_ms = milliseconds(end) if end else now_ms + 1
        last = (end_ms - 1) // MINUTE_MS
        first = milliseconds(start) // MINUTE_MS if start else end_ms // MINUTE_MS - _DAY
        offset = 0
        if start and _DAY % step:  # Such steps have no natural place in the calendar.
            offset = (first if step % _HOUR else first - first % _HOUR) % step
        if not end:  # A reporter's clock may be a little ahead.
            last += step - 1 - (last - offset) % step
        return cls(first, max(first, last + 1), step, offset)

    def since(self, minute: int) -> Self:
        return self._replace(start=min(max(self.start, minute), self.end))

    def until(self, minute: int) -> Self:
        return self._replace(end=min(self.end, minute))

    def parts(self) -> list[tuple[int, int, int]]:
        """Returns the `span` of the rows to read, with a start and an end, for each part of it.

        Whole hours are read as such where the step allows, since they are fewer and kept longer.
        """
        first_hour, last_hour = self.start + -self.start % _HOUR, self.end - self.end % _HOUR
        if self.step % _HOUR or first_hour >= last_hour:
            return [(1, self.start, self.end)]
        parts = [
            (1, self.start, first_hour),
            (_HOUR, first_hour, last_hour),
            (1, last_hour, self.end),
        ]
        return [(span, start, end) for span, start, end in parts if start < end]

    def is_pruned(self, now_ms: int) -> bool:
        """Returns whether retention may have removed any of the rows that it needs."""
        days_kept = {1: MINUTE_RETENTION_DAYS, _HOUR: HOUR_RETENTION_DAYS}
        return any(
            start < end and start + span <= now_ms // MINUTE_MS - days_kept[span] * _DAY
            for span, start, end in self.parts()
        )

"""Checks a tenant's statements against a record of every answer that its calls got."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

BOUND_SECONDS = 5
"""A killed node may take this much of its latest use with it."""
IN_FLIGHT_SECONDS = 0.5


class Span(NamedTuple):
    """In monotonic seconds."""

    start: float
    end: float

    def overlaps(self, other):
        return self.start <= other.end and other.start <= self.end


class Call(NamedTuple):
    """A call that was admitted or, if `is_answered` is false, may have been."""

    node: int
    span: Span
    clock: Span
    """The nodes' time before and after it, which tells its period."""
    estimate: int
    amount: int
    """What it came to, after any settle or refund."""
    is_answered: bool = True


@dataclass
class Faults:
    kills: list = field(default_factory=list)
    """Each is a node's number and a time."""
    redis_outages: list = field(default_factory=list)
    database_outages: list = field(default_factory=list)

    def unposted_at(self, at):
        """Returns the span whose use may not have reached the books by this time."""
        span = Span(at - BOUND_SECONDS, at + IN_FLIGHT_SECONDS)
        for outage in reversed(self.database_outages):
            if outage.overlaps(span):
                span = Span(min(span.start, outage.start - BOUND_SECONDS), span.end)
        return span

    def counted(self, call):
        """Returns the least and the most that the books may hold of a call."""
        low, high = sorted((call.estimate, call.amount))
        killed = (self.unposted_at(at) for node, at in self.kills if node == call.node)
        if not call.is_answered or any(call.span.overlaps(each) for each in killed):
            # The books may have seen its refund in the store, although its charge was lost.
            return low - call.estimate, high
        if any(call.span.overlaps(each) for each in self.redis_outages):
            return low, high  # Its settle or refund may not have been applied.
        return call.amount, call.amount


@dataclass
class Tenant:
    id: str
    key: str
    node: int | None
    """The one node that its calls go to, or None for both."""
    is_steady: bool
    """Whether it keeps its plan, and gets no refund."""
    sizes: list
    granted: int = 0
    calls: list = field(default_factory=list)


def problems(tenant, faults, statements, balance, thresholds):
    """Yields each way in which a tenant's books don't balance."""
    bounds = [(call, *faults.counted(call)) for call in tenant.calls]
    doubt = sum(high - low for _, low, high in bounds)
    total = sum(row["used"] for row in statements)
    yield from _outside(total, sum(b[1] for b in bounds), sum(b[2] for b in bounds), "in all")
    for row in statements:
        start, end = (_ms(row[name]) for name in ("period_start", "period_end"))
        inside = [
            low for call, low, _ in bounds if start <= call.clock.start <= call.clock.end < end
        ]
        near = [high for call, _, high in bounds if call.clock.overlaps(Span(start, end - 1))]
        yield from _outside(row["used"], sum(inside), sum(near), f"from {row['period_start']}")
        parts = row["included"], row["credits_used"], row["overage"]
        if row["used"] != sum(parts) or min(parts) < 0:
            yield f"the parts don't add up: {row}"
        if row["included"] > max(tenant.sizes):
            yield f"more is included than any of its plans has: {row}"
        if tenant.is_steady and row["included"] < min(row["used"], tenant.sizes[0]) - doubt:
            yield f"it paid for use that its quota covers: {row}"
    spent = sum(row["credits_used"] for row in statements)
    if abs(max(tenant.granted - spent, 0) - balance) > doubt:
        yield f"{balance} credits are left, but {spent} of {tenant.granted} are on statements"
    sent = Counter((each["percent"], each["period_end"]) for each in thresholds)
    yield from (f"a threshold was sent twice: {name}" for name, times in sent.items() if times > 1)


def _outside(used, least, most, where):
    if used > most:
        yield f"counted twice: {used} used {where}, but at most {most} were admitted"
    if used < least:
        yield f"lost: {used} used {where}, but at least {least} must be counted"


def _ms(text):
    return datetime.fromisoformat(text).timestamp() * 1000

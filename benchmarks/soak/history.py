"""What a soak saw. Times are the client's monotonic seconds."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, NamedTuple

CHECKS = ("shared check", "lone check", "steady check", "reserve")
WRITES = ("event", "run", "usage")
QUOTA, SMALL_QUOTA = 10**12, 500
RESTORED_WITHIN_SECONDS = 5


def counted_limits(request):
    return [limit for limit in request["limits"] if request[f"{limit['scope']}_id"]]


@dataclass
class Call:
    kind: str
    node: int
    path: str
    request: Any
    sent: float
    done: float | None = None
    status: int | None = None
    """None if no answer came. Such a call may or may not have taken effect."""
    reply: Any = None
    found_node: bool = True
    """False if the connection was refused, so that the call surely took no effect."""

    @property
    def is_acknowledged(self):
        return self.status is not None and self.status < 300

    @property
    def is_metered(self):
        return self.kind in CHECKS and self.status == 200 and self.reply["metered"]


class Fault(NamedTuple):
    name: str
    prepared: float
    """From here to `began`, the fault is being brought about."""
    began: float
    held_until: float
    """From here to `ended`, the fault waits for the calls that must succeed in spite of it."""
    ended: float
    recovered: float


class Loss(NamedTuple):
    """Between `began` and `ended`, the counter store lost what it had taken since `safe_until`."""

    safe_until: float
    began: float
    ended: float


class Account(NamedTuple):
    status: dict
    statement: dict
    grants: list


class Probe(NamedTuple):
    """One check of the bystander's spent limit."""

    sent: float
    done: float
    allowed: bool


class Sample(NamedTuple):
    node: int
    born: float
    at: float
    uncounted_calls: int
    resident_bytes: int


class Listing(NamedTuple):
    rows: list
    total: int
    cuts: list
    """For each page, its `hasMore` and whether it had `X-List-Truncated`."""


@dataclass
class History:
    calls: list[Call] = field(default_factory=list)
    """In the order that they were sent."""
    faults: list[Fault] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)

    # What was there at the end.
    lists: dict[str, Listing] = field(default_factory=dict)
    key_codes: dict[str, str | None] = field(default_factory=dict)
    """What verify says of each API key's secret."""
    deliveries: list[tuple[int, str]] = field(default_factory=list)
    """Sequence and event id, in order of arrival."""
    called_runs: list[str] = field(default_factory=list)
    usage: int = 0
    accounts: dict[str, Account] = field(default_factory=dict)
    slots_in_use: int = 0
    is_audit_intact: bool = False

    def of(self, *kinds):
        return [call for call in self.calls if call.kind in kinds]

    def acknowledged(self, *kinds):
        return [call for call in self.of(*kinds) if call.is_acknowledged]

    def during(self, fault, *kinds):
        times = fault.began, fault.held_until
        start, end = (bisect_left(self.calls, at, key=lambda call: call.sent) for at in times)
        return [call for call in self.calls[start:end] if call.kind in kinds]

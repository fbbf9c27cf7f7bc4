"""Tells a vendor's customers what the limits page's rates and quotas mean."""

from collections.abc import Mapping, Sequence
from typing import Any

QUOTAS = """\
A quota is what a plan includes in each billing period, over all of a tenant's keys. Periods repeat
in UTC from the tenant's billing date. What is left at a period's end does not carry over.

A quota with a unit counts the amount of it that each request uses, and any other counts requests.
Use comes from the quota first, and then from any prepaid credits. Credits don't expire. Where a
unit has several quotas, each of them must have room, and credits extend only the longest.

A refusal is a 429 with the code `QUOTA_EXCEEDED`, and costs nothing. A quick retry won't help: wait
for `details.resetsAt`, or get more credits or a larger plan. If the response has no `Retry-After`,
even a new period won't cover that request."""

_ALGORITHMS = {
    "sliding": "**A plain rate**, such as `100/minute`, holds over any span of that length. What "
    "a request spent comes back one window later.",
    "fixed": "**A fixed limit** comes back whole at the end of each window of the clock, in UTC.",
    "calendar": "**A calendar limit** comes back whole at the start of each day, week, month or "
    "year, in UTC. Periods repeat from the time that is shown, or else start at 00:00 on Monday, "
    "the 1st or 1 January.",
    "bucket": "**A burst**, as in `10/second burst 50`, is how much can be spent at once after a "
    "pause. It then refills evenly at the rate.",
    "concurrent": "**A concurrent limit** is how many requests may be in progress at once. A "
    "stream holds its place until it ends.",
}
_UNITS = (
    "**A limit with a unit**, such as `{unit}`, counts the amount of it that each request uses. A "
    "request needs room for an estimate before it runs, and what it really used can replace that "
    "estimate when it ends."
)
_SHADOW = "**A shadow limit** is on trial. It refuses nothing."
_REFUSAL = (
    "A request must fit every limit. If it doesn't, it gets a 429 with the code `RATE_LIMITED`, "
    "and `Retry-After` gives the seconds to wait."
)


def explain_limits(limits: Sequence[Mapping[str, Any]]) -> str:
    """Returns Markdown on the kinds that these encoded limits have, or "" if there are none."""
    algorithms = {limit["algorithm"] for limit in limits}
    notes = [text for name, text in _ALGORITHMS.items() if name in algorithms]
    if units := sorted({limit["unit"] for limit in limits if "unit" in limit}):
        notes.append(_UNITS.format(unit=units[0]))
    if any(limit.get("shadow") for limit in limits):
        notes.append(_SHADOW)
    return "\n".join([_REFUSAL, "", *(f"- {note}" for note in notes)]) if notes else ""

"""Turns the console's readings of a tenant into what its customer may see, in a customer's words.

Shadow limits are dropped here. A limit on each key becomes one meter, that of the fullest key.
"""

from collections import Counter
from typing import NamedTuple

from tidegate._core.limits import Limit
from tidegate._core.rates import window_name
from tidegate._server.console.charts import Chart
from tidegate._server.console.diagnosis import Cause
from tidegate._server.console.meters import CounterRef, Meter, TenantCounters
from tidegate._server.console.readings import Readings
from tidegate._server.portal.links import Grant

_WINDOWS = {"ms": "millisecond", "s": "second", "m": "minute", "h": "hour", "d": "day"}
_NO_KEY = "no key"
_OTHER_LIMITS = "Another limit, such as one on your network address or one that no longer applies"


class Gauge(NamedTuple):
    """Holds a meter, under a label that the session may see."""

    meter: Meter
    allows: str
    """Such as `100 requests per hour`."""
    fullest: str | None
    """Which key the meter is that of, if there are several."""


class Standing(NamedTuple):
    quotas: list[Gauge]
    limits: list[Gauge]
    is_partial: bool
    cause: Cause | None
    refusing: Gauge | None
    """The meter of `cause`."""


def standing_of(grant: Grant, counters: TenantCounters, readings: Readings) -> Standing:
    # The readings of keys come fullest first, and a tenant with no key still has its plan's limits.
    unused = [Meter(each, 0, None, 0) for each in counters.of_subjects([], [], [_NO_KEY])]
    alike: dict[object, list[Meter]] = {}
    for meter in readings.of_keys + unused + readings.of_tenant:
        counter = meter.counter
        if counter.limit.shadow or (counter.is_budget and not (meter.used or "runs" in grant.can)):
            continue
        own_key = counter.subject if counter.set_by == "key" else None
        alike.setdefault((counter.limit, counter.route, own_key), []).append(meter)
    gauges = [_gauge(grant, meters[0], _has_several(meters)) for meters in alike.values()]
    gauges.sort(key=lambda gauge: _place(gauge.meter.counter))
    cause = readings.cause
    return Standing(
        [each for each in gauges if each.meter.quota],
        [each for each in gauges if not each.meter.quota],
        readings.is_partial,
        cause,
        _gauge(grant, cause.meter, True) if cause else None,
    )


def reasons(counters: TenantCounters, chart: Chart) -> list[tuple[str, int]]:
    """Returns why the chart's calls were refused, with how many, the most frequent first."""
    allowance, words = counters.allowance, dict[str, str]()
    for route in counters.policy.routes:
        words |= {limit.id: f"{_reason(limit)} on {route.key}" for limit in route.limits}
    words |= {limit.id: _reason(limit) for limit in allowance.limits}
    for quota in allowance.quotas:
        words[quota.id] = f"Your quota of {_what(quota)} was used up"
    found = Counter[str]()
    for limit_id, calls in chart.denied_by:
        found[words.get(limit_id, _OTHER_LIMITS)] += calls
    if unexplained := chart.denied - found.total():
        found[_OTHER_LIMITS] += unexplained
    return found.most_common()


def _reason(limit: Limit) -> str:
    # With no size, which may have been another when the calls were made.
    who = "A key" if limit.scope == "key" else "Your account"
    return f"{who} reached its limit of {_what(limit)}"


def _gauge(grant: Grant, meter: Meter, has_several: bool) -> Gauge:
    counter, limit = meter.counter, meter.counter.limit
    where = f", on {counter.route}" if counter.route else ""
    # A caller that the vendor's application names is known only by the vendor's own id.
    kind = counter.label.partition(" ")[0]
    is_named = "keys" in grant.can and kind in ("Key", "Client")
    name, fullest = counter.label.removesuffix(where) if is_named else None, None
    if meter.quota:
        label = (limit.unit or "requests").capitalize()
    elif counter.is_budget:
        label = counter.label
    elif counter.subject is None:
        label = "Your whole account"
    elif counter.set_by == "key":
        label = name or "One of your keys"
    else:
        noun = "client" if kind == "Client" else "key"
        label = "Each key or client" if kind == "Client" else "Each key"
        if has_several and meter.used:
            fullest = name or f"The busiest {noun}"
    allows = f"{limit.limit:,} {_what(limit, 'runs' if counter.is_budget else 'requests')}"
    if limit.burst and limit.burst != limit.limit:
        allows += f", with bursts of {limit.burst:,}"
    return Gauge(meter._replace(counter=counter._replace(label=label + where)), allows, fullest)


def _what(limit: Limit, plain: str = "requests") -> str:
    """Says what a limit counts, such as `tokens per minute`."""
    if limit.algorithm == "concurrent":
        return "calls at once"
    return f"{limit.unit or plain} per {limit.period or _window(limit.window_ms)}"


def _window(window_ms: int) -> str:
    name = window_name(window_ms)
    count = name.rstrip("mshd")
    word = _WINDOWS[name.removeprefix(count)]
    return word if count == "1" else f"{count} {word}s"


def _has_several(meters: list[Meter]) -> bool:
    return sum(each.counter.subject != _NO_KEY for each in meters) > 1


def _place(counter: CounterRef) -> tuple[object, ...]:
    """Orders meters by what they count, so that they don't trade places as they move."""
    limit = counter.limit
    kind = counter.is_budget, counter.route or "", counter.subject is None
    return *kind, counter.label, limit.unit or "", limit.window_ms, limit.id

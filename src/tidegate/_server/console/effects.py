"""Says what a change of limits will do to their counters, before it is made."""

from collections.abc import Iterator, Sequence

from tidegate._core.limits import Limit, Limits, Quota
from tidegate._core.operations import compile_limits
from tidegate._core.policy import Allowance
from tidegate._server.console.meters import Meter, limit_rate

_CAPS = {"api_keys": "active keys", "webhooks": "webhooks"}


def limit_text(limit: Limit) -> str:
    rate = limit_rate(limit)
    if isinstance(limit, Quota):
        return f"the quota {rate}"
    for mode in ("sync", "async"):
        if limit.id.startswith(f"workflow-{mode}"):
            return f"{rate} of {mode} runs"
    if limit.id.startswith("ip"):
        return f"{rate} per address"
    return f"{rate} per key" if limit.scope == "key" else f"{rate} for all keys together"


def limits_of(allowance: Allowance) -> Limits:
    return allowance.limits + sum(allowance.workflows.values(), ())


def new_counters(before: Limits, after: Limits) -> list[Limit]:
    """Returns the limits of `after` that count apart from every limit of `before`."""
    kept = set(map(_counter, before))
    return [limit for limit in after if _counter(limit) not in kept]


def allowance_effects(
    before: Allowance, after: Allowance, meters: Sequence[Meter]
) -> Iterator[str]:
    """Yields a sentence for each limit and cap that changes. `meters` are those of `after`."""
    old = {_counter(limit): limit for limit in limits_of(before)}
    for limit in limits_of(after):
        was = old.pop(_counter(limit), None)
        if was is None:
            used = max((each.used for each in meters if each.counter.limit == limit), default=0)
            start = f"goes on from the {used:,} that it counted before" if used else "starts from 0"
            yield f"{limit_text(limit)} is another counter, and {start}."
        elif was != limit:
            yield f"{limit_text(was)} becomes {limit_rate(limit)}, and its usage carries over."
    for limit in old.values():
        yield f"{limit_text(limit)} no longer applies, and its usage does not carry over."
    for name, noun in _CAPS.items():
        if (was_cap := before.caps[name]) != (cap := after.caps[name]):
            kept = " Any above that stay." if cap < was_cap else ""
            yield f"The cap on {noun} goes from {was_cap:,} to {cap:,}.{kept}"


def quota_effects(meters: Sequence[Meter], after: Allowance) -> Iterator[str]:
    """Yields a sentence for each quota that changes. `meters` are those of the present ones."""
    old = {meter.counter.limit.id: meter for meter in meters}
    for quota in after.quotas:
        meter = old.pop(quota.id, None)
        if meter is None:
            yield f"The quota {limit_rate(quota)} applies from now, to its own use alone."
        elif meter.counter.limit != quota:
            left = max(quota.limit - meter.used, 0)
            yield (
                f"The quota {meter.rate} becomes {limit_rate(quota)}. The {meter.used:,} that it "
                f"covered in this period carry over, which leaves {left:,}."
            )
    for meter in old.values():
        yield f"The quota {meter.rate} no longer applies. Its statements and any credits stay."


def _counter(limit: Limit) -> tuple[str, str]:
    """Returns what the store names the limit's counter by."""
    (compiled,) = compile_limits((limit,), True, True, None).counted
    return limit.scope, compiled.counter

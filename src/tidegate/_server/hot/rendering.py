"""Encodes results as JSON verdicts. A plain pass only fills its numbers into a template."""

from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from tidegate._core.algorithms.interface import Reading
from tidegate._core.headers import header_template, template_numbers
from tidegate._core.operations import CompiledLimit, LimitSet, Operation, Result
from tidegate._core.verdict import verdict_fields, verdict_of

_encode = msgspec.json.Encoder().encode
_NUMBER = msgspec.Raw(b"%d")


def render_verdict(result: Result, with_headers: bool = True) -> bytes:
    readings = result.readings
    # After an amend, more than a limit's capacity may be in use although nothing was refused.
    if result.waits or not (result.metered and readings) or result.operation.kind == "amend":
        return _encode(verdict_fields(verdict_of(result), with_headers=with_headers))
    limits, now = result.operation.limits, result.now_ms
    numbers: tuple[int, ...] = (now,)
    for index, capacity in limits.capacities:
        numbers += (capacity - readings[index].used, readings[index].reset_at_ms - now)
    headline = result.headline() if with_headers else None
    periods = result.period_lengths() if limits.with_periods else ()
    if headline is None:
        return _template(limits, periods, None, with_headers) % numbers
    return _template(limits, periods, headline.limit, True) % (numbers + template_numbers(headline))


@lru_cache(maxsize=4096)
def _template(
    limits: LimitSet, periods: tuple[int, ...], headline: CompiledLimit | None, with_headers: bool
) -> bytes:
    """Makes the template with the general encoding, so that the two can't differ."""
    operation = Operation("check", limits, "", None, None, 1)
    blank = verdict_of(Result(operation, True, True, 0, [Reading(0, 0)] * len(limits.counted)))
    fields: dict[str, Any] = verdict_fields(blank, with_headers=False) | {"now_ms": _NUMBER}
    fields["limits"] = [
        replace(state, remaining=_NUMBER, reset_after_ms=_NUMBER) for state in fields["limits"]
    ]
    for index, length in zip(limits.with_periods, periods, strict=True):
        fields["limits"][index] = replace(fields["limits"][index], window_ms=length)
    if with_headers:
        fields["headers"] = {} if headline is None else header_template(limits, periods, headline)
    return _encode(fields)


def render_reserve(result: Result) -> bytes:
    hold = result.operation.hold
    token = hold.token if hold is not None and result.adjustment is not None else None
    return b'%b,"reservation":%b}' % (render_verdict(result)[:-1], _encode(token))


def render_with_applied(result: Result, with_headers: bool = True) -> bytes:
    applied = b"false" if result.adjustment is None else b"true"
    return b'%b,"applied":%b}' % (render_verdict(result, with_headers)[:-1], applied)


def render_batch_item(result: Result) -> bytes:
    has_hold = result.operation.hold is not None
    item = render_with_applied(result, False) if has_hold else render_verdict(result, False)
    if result.quota_uses and not has_hold:  # The SDK needs them to correct a plain check.
        return b'%b,"quota_uses":%b}' % (item[:-1], _encode(result.quota_uses))
    return item


_APPLIED = _encode({"applied": True, "metered": True})


def render_applied(result: Result) -> bytes:
    """Encodes the answer to an operation that has no verdict."""
    operation = result.operation
    has_changed = operation.limits.counted if operation.hold is None else result.adjustment
    applied = result.metered and bool(has_changed)
    return _APPLIED if applied else _encode({"applied": False, "metered": result.metered})

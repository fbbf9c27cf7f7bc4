"""The single checks that the enforcer's decision is made of, and whose headers are sent."""

from collections.abc import Generator
from typing import Any

from msgspec.structs import replace

from tidegate._core.errors import TidegateError
from tidegate._core.operations import LimitSet, Operation, Result
from tidegate._core.refusals import body_too_large
from tidegate._sdk.enforcement.compiled_policy import AddressLimits, CompiledRoute
from tidegate._sdk.enforcement.outcome import Outcome
from tidegate._sdk.enforcement.request import Request, json_length
from tidegate._sdk.enforcement.steps import MeasureBody, Step
from tidegate._sdk.leases import DEFAULT_LEASE_SECONDS, new_hold


def check_address(
    by_address: AddressLimits, namespace: str, address: str, route: CompiledRoute, outcome: Outcome
) -> Generator[Step, Any, bool]:
    """Charges the client's address, and says whether that was allowed."""
    limits, overflow = by_address
    check = Operation("check", limits, namespace, None, address, 1, route.on_failure)
    result: Result
    if overflow or route.needs_response:
        result = yield from check_in_parts(check, overflow, outcome, of_address=True)
    else:
        result = yield check
        if limits.shadows:
            outcome.shadow_denied_by = result.shadow_denied_by
    outcome.result = result
    return result.allowed


def check_body(request: Request, most: int | None) -> Generator[Step, Any, TidegateError | None]:
    """Returns the refusal of a JSON body that has more than `most` bytes."""
    if most is None:
        return None
    length = json_length(request.headers)
    too_large = (yield MeasureBody(most)) if length is None else length > most
    return body_too_large(most) if too_large else None


def check_in_parts(
    check: Operation, overflow: list[LimitSet], outcome: Outcome, *, of_address: bool
) -> Generator[Step, Any, Result]:
    """Checks the overflow and then the rest. Returns the refusal, or the part with least left.

    The plan's limits come last, so that a refusal by a route's own never spends them. If the
    outcome has a settlement, each part joins it, and one with concurrent limits is a reserve.
    """
    results: list[Result] = []
    settlement = outcome.settlement
    for limits in (*overflow, check.limits):
        part = check if limits is check.limits else replace(check, limits=limits)
        if limits.has_slots:
            part = replace(part, kind="reserve", hold=new_hold(DEFAULT_LEASE_SECONDS * 1000))
        reservation = None if settlement is None else settlement.open(part, of_address=of_address)
        result: Result = yield part
        if reservation is not None:
            reservation.start(result)
        outcome.shadow_denied_by += result.shadow_denied_by
        if not result.allowed:
            return result
        results.append(result)
    if not overflow:
        return result
    return min((each for each in results if each.headline()), key=_left, default=result)


def choose_headers(outcome: Outcome, result: Result, route: CompiledRoute | None) -> None:
    """A caller paces itself by its plan, unless the route's own address limit has less left."""
    if not result.operation.limits.enforced:
        outcome.result = outcome.result or result
    elif not (route and route.has_own_address_limits and outcome.result) or _left(result) <= _left(
        outcome.result
    ):
        outcome.result = result


def _left(result: Result | None) -> int:
    headline = None if result is None else result.headline()
    return 0 if headline is None else headline.remaining

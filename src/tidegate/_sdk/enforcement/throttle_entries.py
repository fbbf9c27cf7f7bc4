"""Turns the arguments of `@throttle` into the table that a policy's `routes` would hold."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypeVar, get_args

from tidegate._core.bounds import CHECK_COST
from tidegate._core.limits import encode_limit
from tidegate._core.policy.fields import Problems, read_choice, read_integer
from tidegate._core.policy.limit_lists import read_limits
from tidegate._core.policy.refunds import read_refund_on
from tidegate._sdk.enforcement.request import Request

T = TypeVar("T")

OfRequest = Callable[[Request], T | Awaitable[T]]
Scope = Literal["ip", "key", "tenant"]

GivenRate = str | OfRequest[str] | None
Per = Scope | OfRequest[str | None]
GivenCost = int | OfRequest[int]
When = OfRequest[object] | None
GivenRefunds = Sequence[int | str] | int | None


def throttle_entry(rate: object, per: object, cost: object, refund_on: object) -> dict[str, Any]:
    """Takes no functions. Raises VALIDATION_FAILED at each argument that is wrong."""
    with Problems() as problems:
        scope = read_choice(per, get_args(Scope), "per", problems)
        entry: dict[str, Any] = {"cost": read_integer(cost, CHECK_COST, "cost", problems)}
        entry["refund_on"] = read_refund_on(refund_on, "refund_on", problems)
        limits = () if rate is None else read_limits(rate, "rate", problems)
    # With no id, each limit gets one from the name of the route that the handler turns out to have.
    own = {"id": None, "scope": "tenant" if scope == "tenant" else "key"}
    entry["ip" if scope == "ip" else "limits"] = [encode_limit(limit) | own for limit in limits]
    return entry

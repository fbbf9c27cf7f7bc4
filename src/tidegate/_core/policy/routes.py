"""Reads what a policy says about one route."""

from typing import Any, cast, get_args

import msgspec

from tidegate._core.bounds import CHECK_COST
from tidegate._core.errors import TidegateError
from tidegate._core.limits import Limit, Limits, encode_limits
from tidegate._core.operations import OnFailure
from tidegate._core.permissions import MAX_PERMISSIONS, PERMISSION_RULE, is_permission
from tidegate._core.policy.fields import (
    Problems,
    entries,
    read_boolean,
    read_choice,
    read_fields,
    read_integer,
)
from tidegate._core.policy.limit_lists import read_limits
from tidegate._core.policy.refunds import RefundOn, read_refund_on
from tidegate._core.policy.templates import route_name
from tidegate._core.units import read_amounts

_FIELDS = (
    "ip",
    "limits",
    "cost",
    "amounts",
    "refund_on",
    "on_failure",
    "exempt",
    "public",
    "requires",
)


class Route(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    method: str
    template: str
    ip: Limits = ()
    limits: Limits = ()
    cost: int = 1
    amounts: tuple[tuple[str, int], ...] = ()
    refund_on: RefundOn | None = None
    """None follows the default."""
    on_failure: OnFailure | None = None
    exempt: bool = False
    public: bool = False
    requires: tuple[str, ...] = ()
    """The permissions that this route names. `RequiredPermissions` adds up a request's."""

    @property
    def key(self) -> str:
        """The route's name in the policy, such as `POST /exports/{id}`."""
        return f"{self.method} {self.template}"

    def document(self) -> dict[str, Any]:
        fields = {
            "ip": encode_limits(self.ip) or None,
            "limits": encode_limits(self.limits) or None,
            "cost": None if self.cost == 1 else self.cost,
            "amounts": dict(self.amounts) or None,
            "refund_on": None if self.refund_on is None else list(self.refund_on),
            "on_failure": self.on_failure,
            "exempt": self.exempt or None,
            "public": self.public or None,
            "requires": list(self.requires) or None,
        }
        return {name: value for name, value in fields.items() if value is not None}


def read_route(method: str, template: str, table: object, place: str, problems: Problems) -> Route:
    fields = read_fields(table, _FIELDS, place, problems)
    name = route_name(method, template)
    on_failure = None
    if "on_failure" in fields:
        at = f"{place}.on_failure"
        on_failure = read_choice(fields["on_failure"], get_args(OnFailure), at, problems)
    route = Route(
        method=method,
        template=template,
        ip=read_address_limits(fields.get("ip", []), f"{place}.ip", problems, f"ip-{name}"),
        limits=read_limits(
            fields.get("limits", []), f"{place}.limits", problems, name=name, may_be_empty=True
        ),
        cost=read_integer(fields.get("cost", 1), CHECK_COST, f"{place}.cost", problems),
        amounts=_read_amounts(fields.get("amounts"), f"{place}.amounts", problems),
        refund_on=read_refund_on(fields.get("refund_on"), f"{place}.refund_on", problems),
        on_failure=cast(OnFailure | None, on_failure),
        exempt=read_boolean(fields.get("exempt", False), f"{place}.exempt", problems),
        public=read_boolean(fields.get("public", False), f"{place}.public", problems),
        requires=_read_requires(fields.get("requires", []), f"{place}.requires", problems),
    )
    if route.requires and (route.public or route.exempt):
        other = "public" if route.public else "exempt"
        problems.add(f"{place}.requires", f"can't go with {other}, which lets anyone in")
    if route.exempt and (route.ip or route.limits or route.cost != 1 or route.amounts):
        problems.add(
            f"{place}.exempt", "counts nothing, so it can't go with ip, limits, cost or amounts"
        )
    return route


def combine(first: Route, second: Route) -> Route:
    """Returns `first` with the limits of `second` too, and the higher cost and amounts."""
    return msgspec.structs.replace(
        first,
        ip=_union(first.ip + second.ip),
        limits=_union(first.limits + second.limits),
        cost=max({first.cost, second.cost} - {1}, default=1),
        amounts=tuple(dict(sorted(first.amounts + second.amounts)).items()),
        refund_on=second.refund_on if first.refund_on is None else first.refund_on,
        exempt=False,
    )


def _union(limits: Limits) -> Limits:
    """Returns one limit for each id: the smallest, and an enforced one before a shadow."""
    by_id: dict[str, Limit] = {}
    for limit in limits:
        other = by_id.get(limit.id, limit)
        kept = min(other, limit, key=lambda each: (each.shadow, each.limit))
        if other.burst and limit.burst and other.shadow == limit.shadow:
            kept = msgspec.structs.replace(kept, burst=min(other.burst, limit.burst))
        by_id[limit.id] = kept
    return tuple(by_id.values())


def _read_amounts(table: object, place: str, problems: Problems) -> tuple[tuple[str, int], ...]:
    given = {unit.strip().lower(): amount for unit, amount in entries(table, place, problems)}
    try:
        return tuple(sorted(read_amounts(given, place).items()))
    except TidegateError as error:
        for at, (problem,) in error.details["fieldErrors"].items():
            problems.add(at, problem)
        return ()


def _read_requires(value: object, place: str, problems: Problems) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or len(names) > MAX_PERMISSIONS:
        problems.add(place, f'must be a list of at most {MAX_PERMISSIONS} names, such as ["write"]')
        return ()
    required = set()
    for index, name in enumerate(names):
        if isinstance(name, str) and is_permission(name.strip()):
            required.add(name.strip())
        else:
            problems.add(f"{place}.{index}", PERMISSION_RULE)
    return tuple(sorted(required))


def read_address_limits(value: object, place: str, problems: Problems, name: str) -> Limits:
    limits = read_limits(value, place, problems, name=name, scopes=("key",), may_be_empty=True)
    if any(limit.unit for limit in limits):
        problems.add(place, "can't have a unit, since only a caller's checks have amounts")
    return limits

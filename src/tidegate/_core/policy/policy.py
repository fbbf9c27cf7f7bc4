"""A policy: the default limits, the plans and the routes."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from tidegate._core.errors import TidegateError, invalid
from tidegate._core.limits import Limits, encode_limits, group_of, set_problem
from tidegate._core.policy.address_rules import (
    ADDRESS_RULE_FIELDS,
    AddressRules,
    read_address_rules,
)
from tidegate._core.policy.fields import Problems, advice, entries, inside, read_fields, shown
from tidegate._core.policy.files import parse_file, policy_file
from tidegate._core.policy.layers import PLAN_FIELDS, Layer, read_layer
from tidegate._core.policy.refunds import RefundOn, read_refund_on
from tidegate._core.policy.resolving import resolve
from tidegate._core.policy.routes import Route, read_address_limits, read_route
from tidegate._core.policy.templates import parse_policy_route, shape
from tidegate._core.typos import intended_word
from tidegate._core.units import unit_problem

if TYPE_CHECKING:
    from _typeshed import StrPath

MAX_PLANS = 200
MAX_ROUTES = 2_000
MAX_UNITS = 200

_DEFAULT_IP = "120/minute"
_INHERITED = read_layer(
    {
        "limits": "1000/hour",
        "tenant_multiplier": 5,
        "caps": {"api_keys": 25, "webhooks": 50},
        "workflows": {"sync": "30/minute", "async": "300/minute"},
    },
    "",
    Problems(),
)
_is_plan_name = re.compile(r"\w[\w .+-]{0,63}").fullmatch
_ABOVE_TABLES = {"units": "belongs at the top of the file, above every [table]"}
_NOT_PER_PLAN = _ABOVE_TABLES | {
    "refund_on": "is not set per plan; set it under [default], or on a route",
    "ip": "is not set per plan, since it applies before the caller is known",
    **dict.fromkeys(ADDRESS_RULE_FIELDS, "is not set per plan; set it under [default]"),
}


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The default limits, plans and routes. `load` and `from_dict` make one, or name each error.

    The fields are Tidegate's own, and may change. `document` gives the content as plain data.
    """

    default: Layer
    ip: Limits
    plans: Mapping[str, Layer]
    routes: tuple[Route, ...]
    units: tuple[str, ...] = ()
    refund_on: RefundOn = ()
    address_rules: AddressRules = field(default_factory=AddressRules)

    @classmethod
    def load(cls, path: "StrPath") -> Self:
        """Reads the policy in a TOML or JSON file of at most 1 MB."""
        with policy_file(path) as data:
            return cls.from_dict(parse_file(data))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Reads the policy in data of the file's shape."""
        if not isinstance(data, Mapping):
            raise invalid("policy", "must be a table")
        with Problems() as problems:
            known = ("ip", *ADDRESS_RULE_FIELDS, "refund_on", *PLAN_FIELDS)
            misplaced = dict.fromkeys(known, "belongs under [default]")
            top = read_fields(
                data, ("units", "default", "plans", "routes"), "", problems, misplaced
            )
            default = read_fields(top.get("default"), known, "default", problems, _ABOVE_TABLES)
            policy = cls(
                default=read_layer(default, "default", problems).over(_INHERITED),
                ip=read_address_limits(
                    default.get("ip", _DEFAULT_IP), "default.ip", problems, "ip"
                ),
                address_rules=read_address_rules(default, problems),
                plans=_read_plans(top.get("plans"), problems),
                routes=_read_routes(top.get("routes"), problems),
                refund_on=read_refund_on(default.get("refund_on"), "default.refund_on", problems)
                or (),
                units=_read_units(top.get("units", []), problems),
            )
            policy._check_bounds(problems)
        return policy

    def document(self) -> dict[str, Any]:
        """Returns the canonical JSON form, which `from_dict` reads back as an equal policy."""
        refunds = {"refund_on": list(self.refund_on)} if self.refund_on else {}
        addresses = {"ip": encode_limits(self.ip)} | self.address_rules.document()
        return ({"units": list(self.units)} if self.units else {}) | {
            "default": self.default.document() | addresses | refunds,
            "plans": {name: plan.document() for name, plan in self.plans.items()},
            "routes": {route.key: route.document() for route in self.routes},
        }

    def _plan_name(self, given: str | None) -> str | None:
        """Returns the plan's key in `plans`, whatever its case, or None for the default.

        Raises VALIDATION_FAILED at `plan` for an unknown one.
        """
        name = "default" if given is None else _plan_spelling(given)
        if name in self.plans:
            return name
        if name != "default":
            hint = advice(name, [*self.plans, "default"])
            raise invalid("plan", f"{shown(given)!r} is not a plan of this policy; {hint}")
        return None

    def _unit_problem(self, units: Iterable[str | None]) -> str | None:
        """Names the first of these units that the policy does not declare, if there is one."""
        for unit in units:
            if unit is not None and unit not in self.units:
                meant = intended_word(unit, self.units)
                hint = f"did you mean {meant!r}?" if meant else "add it to the policy's units"
                return f"the unit {unit!r} is not declared; {hint}"
        return None

    def _routes_that_may_clash(self, limits: Limits) -> list[Route]:
        """Returns a few routes. Limits that fit beside theirs fit beside every route's."""
        rivals = self._rival_routes
        claims = [("count", "")] + [("id", each.id) for each in limits]
        claims += [("group", group_of(each)) for each in limits]
        return [*dict.fromkeys(rivals[claim] for claim in claims if claim in rivals)]

    @cached_property
    def _rival_routes(self) -> dict[tuple[str, str], Route]:
        """Holds the route with most limits, that with most of each group, and one with each id."""
        rivals: dict[tuple[str, str], Route] = {}
        most: Counter[tuple[str, str]] = Counter()
        for route in self.routes:
            claims = Counter({("count", ""): len(route.limits)})
            claims.update(("group", group_of(limit)) for limit in route.limits)
            claims.update(("id", limit.id) for limit in route.limits)
            for claim, count in claims.items():
                if count > most[claim]:
                    rivals[claim], most[claim] = route, count
        return rivals

    def _check_bounds(self, problems: Problems) -> None:
        for name in (None, *self.plans):
            try:
                resolve(self, name)
            except TidegateError as error:
                place = "default" if name is None else f"plans.{name}"
                ((field, (cause,)),) = error.details["fieldErrors"].items()
                problems.add(f"{place}.{field}", cause)
        for route in self.routes:
            place = f"routes.{route.key}"
            if route.ip and (problem := set_problem(self.ip + route.ip)):
                problems.add(f"{place}.ip", f"with the default's, {problem}")
            if problem := self._unit_problem(limit.unit for limit in route.limits):
                problems.add(f"{place}.limits", problem)
            for unit, _ in route.amounts:
                if problem := self._unit_problem([unit]):
                    problems.add(f"{place}.amounts.{unit}", problem)


def parse_policy(data: bytes) -> Policy:
    """Reads the policy in the bytes of a TOML or JSON file."""
    return Policy.from_dict(parse_file(data))


def _plan_spelling(name: str) -> str:
    return " ".join(name.casefold().split())


def _read_units(given: object, problems: Problems) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or len(names) > MAX_UNITS:
        problems.add("units", f'must be a list of at most {MAX_UNITS} names, such as ["tokens"]')
        return ()
    units = []
    for index, name in enumerate(names):
        unit = name.strip().lower() if isinstance(name, str) else name
        if problem := unit_problem(unit):
            problems.add(f"units.{index}", problem)
        else:
            units.append(unit)
    return tuple(dict.fromkeys(units))


def _read_plans(table: object, problems: Problems) -> dict[str, Layer]:
    plans: dict[str, Layer] = {}
    for given, plan in entries(table, "plans", problems):
        name, place = _plan_spelling(given), inside("plans", given)
        if len(plans) == MAX_PLANS:
            problems.add("plans", f"must hold at most {MAX_PLANS} plans")
            break
        if not _is_plan_name(name):
            problems.add(place, "must be named by 1 to 64 letters, digits, spaces or . _ + -")
        elif name == "default":
            problems.add(place, "is not a plan; write [default] for tenants with no plan")
        elif name in plans:
            problems.add(place, "is given twice; plan names ignore case")
        else:
            fields = read_fields(plan, PLAN_FIELDS, place, problems, _NOT_PER_PLAN)
            plans[name] = read_layer(fields, place, problems)
    return plans


def _read_routes(table: object, problems: Problems) -> tuple[Route, ...]:
    routes: dict[tuple[str, str], Route] = {}
    for given, fields in entries(table, "routes", problems):
        place = inside("routes", given)
        try:
            methods, template = parse_policy_route(given)
        except ValueError as problem:
            problems.add(place, str(problem))
            continue
        if len(routes) + len(methods) > MAX_ROUTES:
            problems.add("routes", f"must hold at most {MAX_ROUTES:,} routes")
            break
        # It is read once, so its methods get the same limit ids, and share their counters.
        shared = read_route(",".join(methods), template, fields, place, problems)
        for route in (replace(shared, method=method) for method in methods):
            first = routes.setdefault((route.method, shape(template)), route)
            if first is not route:
                problems.add(place, f"matches the same requests as {first.key!r}")
    # Sorted, because a database may reorder a stored document's keys.
    return tuple(sorted(routes.values(), key=lambda route: (route.template, route.method)))


_PAID_WORKFLOWS = {"sync": "1500/minute", "async": "15000/minute"}
BUILT_IN_POLICY = Policy.from_dict(
    {
        "plans": {
            "trial": {"limits": "100/hour"},
            "starter": {"limits": "500/hour", "workflows": _PAID_WORKFLOWS},
            "essentials": {"limits": "2000/hour", "workflows": _PAID_WORKFLOWS},
            "command": {"limits": "10000/hour", "workflows": _PAID_WORKFLOWS},
            "enterprise": {"limits": "20000/hour", "workflows": _PAID_WORKFLOWS},
        }
    }
)

"""Works out what one caller may do, from a policy, a plan and overrides."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from tidegate._core.bounds import LIMIT_SIZE
from tidegate._core.errors import invalid
from tidegate._core.limits import Limits, set_problem
from tidegate._core.policy.layers import Layer
from tidegate._core.policy.routes import Route
from tidegate._core.rates import window_name

if TYPE_CHECKING:
    from tidegate._core.policy.policy import Policy


class Allowance(msgspec.Struct, frozen=True, kw_only=True):
    limits: Limits
    """One check: the key limits, the tenant's, then the route's."""
    cost: int
    """The cost of that check. At 0, the route is free and the check only supplies headers."""
    caps: Mapping[str, int]
    """`api_keys` and `webhooks`."""
    workflows: Mapping[str, Limits]
    """The tenant's budgets, `sync` and `async`."""


def resolve(
    policy: "Policy",
    plan: str | None = None,
    tenant: Layer | None = None,
    key: Layer | None = None,
    route: Route | None = None,
) -> Allowance:
    """Returns what a key of a tenant on `plan` may do, on `route` if one is given.

    Raises VALIDATION_FAILED at `plan` if the plan is unknown, and at `limits` if they can't be
    one check. With no `route`, they must also fit beside the limits of each of the policy's.
    """
    name = policy._plan_name(plan)
    layer = policy.default if name is None else policy.plans[name].over(policy.default)
    if tenant is not None:
        layer = tenant.over(layer)
    assert layer.limits is not None and layer.tenant_multiplier is not None
    per_key = tuple(limit for limit in layer.limits if limit.scope == "key")
    per_tenant = tuple(limit for limit in layer.limits if limit.scope == "tenant")
    twins = _twins(per_key, layer.tenant_multiplier, {limit.id for limit in per_tenant})
    limits = ((key and key.limits) or per_key) + twins + per_tenant

    if problem := set_problem(limits):
        raise invalid("limits", f"with their tenant twins, {problem}" if twins else problem)
    ids = [limit.id for limit in limits]
    for other in policy._routes_that_may_clash(ids) if route is None else [route]:
        if problem := set_problem(limits + other.limits):
            raise invalid("limits", f"with tenant twins and the route {other.key!r}, {problem}")

    cost = 1 if route is None else route.cost
    if route is not None and route.limits:
        own = tuple(replace(limit, cost=limit.cost or 1) for limit in route.limits)
        limits, cost = (limits + own, cost) if cost else (own, 1)
    return Allowance(
        limits=limits, cost=cost, caps=dict(layer.caps), workflows=dict(layer.workflows)
    )


def _twins(per_key: Limits, multiplier: int, written_ids: set[str]) -> Limits:
    """A tenant limit that is written out under a twin's id takes that twin's place."""
    twins = []
    for index, limit in enumerate(per_key if multiplier else ()):
        nth = sum(earlier.window_ms == limit.window_ms for earlier in per_key[: index + 1])
        twin_id = f"tenant{f'-{nth}' if nth > 1 else ''}.{window_name(limit.window_ms)}"
        if twin_id not in written_ids:
            size = min(limit.limit * multiplier, LIMIT_SIZE.most)
            twins.append(replace(limit, id=twin_id, limit=size, scope="tenant"))
    return tuple(twins)

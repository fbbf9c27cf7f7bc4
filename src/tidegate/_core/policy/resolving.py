"""Works out what one caller may do, from a policy, a plan and overrides."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from tidegate._core.bounds import LIMIT_SIZE, UNIT_LIMIT_SIZE
from tidegate._core.errors import invalid
from tidegate._core.limits import Limit, Limits, counts_requests, generated_id, set_problem
from tidegate._core.policy.layers import Layer
from tidegate._core.policy.routes import Route
from tidegate._core.quotas import Quotas

if TYPE_CHECKING:
    from tidegate._core.policy.policy import Policy


class Allowance(msgspec.Struct, frozen=True, kw_only=True):
    limits: Limits
    """One check: the key limits, the tenant's, then the route's."""
    quotas: Quotas
    """The tenant's quotas that are charged in that check."""
    cost: int
    """The cost of that check. At 0, the route is free and the check only supplies headers."""
    caps: Mapping[str, int]
    """The caps on `api_keys` and on `webhooks`."""
    workflows: Mapping[str, Limits]
    """The tenant's budgets, `sync` and `async`."""


def resolve(
    policy: "Policy",
    plan: str | None = None,
    tenant: Layer | None = None,
    key: Layer | None = None,
    route: Route | None = None,
    *,
    in_one_check: bool = True,
) -> Allowance:
    """Returns what a key of a tenant on `plan` may do, on `route` if one is given.

    Raises VALIDATION_FAILED at `plan` if the plan is unknown, and at `limits` if they can't be
    one check or have an undeclared unit. With no `route`, they must also fit beside the limits of
    each of the policy's. Without `in_one_check`, they need not fit beside the route's.
    """
    name = policy._plan_name(plan)
    layer = policy.default if name is None else policy.plans[name].over(policy.default)
    if tenant is not None:
        layer = tenant.over(layer)
    assert layer.limits is not None and layer.tenant_multiplier is not None
    per_key = tuple(limit for limit in layer.limits if limit.scope == "key")
    per_tenant = tuple(limit for limit in layer.limits if limit.scope == "tenant")
    twins = _twins(per_key, layer.tenant_multiplier, {limit.id for limit in per_tenant})
    limits = (per_key if key is None or key.limits is None else key.limits) + twins + per_tenant

    of_route = () if route is None else route.limits
    if problem := policy._unit_problem(limit.unit for limit in per_key + limits + of_route):
        raise invalid("limits", problem)
    quotas = layer.quotas or ()
    if problem := policy._unit_problem(quota.unit for quota in quotas):
        raise invalid("quotas", problem)
    if problem := set_problem(limits):
        raise invalid("limits", f"with their tenant twins, {problem}" if twins else problem)
    if quotas and (problem := set_problem(limits + quotas)):
        raise invalid("quotas", f"with the limits and their tenant twins, {problem}")
    for other in policy._routes_that_may_clash(limits + quotas) if route is None else [route]:
        if in_one_check and (problem := set_problem(limits + quotas + other.limits)):
            raise invalid("limits", f"with tenant twins and the route {other.key!r}, {problem}")

    cost = 1 if route is None else route.cost
    if route is not None:
        own = tuple(
            replace(each, cost=each.cost or 1) if counts_requests(each) else each
            for each in of_route
        )
        # A free route spends no requests of the plan. Its own limits, amounts and slots count.
        others = tuple(limit for limit in limits if not counts_requests(limit)) + own
        on_units = tuple(quota for quota in quotas if quota.unit)
        charges = own or any(e.unit in (None, *dict(route.amounts)) for e in others + on_units)
        if charges and not cost:
            limits, quotas, cost = others, on_units, 1
        else:
            limits += own
    if tenant is not None and tenant.boost > 1:
        limits = tuple(_multiplied(limit, tenant.boost) for limit in limits)
    return Allowance(
        limits=limits,
        quotas=quotas,
        cost=cost,
        caps=dict(layer.caps),
        workflows=dict(layer.workflows),
    )


def quotas_of(policy: "Policy", plan: str | None, tenant: Layer | None) -> Quotas:
    """Returns a tenant's quotas. A plan that the policy lacks counts as the default."""
    layers = (tenant, policy.plans.get(plan or ""), policy.default)
    return next((e.quotas for e in layers if e is not None and e.quotas is not None), ())


def _twins(per_key: Limits, multiplier: int, written_ids: set[str]) -> Limits:
    """Returns a tenant's limit for each key limit, unless one is written out under its id."""
    twins = []
    alike: Counter[str] = Counter()
    for limit in per_key if multiplier else ():
        twin_id = generated_id(limit, "tenant")
        alike[twin_id] += 1
        if (nth := alike[twin_id]) > 1:
            twin_id = generated_id(limit, f"tenant-{nth}")
        if twin_id not in written_ids:
            twins.append(replace(_multiplied(limit, multiplier), id=twin_id, scope="tenant"))
    return tuple(twins)


def _multiplied(limit: Limit, factor: int) -> Limit:
    most = (UNIT_LIMIT_SIZE if limit.unit or limit.period else LIMIT_SIZE).most
    burst = limit.burst and min(limit.burst * factor, most)
    return replace(limit, limit=min(limit.limit * factor, most), burst=burst)

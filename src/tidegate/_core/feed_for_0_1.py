"""Rewrites the feed for SDKs of release 0.1, which can enforce only the limits that it knew.

The other limits are left out. A set that ends up empty would inherit another in such an SDK, so it
is sent as the largest rate instead. Imported keys are left out, and restricted keys are sent as
revoked, since such an SDK would let them do everything.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from tidegate._core.api_keys import KeyRecord, TenantRecord, is_imported
from tidegate._core.bounds import LIMIT_SIZE, MAX_LIMITS_PER_UNIT, WINDOW_MS
from tidegate._core.feed import FeedPage
from tidegate._core.limits import Limit, Scope, encode_limit, generated_id, is_known_to_0_1
from tidegate._core.policy.matching import RouteSet
from tidegate._core.policy.routes import Route

_Table = Mapping[str, Any]

_PLACES_NAMED = 5
_FIELDS_IN_0_1 = {"limits", "ip", "tenant_multiplier", "caps", "workflows"} | {
    "cost",
    "on_failure",
    "exempt",
    "public",
}


def page_for_0_1(page: FeedPage) -> FeedPage:
    """Returns the page as version 1 of the feed."""
    return replace(
        page,
        version=1,
        policy=page.policy and _policy(page.policy),
        tenants=[_tenant(tenant) for tenant in page.tenants],
        keys=[_key(key) for key in page.keys if not is_imported(key.digest)],
    )


def notice_for_0_1(policy: _Table) -> str | None:
    """Says what SDKs of release 0.1 will not enforce of a policy's document, if anything."""
    places = list(_changed_places(policy))
    if not places:
        return None
    more = len(places) - _PLACES_NAMED
    listed = ", ".join(places[:_PLACES_NAMED]) + (f" and {more:,} more" if more > 0 else "")
    return (
        f"SDKs of release 0.1 can't enforce all of {listed}. Their feed leaves out what they "
        "don't know, and gives an empty or unlimited set the largest rate."
    )


def _changed_places(policy: _Table) -> Iterator[str]:
    sent = _policy(policy)
    tables = [("default", policy["default"], sent["default"])]
    for group in ("plans", "routes"):
        tables += [(f"{group}.{n}", each, sent[group][n]) for n, each in policy[group].items()]
    for place, whole, reduced in tables:
        yield from (f"{place}.{field}" for field in whole if whole[field] != reduced.get(field))


def _policy(policy: _Table) -> dict[str, Any]:
    routes = {name: _route(route) for name, route in policy["routes"].items()}
    for name in _open_but_guarded(policy["routes"]):
        routes[name] = {k: v for k, v in routes[name].items() if k not in ("public", "exempt")}
    # The largest rate for a key brings a twin for its tenant, and both must fit beside any route.
    twin_id = generated_id(_largest("key"), "tenant")
    has_room = all(
        len(limits) <= MAX_LIMITS_PER_UNIT - 2 and all(each["id"] != twin_id for each in limits)
        for limits in (route.get("limits", []) for route in routes.values())
    )
    scope: Scope = "key" if has_room else "tenant"
    return {
        "default": _layer(policy["default"], scope),
        "plans": {name: _layer(plan, scope) for name, plan in policy["plans"].items()},
        "routes": routes,
    }


def _open_but_guarded(routes: _Table) -> list[str]:
    """Names the routes on which a restricted key could pass as no key, and so evade `requires`."""

    def bare(name: str) -> Route:
        method, template = name.split(" ", 1)
        return Route(method=method, template=template)

    guarded = RouteSet(bare(name) for name, route in routes.items() if "requires" in route)
    open_routes = (name for name, route in routes.items() if route.keys() & {"public", "exempt"})
    return [name for name in open_routes if any(guarded.outranked_by(bare(name)))]


def _route(route: _Table) -> dict[str, Any]:
    fields = {name: value for name, value in route.items() if name in _FIELDS_IN_0_1}
    fields["ip"] = _known(route.get("ip", []))
    # In 0.1 a plan has at least one limit, so a route has room for one fewer.
    fields["limits"] = _known(route.get("limits", []))[: MAX_LIMITS_PER_UNIT - 1]
    return {name: value for name, value in fields.items() if value != []}


def _layer(layer: _Table, scope: Scope) -> dict[str, Any]:
    fields = {name: value for name, value in layer.items() if name in _FIELDS_IN_0_1}
    if "limits" in layer:
        fields["limits"] = _known(layer["limits"]) or [encode_limit(_largest(scope))]
    if "ip" in layer:
        fields["ip"] = _known(layer["ip"])
    if "workflows" in layer:
        fields["workflows"] = {
            mode: _known(limits) or [encode_limit(_largest("tenant"))]
            for mode, limits in layer["workflows"].items()
        }
    return fields


def _tenant(tenant: TenantRecord) -> TenantRecord:
    tenant = replace(tenant, boost=1, boost_ends_ms=0, billing_anchor=None, billing=None)
    if not tenant.overrides:
        return tenant
    return replace(tenant, overrides=_layer(tenant.overrides, "tenant"))


def _key(key: KeyRecord) -> KeyRecord:
    if key.permissions is not None:
        key = replace(key, revoked=True, permissions=None)
    if is_imported(key.previous_digest):
        key = replace(key, previous_digest=None)
    if key.limits is None:
        return key
    known = tuple(limit for limit in key.limits if is_known_to_0_1(encode_limit(limit)))
    return replace(key, limits=known or (_largest("key"),))


def _known(limits: list[_Table] | str) -> list[_Table]:
    return [] if isinstance(limits, str) else [each for each in limits if is_known_to_0_1(each)]


def _largest(scope: Scope) -> Limit:
    size, window_ms = LIMIT_SIZE.most, WINDOW_MS.least
    return Limit(id=f"unlimited-{scope}.1s", limit=size, window_ms=window_ms, scope=scope)

"""Finds what is valid in a policy, but is unlikely to do what its author meant."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, islice
from math import ceil

from tidegate._core.limits import Limit, Limits, counts_requests, encode_limit
from tidegate._core.policy.fields import inside
from tidegate._core.policy.files import parse_file
from tidegate._core.policy.policy import Policy
from tidegate._core.policy.requirements import RequiredPermissions
from tidegate._core.policy.templates import PARAMETER
from tidegate._core.rates import rate_text, rate_warning, window_name

MAX_POLICY_WARNINGS = 100

# Other routers' ways to write a parameter, which a template takes as plain text.
_CATCH_ALL = re.compile(r"\[\[?\.\.\.(\w+)\]\]?")
_FOREIGN_PARAMETER = re.compile(
    r"\[\[?([A-Za-z_]\w*)\]\]?"
    r"|(?<=/):([A-Za-z_]\w*(?:-\w+)*)"
    r"|\$\{(\w+)\}"
    r"|(?<=/)\$(?!(?:metadata|batch|count|value|ref)\b)([A-Za-z_]\w*)"  # Those five are OData's.
)
_IN_LIMITS = re.compile(r"(?i)^(default|plans\..+)\.limits(\.[0-9]+)?(\.rate)?$")
_MONTHLY = re.compile(r"(?i)(/|per|\s(an?|each|every))\s*1?\s*(mo|mos|mon|mths?|months?)\b")
_REGULAR_EXPRESSION = re.compile(r"[\[\]\\|^]|[.)]\+|\$\Z|%[sd]\b|\.\.\.")


def policy_warnings(policy: Policy, file: bytes) -> list[str]:
    """Returns a sentence for each likely mistake. `file` is what the policy was read from."""
    found = chain(
        _rate_warnings(parse_file(file), ""),
        _template_warnings(policy),
        _address_warnings(policy),
        _cost_warnings(policy),
        _permission_warnings(policy),
    )
    warnings = list(islice(found, MAX_POLICY_WARNINGS))
    if next(found, None):
        warnings.append(f"There are more than these {MAX_POLICY_WARNINGS} warnings.")
    return warnings


def _rate_warnings(value: object, place: str) -> Iterator[str]:
    if isinstance(value, str) and (warning := rate_warning(value)):
        yield f"{place}: {warning}"
    elif isinstance(value, str) and _IN_LIMITS.search(place) and _MONTHLY.search(value):
        yield (
            f"{place}: in `limits`, a month is the last 30 days, and a lost counter store forgets "
            "it. If this is what the tenant buys for each billing month, move it to `quotas`."
        )
    elif isinstance(value, Mapping) and str(value.get("algorithm")).lower() == "calendar":
        return
    elif isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _rate_warnings(item, inside(place, name))


def _template_warnings(policy: Policy) -> Iterator[str]:
    def parameter(found: re.Match[str]) -> str:
        return "{" + "".join(found.groups("")).replace("-", "_") + "}"

    for route in policy.routes:
        meant = _FOREIGN_PARAMETER.sub(parameter, _CATCH_ALL.sub(r"{\1:path}", route.template))
        start = f"routes.{route.key}: matches only a path with exactly these characters."
        if _REGULAR_EXPRESSION.search(PARAMETER.sub("x", meant)):
            yield (
                f"{start} A route is not a regular expression: write {{id:int}} for digits, "
                "{name} for any one segment, or {rest:path} for several."
            )
        elif meant != route.template:
            yield f"{start} For a parameter, write {meant}"
        elif re.search(r"[\s,]/", meant):
            yield f"{start} For several paths, write a route for each."


def _address_warnings(policy: Policy) -> Iterator[str]:
    """Warns of limits that the default's address limit keeps one address from reaching."""
    for place, limits in _plans(policy) if policy.address_rules.counts_callers else ():
        if own := _counting_requests(limits):
            per_key = tuple(limit for limit in own if limit.scope == "key")
            yield from _out_of_reach(f"{place}.limits", per_key or own, policy.ip)
        elif not limits and (addresses := _counting_requests(policy.ip)):
            yield (
                f"{place}.limits: is unlimited, but default.ip still holds each address to "
                f"{_text(addresses[0])}. Raise it, or write ip = [] for no address limit."
            )
    for route in policy.routes if policy.address_rules.counts_callers else ():
        yield from _out_of_reach(f"routes.{route.key}.ip", _counting_requests(route.ip), policy.ip)


def _out_of_reach(place: str, limits: Limits, address_limits: Limits) -> Iterator[str]:
    """Compares what each side admits in the limits' own windows, and in any longer one."""
    for address in _counting_requests(address_limits) if limits else ():
        windows = {limit.window_ms for limit in limits}
        wanted = {
            span: min(_most_calls(limit, span) for limit in limits)
            for span in windows | {max(address.window_ms, *windows)}
        }
        if short := [span for span in wanted if _most_calls(address, span) < wanted[span]]:
            span = max(short)
            limit = min(limits, key=partial(_most_calls, span_ms=span))
            size = max(ceil(wanted[each] / ceil(each / address.window_ms)) for each in short)
            enough = {"limit": size, "window_ms": address.window_ms, "algorithm": "sliding"}
            yield (
                f"{place}: one address can't reach {_text(limit)}. That allows {wanted[span]:,} "
                f"calls in {window_name(span)}, but {_text(address)} in default.ip allows "
                f"{_most_calls(address, span):,}. Raise that one to {rate_text(enough)}."
            )


def _cost_warnings(policy: Policy) -> Iterator[str]:
    """Warns of each plan that can never pay for the dearest route."""
    if not policy.routes:
        return
    route = max(policy.routes, key=lambda route: route.cost)
    for place, limits in _plans(policy):
        for limit in _counting_requests(limits):
            if limit.cost is None and route.cost > (limit.burst or limit.limit):
                yield (
                    f"{place}.limits: {_text(limit)} never admits {route.key}, which costs "
                    f"{route.cost:,}. Raise the limit, or lower the cost."
                )


def _permission_warnings(policy: Policy) -> Iterator[str]:
    required = RequiredPermissions(policy.routes)
    for route in policy.routes:
        if (route.public or route.exempt) and (other := required.guarding(route)):
            yield (
                f"routes.{route.key}: is not {'exempt' if route.exempt else 'public'} where "
                f"{other.key} matches too, since that one's requires applies. Narrow that route."
            )


def _plans(policy: Policy) -> Iterator[tuple[str, Limits]]:
    """Yields the place and the limits of the default, and of each plan that has its own."""
    layers = {"default": policy.default} | {f"plans.{n}": plan for n, plan in policy.plans.items()}
    return ((place, layer.limits) for place, layer in layers.items() if layer.limits is not None)


def _counting_requests(limits: Limits) -> Limits:
    """Returns the enforced limits on requests that have a window."""
    return tuple(e for e in limits if counts_requests(e) and e.window_ms and not e.shadow)


def _most_calls(limit: Limit, span_ms: int) -> int:
    """Returns how many calls a limit admits in a span of time, if it starts unused."""
    if limit.burst is None:
        units = limit.limit * ceil(span_ms / limit.window_ms)
    else:
        units = limit.burst + limit.limit * span_ms // limit.window_ms
    return units // (limit.cost or 1)


def _text(limit: Limit) -> str:
    return rate_text(encode_limit(limit))

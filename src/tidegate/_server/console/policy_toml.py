"""Formats stored limits and policies as a person would type them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tidegate._core.limits import decode_limit, generated_id
from tidegate._core.policy import Policy
from tidegate._core.policy.templates import route_name
from tidegate._core.rates import rate_text

_is_bare_key = re.compile(r"[A-Za-z0-9_-]+").fullmatch


def _short_form(limits: Sequence[Mapping[str, Any]] | str, name: str, scope: str = "key") -> Any:
    """Replaces each limit with a rate, or a table with one, if reading that gives the limit back.

    `name` is the start of the ids that reading would give the limits.
    """
    if isinstance(limits, str):
        return limits

    def shorten(limit: Mapping[str, Any]) -> Any:
        has_usual_id = limit["id"] == generated_id(decode_limit(limit), name)
        fits_a_rate = limit["algorithm"] in ("sliding", "bucket", "concurrent")
        if (
            not (has_usual_id and fits_a_rate and limit["scope"] == scope)
            or limit.get("window_ms", 0) % 1000
        ):
            return limit
        extras = {field: limit[field] for field in ("cost", "shadow") if field in limit}
        rate = rate_text({field: limit[field] for field in limit.keys() - extras})
        return {"rate": rate} | extras if extras else rate

    items = [shorten(limit) for limit in limits]
    return items[0] if len(items) == 1 and isinstance(items[0], str) else items


def _short_quota(quota: Mapping[str, Any]) -> Any:
    extras = {field: quota[field] for field in ("overage", "notify") if field in quota}
    rate = rate_text({field: quota[field] for field in quota.keys() - extras})
    return {"rate": rate} | extras if extras else rate


def limits_field(
    limits: Sequence[Mapping[str, Any]] | str | None, name: str, scope: str = "key"
) -> str:
    """Formats limits for a one-line field: as rates, or as JSON if a rate can't express one."""
    short = _short_form(limits or [], name, scope)
    if isinstance(short, str):
        return short
    return "; ".join(short) if all(isinstance(e, str) for e in short) else json.dumps(short)


def quotas_field(quotas: Sequence[Mapping[str, Any]] | None) -> str:
    """Formats quotas for a one-line field, as `limits_field` does limits. An empty list is `[]`."""
    short = [*map(_short_quota, quotas or ())]
    if quotas is None or (short and all(isinstance(each, str) for each in short)):
        return "; ".join(short)
    return json.dumps(short)


def policy_toml(policy: Policy) -> str:
    """Formats a policy as TOML that parses to the same policy."""
    tables = {"default": _layer(policy.document()["default"])}
    tables |= {f"plans.{_key(name)}": _layer(p.document()) for name, p in policy.plans.items()}
    for route in policy.routes:
        name, fields = route_name(route.method, route.template), route.document()
        for field, stem in (("limits", name), ("ip", f"ip-{name}")):
            if field in fields:
                fields[field] = _short_form(fields[field], stem)
        tables[f"routes.{_key(route.key)}"] = fields
    units = f"units = {_toml(list(policy.units))}\n\n" if policy.units else ""
    return units + "\n".join(
        f"[{header}]\n" + "".join(f"{name} = {_toml(value)}\n" for name, value in fields.items())
        for header, fields in tables.items()
    )


def _layer(fields: dict[str, Any]) -> dict[str, Any]:
    for field, name in (("limits", "key"), ("ip", "ip")):
        if field in fields:
            fields[field] = _short_form(fields[field], name)
    if "quotas" in fields:
        fields["quotas"] = [*map(_short_quota, fields["quotas"])]
    for mode, limits in fields.get("workflows", {}).items():
        fields["workflows"][mode] = _short_form(limits, f"workflow-{mode}", "tenant")
    return fields


def _key(name: str) -> str:
    return name if _is_bare_key(name) else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{name} = {_toml(each)}" for name, each in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)  # TOML spells these values as JSON does.

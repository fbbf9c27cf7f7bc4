"""Stored limits and policies, written back as a person would have typed them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tidegate._core.policy import Policy
from tidegate._core.policy.templates import route_name
from tidegate._core.rates import window_name
from tidegate._core.wording import rate_text

_is_bare_key = re.compile(r"[A-Za-z0-9_-]+").fullmatch


def _written_limits(limits: Sequence[Mapping[str, Any]], name: str, scope: str = "key") -> Any:
    """A rate for each limit that a rate gives back exactly, under ids that start with `name`."""

    def written(limit: Mapping[str, Any]) -> Any:
        plain = {"id": f"{name}.{window_name(limit['window_ms'])}", "scope": scope}
        plain |= {"algorithm": "sliding"}
        is_plain = {**limit, **plain} == limit and "cost" not in limit
        return rate_text(limit) if is_plain and limit["window_ms"] % 1000 == 0 else limit

    items = [written(limit) for limit in limits]
    return items[0] if len(items) == 1 and isinstance(items[0], str) else items


def limits_field(limits: Sequence[Mapping[str, Any]] | None, name: str, scope: str = "key") -> str:
    """The same on one line: rates, or JSON if any limit needs more than a rate."""
    written = _written_limits(limits or [], name, scope)
    if isinstance(written, str):
        return written
    return "; ".join(written) if all(isinstance(e, str) for e in written) else json.dumps(written)


def policy_toml(policy: Policy) -> str:
    tables = {"default": _layer(policy.document()["default"])}
    tables |= {f"plans.{_key(name)}": _layer(p.document()) for name, p in policy.plans.items()}
    for route in policy.routes:
        name, fields = route_name(route.method, route.template), route.document()
        for field, stem in (("limits", name), ("ip", f"ip-{name}")):
            if field in fields:
                fields[field] = _written_limits(fields[field], stem)
        tables[f"routes.{_key(route.key)}"] = fields
    return "\n".join(
        f"[{header}]\n" + "".join(f"{name} = {_toml(value)}\n" for name, value in fields.items())
        for header, fields in tables.items()
    )


def _layer(fields: dict[str, Any]) -> dict[str, Any]:
    for field, name in (("limits", "key"), ("ip", "ip")):
        if field in fields:
            fields[field] = _written_limits(fields[field], name)
    for mode, limits in fields.get("workflows", {}).items():
        fields["workflows"][mode] = _written_limits(limits, f"workflow-{mode}", "tenant")
    return fields


def _key(name: str) -> str:
    return name if _is_bare_key(name) else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{name} = {_toml(each)}" for name, each in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)  # TOML spells these values as JSON does.

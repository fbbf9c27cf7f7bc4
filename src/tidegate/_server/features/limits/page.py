"""Builds the limits page as data."""

from typing import Any

from tidegate._core import errors
from tidegate._core.bounds import MB, Range
from tidegate._core.limits import Limit, encode_limit, encode_limits
from tidegate._core.policy import Policy
from tidegate._core.rates import rate_text
from tidegate._server.features.limits.catalogue import CATALOGUE, SETTINGS
from tidegate._server.features.limits.plans import plan_summaries
from tidegate._server.settings import Settings

_UNITS = {
    "_BYTES_PER_SECOND": "bytes a second",
    "_PER_SECOND": "a second",
    "_BYTES": "bytes",
    "_SECONDS": "s",
    "_MS": "ms",
    "_DAYS": "days",
}


def limits_page(policy: Policy, settings: Settings) -> dict[str, Any]:
    fixed = [
        _bound(area, name, meaning, getattr(module, name), module.__name__)
        for area, modules in CATALOGUE.items()
        for module, meanings in modules.items()
        for name, meaning in meanings.items()
    ]
    configured = [
        _bound("Settings", f"TIDEGATE_{n.upper()}", text, getattr(settings, n), Settings.__module__)
        for n, text in SETTINGS.items()
    ]
    return {
        "units": list(policy.units),
        "refund_on": list(policy.refund_on),
        "plans": plan_summaries(policy),
        "ip": encode_limits(policy.ip),
        "routes": [{"route": route.key} | route.document() for route in policy.routes],
        "bounds": fixed + configured,
        "errors": [
            {"code": code, **kind._asdict(), "module": errors.__name__}
            for code, kind in errors.CATALOGUE.items()
        ],
    }


def _bound(area: str, name: str, meaning: str, value: Any, module: str) -> dict[str, Any]:
    unit = next((unit for suffix, unit in _UNITS.items() if name.endswith(suffix)), "")
    if isinstance(value, Limit):
        value = encode_limit(value)
        text = rate_text(value)
    elif isinstance(value, Range):
        text, value = f"{value.least:,} to {_amount(value.most, unit)}", value._asdict()
    elif isinstance(value, tuple):
        text = "; ".join(_amount(each, unit) for each in value) or "none"
    else:
        text = _amount(value, unit)
    row = {"area": area, "name": name, "meaning": meaning}
    return row | {"value": value, "text": text, "module": module}


def _amount(number: float, unit: str) -> str:
    for size, name in ((MB, "MB"), (1024, "KB")):
        if unit == "bytes" and number % size == 0:
            return f"{number // size:,} {name}"
    return f"{int(number) if number == int(number) else number:,} {unit}".strip()

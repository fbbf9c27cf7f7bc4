"""The limits page, for people."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from tidegate._core.rates import rates_text

_PLAN_HEAD = ("Plan", "Per key", "Per tenant", "API keys", "Webhooks", "Sync runs", "Async runs")
_ROUTE_HEAD = ("Route", "Cost", "Per key", "Per tenant", "Per address", "Notes")


def as_markdown(page: Mapping[str, Any]) -> str:
    parts = ["# Limits", "## Plans", table(_PLAN_HEAD, map(_plan_row, page["plans"]))]
    parts.append(f"Tenants with no plan have `default`. Per address: {rates_text(page['ip'])}.")
    if page["routes"]:
        parts += ["## Routes", table(_ROUTE_HEAD, map(_route_row, page["routes"]))]
    for area, bounds in groupby(page["bounds"], lambda bound: bound["area"]):
        rows = ((b["meaning"], b["text"], f"`{b['module']}`: `{b['name']}`") for b in bounds)
        parts += [f"## {area}", table(("What", "Limit", "Source"), rows)]
    codes = ((error["status"], f"`{error['code']}`", error["meaning"]) for error in page["errors"])
    parts += ["## Errors", table(("Status", "Code", "Meaning"), codes)]
    return "\n\n".join(parts) + "\n"


def _plan_row(plan: Mapping[str, Any]) -> Sequence[object]:
    return (
        _as_text(plan["name"]),
        *(rates_text(plan["limits"], scope) for scope in ("key", "tenant")),
        *(f"{plan['caps'][name]:,}" for name in ("api_keys", "webhooks")),
        *(rates_text(plan["workflows"][mode]) for mode in ("sync", "async")),
    )


def _route_row(route: Mapping[str, Any]) -> Sequence[object]:
    notes = [flag for flag in ("exempt", "public") if route.get(flag)]
    notes += [f"{amount:,} {_as_text(unit)}" for unit, amount in route.get("amounts", {}).items()]
    notes += [f"refunded on {status}" for status in route.get("refund_on", ())]
    notes += [f"on failure: {route['on_failure']}"] if "on_failure" in route else []
    return (
        _as_text(route["route"]),
        0 if route.get("exempt") else route.get("cost", 1),
        *(rates_text(route.get("limits", []), scope) for scope in ("key", "tenant")),
        rates_text(route.get("ip", [])),
        ", ".join(notes),
    )


def _as_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", text)


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)

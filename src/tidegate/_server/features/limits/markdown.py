"""Writes the limits page as Markdown."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, starmap
from typing import Any

from tidegate._core.rates import rates_text
from tidegate._server.features.limits.explanations import QUOTAS, explain_limits

_PLAN_HEAD = ("Plan", "Per key", "Per tenant", "API keys", "Webhooks", "Sync runs", "Async runs")
_QUOTA_HEAD = ("Plan", "Included", "Each", "After that and any credits")
_ROUTE_HEAD = ("Route", "Cost", "Per key", "Per tenant", "Per address", "Notes")


def as_markdown(page: Mapping[str, Any]) -> str:
    parts = ["# Limits", "## Plans", table(_PLAN_HEAD, map(_plan_row, page["plans"]))]
    parts.append(f"Tenants with no plan have `default`. Per address: {rates_text(page['ip'])}.")
    if kinds := explain_limits(list(_every_limit(page))):
        parts += ["## How limits count", kinds]
    # A server of release 0.1 sends no quotas.
    if quotas := [(plan["name"], q) for plan in page["plans"] for q in plan.get("quotas", ())]:
        parts += [
            "## What a period includes",
            table(_QUOTA_HEAD, starmap(_quota_row, quotas)),
            QUOTAS,
        ]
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


def _every_limit(page: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    sets = [page["ip"]]
    for holder in (*page["plans"], *page["routes"]):
        sets += [holder.get("limits", []), holder.get("ip", [])]
        sets += holder.get("workflows", {}).values()
    return (limit for limits in sets if not isinstance(limits, str) for limit in limits)


def _quota_row(plan: str, quota: Mapping[str, Any]) -> Sequence[object]:
    return (
        _as_text(plan),
        f"{quota['limit']:,} {_as_text(quota.get('unit', 'requests'))}",
        quota["period"],
        "Allowed, and counted as overage" if quota.get("overage") == "allow" else "Refused",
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

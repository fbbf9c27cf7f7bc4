"""Stored limits, in words."""

from collections.abc import Iterable, Mapping
from typing import Any

from tidegate._core.rates import window_name

_WINDOWS = {"1s": "second", "1m": "minute", "1h": "hour", "1d": "day"}


def rate_text(limit: Mapping[str, Any]) -> str:
    window = window_name(limit["window_ms"])
    text = f"{limit['limit']:,}/{_WINDOWS.get(window, window)}"
    notes = ["fixed"] if limit["algorithm"] == "fixed" else []
    notes += [f"{limit['cost']} a call"] if limit.get("cost") else []
    return f"{text} ({', '.join(notes)})" if notes else text


def rates_text(limits: Iterable[Mapping[str, Any]], scope: str | None = None) -> str:
    """Those of `scope`, or else all of them."""
    return "; ".join(rate_text(each) for each in limits if scope in (None, each["scope"])) or "none"

"""Replays logs under a policy, and gathers the report."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from tidegate._cli.replay.gaps import Gaps
from tidegate._cli.replay.logs import Logs
from tidegate._cli.replay.refused import RefusedCallers, shortened, without_secrets
from tidegate._cli.replay.times import time_text
from tidegate._cli.replay.trial import Trial
from tidegate._core.addresses import Network
from tidegate._core.errors import invalid
from tidegate._core.limits import encode_limit
from tidegate._core.policy import Policy
from tidegate._core.rates import rate_text

_SHOWN_CHARACTERS = 300


def replay_logs(
    policy: Policy,
    logs: Logs,
    *,
    against: Policy | None = None,
    trusted_proxies: tuple[Network, ...] = (),
    assumed_plan: str | None = None,
    most_callers: int = 20,
) -> dict[str, Any]:
    """Returns the report, as `--json` prints it."""
    trial, gaps = Trial(policy, trusted_proxies), Gaps(policy, against, logs)
    other = None if against is None else Trial(against, trusted_proxies)
    # A log may hold the keys themselves, unless the field says that it holds their ids.
    show_key = str if (logs.fields.key or "").lower().endswith("id") else shortened
    with closing(RefusedCallers(show_key)) as callers, _quiet():
        for entry in logs:
            entry.plan = entry.plan or assumed_plan
            gaps.note(entry)
            limit_id = trial.decide(entry)
            was_refused = other is not None and other.decide(entry) is not None
            if limit_id is not None or was_refused:
                callers.add(trial.client(), limit_id, was_refused, entry.at_ms)
        report = _reading(logs) | _decisions(trial, callers, most_callers)
        report["limits"] = _limits(trial, show_key)
        report["against"] = other and _comparison(callers, most_callers)
    return report | {"warnings": list(gaps.warnings(trial)), "unknown": list(gaps.unknown(trial))}


@contextmanager
def _quiet() -> Iterator[None]:
    """The enforcer's warnings are about an application's set-up. The report has its own."""
    logger = logging.getLogger("tidegate")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _reading(logs: Logs) -> dict[str, Any]:
    if not logs.lines:  # More likely a failed export than a week with no requests.
        raise invalid("log", "is empty")
    if (bad := logs.first_unreadable) is not None:
        bad = bad._replace(text=without_secrets(bad.text)[:_SHOWN_CHARACTERS])
        if logs.unreadable == logs.lines:
            cause = f"Line {bad.line} of {bad.file} {bad.problem}: {bad.text!r}"
            raise invalid("log", f"no line can be read. {cause}")
    return {
        "lines": logs.lines,
        "unreadable": logs.unreadable,
        "first_unreadable": bad and bad._asdict(),
        "late": logs.late,
        "too_late": logs.too_late,
        "from": time_text(logs.first_ms),
        "to": time_text(logs.last_ms),
    }


def _decisions(trial: Trial, callers: RefusedCallers, most: int) -> dict[str, Any]:
    requests, (refused, refused_callers) = trial.requests.total(), callers.total("refused")
    ranking = callers.ranking("refused", most)
    for row in ranking:
        del row["newly_refused"], row["refused_before"]
    routes = [
        {"route": route, "requests": count, "refused": trial.refusals[route]}
        for route, count in trial.requests.most_common()
    ]
    return {
        "requests": requests,
        "allowed": requests - refused,
        "refused": refused,
        "routes": sorted(routes, key=lambda row: row["refused"] or 0, reverse=True),
        "refused_callers": refused_callers,
        "callers": ranking,
    }


def _limits(trial: Trial, show_key: Callable[[str], str]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {
            "id": limit.id,
            "scope": use.scope,
            "rate": rate_text(encode_limit(limit)),
            "limit": (size := limit.burst or limit.limit),
            "shadow": limit.shadow,
            "refused": use.refused,
            "overage": use.overage,
            "peak": use.peak,
            "peak_percent": use.peak * 100 // size if size else None,
            "peak_by": show_key(use.peak_by) if use.peak_by and use.scope == "key" else use.peak_by,
            "peak_at": use.peak_at_ms and time_text(use.peak_at_ms),
        }
        for limit, use in trial.limits.items()
        if limit.algorithm != "concurrent"
    ]
    return sorted(rows, key=lambda row: (-row["refused"], -(row["peak_percent"] or 0), row["id"]))


def _comparison(callers: RefusedCallers, most: int) -> dict[str, Any]:
    newly_refused, count = callers.total("newly_refused")
    refused, before = callers.total("refused")[0], callers.total("refused_before")[0]
    return {
        "refused": before,
        "newly_refused": newly_refused,
        "no_longer_refused": before - (refused - newly_refused),
        "newly_refused_callers": count,
        "callers": callers.ranking("newly_refused", most),
    }

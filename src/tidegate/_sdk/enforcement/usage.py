"""Turns a request's outcome into usage."""

from tidegate._core.usage import MAX_ROUTE_LENGTH, UsageTally
from tidegate._sdk.enforcement.outcome import Outcome


def add_to_usage(
    tally: UsageTally, outcome: Outcome, at_ms: int, tenant_id: str | None, key_id: str | None
) -> None:
    """Counts a request that passed or that a limit denied, as the verify route does."""
    result, allowed = outcome.result, outcome.refusal is None
    if allowed or not (result is None or result.allowed or result.operation.kind == "peek"):
        route = (outcome.route or "")[:MAX_ROUTE_LENGTH]
        denied_by = None if allowed or result is None else result.denied_limit
        cost, amounts, shadows = outcome.cost, outcome.amounts, outcome.shadow_denied_by
        charged = outcome.quotas_charged
        tally.add(
            at_ms, tenant_id, key_id, route, allowed, cost, denied_by, amounts, shadows, charged
        )

"""Which requests count as usage."""

from tidegate._core.usage import MAX_ROUTE_LENGTH, UsageTally
from tidegate._sdk.enforcement.enforcer import Outcome


def add_outcome(
    tally: UsageTally, outcome: Outcome, at_ms: int, tenant_id: str | None, key_id: str | None
) -> None:
    """As with the verify route, a request counts if it passed or a limit denied it."""
    verdict, allowed = outcome.verdict, outcome.refusal is None
    if allowed or not (verdict is None or verdict.allowed or verdict._terms.peek):
        route = (outcome.route or "")[:MAX_ROUTE_LENGTH]
        denied_by = None if allowed or verdict is None else verdict.denied_by
        tally.add(at_ms, tenant_id, key_id, route, allowed, outcome.cost, denied_by)

"""Reads a history against the promise that what was sold is not forgotten."""

from bisect import bisect_left
from itertools import accumulate

from benchmarks.soak.history import QUOTA, RESTORED_WITHIN_SECONDS, SMALL_QUOTA

_FORGIVEN_SECONDS = 5
"""A lost store may take this much of the latest use with it."""
_USAGE_STORED_WITHIN_SECONDS = 60


def what_was_sold_is_not_forgotten(history):
    for plan, (status, statement, _) in history.accounts.items():
        least, most = use_bounds(history, plan)
        if not least <= statement["used"] <= most:
            yield f"the {plan} statement has {statement['used']} used, outside {least} to {most}"
        if status["used"] != statement["used"]:
            yield f"the {plan} status has {status['used']} used, its statement {statement['used']}"
        parts = statement["included"] + statement["credits_used"] + statement["overage"]
        if parts != statement["used"]:
            yield f"the parts of the {plan} statement don't add up: {statement}"
    if history.accounts:
        yield from _wrong_verdicts(history)
        yield from _wrong_credits(history)


def use_bounds(history, plan):
    """Returns the least and the most that a tenant's books may hold at the end."""
    calls = history.of(f"{plan} quota")
    least = sum(_tokens(call) for call in calls if _must_be_kept(call, history))
    return least, sum(_tokens(call) for call in calls if _may_count(call))


def _tokens(call):
    return call.request["amounts"]["tokens"]


def _verdict(call):
    return call.reply["verdict"] if call.is_acknowledged else None


def _may_count(call):
    if call.status is None:
        return call.found_node
    return call.is_acknowledged and _verdict(call)["allowed"]


def _must_be_kept(call, history):
    if not (call.is_acknowledged and _verdict(call)["allowed"]):
        return False
    if _verdict(call)["metered"]:
        return not any(
            loss.began - _FORGIVEN_SECONDS <= call.done and call.sent <= loss.ended
            for loss in history.losses
        )
    # Only its node knows of an unmetered call, until that has stored its usage.
    return not any(
        f"node {call.node} killed" in fault.name
        and 0 <= fault.began - call.sent <= _USAGE_STORED_WITHIN_SECONDS
        for fault in history.faults
    )


def _is_restoring(call, history):
    """Says whether a store that had been lost could still be behind when it decided this call."""
    return any(
        fault.prepared <= loss.began <= min(call.done, fault.ended)
        and call.sent <= fault.recovered + RESTORED_WITHIN_SECONDS
        for loss in history.losses
        for fault in history.faults
    )


def _running_total(entries):
    """Returns a function that gives the sum of the amounts before a time."""
    entries = sorted(entries)
    totals = [0, *accumulate(amount for _, amount in entries)]
    return lambda at: totals[bisect_left(entries, (at,))]


def _metered(history, plan):
    calls = history.acknowledged(f"{plan} quota")
    return [call for call in calls if _verdict(call)["metered"]]


def _wrong_verdicts(history):
    """Each verdict shows the use that went before it, and no more than was asked for by then."""
    metered = _metered(history, "large")
    least = _running_total((c.done, _tokens(c)) for c in metered if _must_be_kept(c, history))
    most = _running_total((c.sent, _tokens(c)) for c in history.of("large quota") if _may_count(c))
    for call in metered:
        used = QUOTA - _verdict(call)["limits"][-1]["remaining"]
        if used > most(call.done):
            yield f"a verdict at {call.done:.2f} had {used} used, of at most {most(call.done)}"
        if used < least(call.sent) and not _is_restoring(call, history):
            yield f"a verdict at {call.done:.2f} had {used} used, of at least {least(call.sent)}"


def _wrong_credits(history):
    status, statement, grants = history.accounts["prepaid"]
    stored = {grant["id"]: grant["amount"] for grant in grants}
    for call in history.acknowledged("grant"):
        if stored.get(call.request["id"]) != call.request["amount"]:
            yield f"the grant {call.request['id']} is not stored as it was sent"
    granted, spent = sum(stored.values()), statement["credits_used"]
    if spent > granted or status["credits"] != granted - spent:
        yield f"{status['credits']} credits are left of {granted}, with {spent} spent"
    if statement["included"] > SMALL_QUOTA:
        yield f"a quota of {SMALL_QUOTA} included {statement['included']}"
    # A restored store refuses a tenant that has used all that it has bought.
    first_sent = {call.request["id"]: call for call in reversed(history.of("grant"))}
    bought = _running_total((c.sent, c.request["amount"]) for c in first_sent.values())
    kept = [call for call in _metered(history, "prepaid") if _must_be_kept(call, history)]
    checked = [call for call in kept if not _is_restoring(call, history)]
    used = _running_total((call.done, _tokens(call)) for call in checked)
    for call in checked:
        if (total := used(call.sent) + _tokens(call)) > SMALL_QUOTA + bought(call.done):
            yield f"the prepaid tenant had been let use {total} at {call.done:.2f}"
            return

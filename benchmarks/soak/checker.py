"""Reads a history against the eight promises. It shares no code with what it checks."""

from bisect import bisect_left
from collections import Counter, defaultdict

from benchmarks.soak import counting
from benchmarks.soak.billing import what_was_sold_is_not_forgotten
from benchmarks.soak.faults import FAULTS
from benchmarks.soak.history import CHECKS, counted_limits

_SET_UP = {
    "workspace",
    "secret_key",
    "project",
    "tenant",
    "webhook",
    "workflow",
    "policy",
    "credits",
}
_KEY_CHANGES = ("key.created", "key.rotated", "key.revoked")


def never_over(history):
    yield from counting.never_over(history)
    yield from counting.a_failover_forgets_only_what_was_not_replicated(history)


def traffic_never_waits(history):
    for fault in history.faults:
        for call in history.during(fault, *FAULTS[fault.name].unaffected):
            if not call.is_acknowledged or call.done > fault.ended:
                yield f"{call.kind} got {call.status}, or got it late, with {fault.name}"
    for entry in history.lists["audit"].rows:
        if entry["action"] not in _KEY_CHANGES and entry["action"].split(".")[0] not in _SET_UP:
            yield f"traffic wrote the audit entry {entry['action']}"


def nothing_is_silent(history):
    for call in history.calls:
        is_refused = call.status is not None and not call.is_acknowledged
        if is_refused and (call.status, call.reply["code"]) != (503, "DATABASE_UNAVAILABLE"):
            yield f"{call.kind} got {call.status} {call.reply['code']}"
        if call.is_metered:
            counted = [limit["id"] for limit in counted_limits(call.request)]
            skipped = [
                limit["id"] for limit in call.request["limits"] if limit["id"] not in counted
            ]
            said = [state["id"] for state in call.reply["limits"]], call.reply["skipped"]
            if said != (counted, skipped):
                yield f"a verdict counted and skipped {said}, not {counted, skipped}"
    for fault in history.faults:
        for call in history.during(fault, *CHECKS):
            is_cut_off = call.node in FAULTS[fault.name].nodes_without_redis
            if is_cut_off and call.is_metered and call.done < fault.ended:
                yield f"a verdict claimed to be metered with {fault.name}"
    unmetered = [call for call in history.acknowledged(*CHECKS) if not call.is_metered]
    answered_at = {
        (node, born): sorted(c.done for c in unmetered if c.node == node and born < c.sent)
        for node, born in {sample[:2] for sample in history.samples}
    }
    for node, born, at, disclosed, _ in history.samples:
        seen = bisect_left(answered_at[node, born], at)
        if disclosed < seen:
            yield f"node {node} disclosed {disclosed} uncounted calls of at least {seen}"
    for name, (rows, total, cuts) in history.lists.items():
        if len(rows) != total or any(has_more != has_header for has_more, has_header in cuts):
            yield f"the list of {name} was cut without saying so"


def nothing_acknowledged_is_lost(history):
    yield from _lost_events(history)
    yield from _lost_key_changes(history)
    statuses = {run["id"]: run["status"] for run in history.lists["runs"].rows}
    called = set(history.called_runs)
    for call in history.acknowledged("run"):
        if (run := call.reply["run_id"]) not in called or statuses.get(run) != "succeeded":
            yield f"run {run} is {statuses.get(run, 'gone')}; called: {run in called}"
    for run in called - statuses.keys():
        yield f"run {run} was called, and has no record"
    sent = sum(call.request["events"][0]["count"] for call in history.acknowledged("usage"))
    if history.usage != sent:
        yield f"usage holds {history.usage} calls of {sent}"


def nobody_switches_off_limits(history):
    """The bystander's spent limit may pass only while its node or the counter store has failed."""
    outages = [each for each in history.faults if FAULTS[each.name].frees_bystander]
    for sent, done, allowed in history.probes:
        if allowed and not any(
            each.prepared <= done and sent <= each.recovered for each in outages
        ):
            last = [each.name for each in history.faults if each.prepared <= done][-1:]
            yield f"the bystander's spent limit passed at {done:.2f}, during or after {last}"


PROMISES = {
    "Never over": never_over,
    "A denial costs nothing": counting.a_denial_costs_nothing,
    "Waits are exact": counting.waits_are_exact,
    "Traffic never waits for the control plane": traffic_never_waits,
    "Nothing is silent": nothing_is_silent,
    "Nothing acknowledged is lost": nothing_acknowledged_is_lost,
    "Nobody can switch off somebody else's limits": nobody_switches_off_limits,
    "What was sold is not forgotten": what_was_sold_is_not_forgotten,
}


def broken_promises(history):
    found = {promise: list(breaches(history)) for promise, breaches in PROMISES.items()}
    return {promise: breaches for promise, breaches in found.items() if breaches}


def _lost_events(history):
    ledger = history.lists["events"].rows
    stored = {event["id"]: event["data"] for event in ledger}
    for call in history.acknowledged("event"):
        if stored.get(call.request["id"]) != call.request["data"]:
            yield f"event {call.request['id']} is not in the ledger as it was sent"
    # A delivery may come again, but under its own number, and none may overtake another.
    if list(dict.fromkeys(history.deliveries)) != list(enumerate((e["id"] for e in ledger), 1)):
        yield "the webhook did not get the ledger's events, numbered and in order"


def _lost_key_changes(history):
    changes = defaultdict(list)
    for call in history.of(*_KEY_CHANGES):
        if call.kind != "key.created":
            changes[call.path.split("/")[3]].append(call)
        elif call.is_acknowledged:
            changes[call.reply["id"]].append(call)
    audited = Counter((row["action"], row["target_id"]) for row in history.lists["audit"].rows)
    for key, calls in changes.items():
        for call in calls:
            if call.is_acknowledged and audited[call.kind, key] != 1:
                yield f"{call.kind} of {key} has {audited[call.kind, key]} audit entries"
        # A change that got no 2xx may have happened, but only together with its audit entry.
        is_rotated, is_revoked = audited["key.rotated", key], audited["key.revoked", key]
        for call in calls:
            if call.is_acknowledged and call.kind != "key.revoked":
                is_replaced = is_rotated and call.kind == "key.created"
                code = history.key_codes[call.reply["key"]]
                if (code is not None) != bool(is_replaced or is_revoked):
                    yield f"the secret from {call.kind} of {key} verifies with the code {code}"
    for key in history.lists["keys"].rows:
        if not audited["key.created", key["id"]]:
            yield f"key {key['id']} has no audit entry"
    if not history.is_audit_intact:
        yield "the audit chain is broken"

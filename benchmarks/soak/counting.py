"""Reads a history against the three promises about counting."""

from collections import Counter, defaultdict, deque

from benchmarks.soak.history import counted_limits


def never_over(history):
    endings = {call.request["reservation"]: call for call in reversed(history.of("ending"))}
    for calls in _admissions_that_a_store_held(history):
        counters = defaultdict(list)
        for call in calls:
            asked = call.request
            for limit in counted_limits(asked):
                key = asked["key_id"] if limit["scope"] == "key" else None
                counters[tuple(limit.items()), asked["tenant_id"], key].append(call)
        for (fields, *_), admitted in counters.items():
            limit = dict(fields)
            if limit["algorithm"] == "concurrent":
                yield from _over_slots(limit, admitted, endings)
                continue
            entries = [(c.reply["now_ms"], _kept(c, limit, endings)) for c in admitted]
            is_bucket = limit["algorithm"] == "bucket"
            yield from (_over_a_bucket if is_bucket else _over_a_window)(limit, sorted(entries))
    applied = [call for call in history.acknowledged("ending") if call.reply["applied"]]
    for reservation, times in Counter(call.request["reservation"] for call in applied).items():
        if times > 1:
            yield f"the reservation {reservation[:20]} was ended {times} times"


def a_denial_costs_nothing(history):
    for verdict, remaining, _ in _replayed(history):
        if (said := [state["remaining"] for state in verdict["limits"]]) != remaining:
            yield f"{said} remained at {verdict['now_ms']}, but admissions leave {remaining}"
    if history.slots_in_use:
        yield f"{history.slots_in_use} slots are in use after every lease has ended"


def waits_are_exact(history):
    for verdict, _, wait in _replayed(history):
        if (verdict["allowed"], verdict["retry_after_ms"]) != (not wait, wait or None):
            yield f"the wait at {verdict['now_ms']} was {wait}, not {verdict['retry_after_ms']}"


def forgotten_by(loss, history):
    """Returns the steady caller's checks that a loss made the store forget."""
    steady = [call for call in history.of("steady check") if call.is_metered]
    before = [call for call in steady if call.done < loss.began]
    left = next(call for call in steady if call.sent > loss.ended).reply["limits"][0]["remaining"]
    # Remaining falls with each check, until a loss raises it.
    forgotten = []
    while before and before[-1].reply["limits"][0]["remaining"] <= left:
        forgotten.append(before.pop())
    return forgotten


def a_failover_forgets_only_what_was_not_replicated(history):
    for loss in history.losses:
        if early := [call for call in forgotten_by(loss, history) if call.done < loss.safe_until]:
            yield f"a failover forgot {len(early)} checks that had been replicated"


def _admissions_that_a_store_held(history):
    """Yields, for each time between two losses, the admissions that had to be remembered then."""
    calls = [call for call in history.calls if call.is_metered and call.reply["allowed"]]
    for loss in history.losses:
        yield [call for call in calls if call.done < loss.began]
        calls = [call for call in calls if call.done < loss.safe_until or call.sent > loss.ended]
    yield calls


def _kept(call, limit, endings):
    """Returns what an admission costs a limit once its refund, if it asked for one, is made."""
    ending = endings.get(call.reply.get("reservation"))
    if ending and "amounts" not in ending.request:
        return 0
    unit = limit.get("unit")
    return (ending or call).request["amounts"][unit] if unit else call.request["cost"]


def _over_a_window(limit, entries):
    span, total = deque(), 0
    for at, units in entries:
        span.append((at, units))
        total += units
        while span[0][0] <= at - limit["window_ms"]:
            total -= span.popleft()[1]
        if total > limit["limit"]:
            yield f"{limit['id']} admitted {total} of {limit['limit']} in the window before {at}"
            return


def _over_a_bucket(limit, entries):
    spent = last = 0  # In units times the window, so that it stays an integer.
    for at, units in entries:
        spent = max(0, spent - (at - last) * limit["limit"]) + units * limit["window_ms"]
        last = at
        if spent > limit["burst"] * limit["window_ms"]:
            yield f"{limit['id']} admitted more than its burst and its refill at {at}"
            return


def _over_slots(limit, admitted, endings):
    """A slot is surely held from a reserve's answer until its ending is sent or its lease ends."""
    steps = []
    for call in admitted:
        until = call.sent + (call.request["lease_ms"] - 1) / 1000
        if ending := endings.get(call.reply["reservation"]):
            until = min(until, ending.sent)
        if call.done < until:
            steps += [(call.done, 1), (until, -1)]
    held = 0
    for at, step in sorted(steps):
        if (held := held + step) > limit["limit"]:
            yield f"{limit['id']} had {held} reservations open at {at:.2f}"
            return


def _replayed(history):
    """Each verdict on a subject with one caller, with what remains and the wait by a plain log."""
    logs, first_sent = defaultdict(list), {}
    for call in history.of("lone check"):
        since = first_sent.setdefault(call.request["key_id"], call.sent)
        may_be_forgotten = any(since <= e.ended and e.began <= call.done for e in history.losses)
        if may_be_forgotten or not call.is_metered:
            continue
        now, cost, limits = call.reply["now_ms"], call.request["cost"], call.request["limits"]
        log = logs[call.request["key_id"]]
        log[:] = [(at, n) for at, n in log if any(at + x["window_ms"] > now for x in limits)]
        moments = {now} | {at + limit["window_ms"] for at, _ in log for limit in limits}
        passes_at = min(at for at in moments if at >= now and min(_left(log, limits, at)) >= cost)
        if call.reply["allowed"]:
            log.append((now, cost))
        yield call.reply, _left(log, limits, now), passes_at - now


def _left(log, limits, now):
    return [
        limit["limit"] - sum(units for at, units in log if at + limit["window_ms"] > now)
        for limit in limits
    ]

"""The soak's short form, and proof that its checker can fail."""

import asyncio
import math
import pickle

import pytest

from benchmarks.soak.checker import broken_promises
from benchmarks.soak.counting import forgotten_by
from benchmarks.soak.deployment import deployed
from benchmarks.soak.faults import FAULTS, PLANTS
from benchmarks.soak.history import CHECKS, Probe
from benchmarks.soak.run import schedule, soak

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def deployment():
    with deployed(timeout=5) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def history(deployment):
    planned = schedule(1, rounds=1, longest=0.8, long_freeze=6)
    faults = [fault for fault in planned if fault[0] != "node 1 killed"]
    return asyncio.run(soak(deployment, 1, faults, calm_seconds=0))


@pytest.fixture(scope="module")
def pickled(history):
    return pickle.dumps(history)


def test_every_promise_holds_under_faults(history):
    assert broken_promises(history) == {}


def test_the_faults_were_felt(history):
    assert {fault.name for fault in history.faults} == FAULTS.keys() - {"node 1 killed"}
    assert {None, 200, 201, 202, 503} <= {call.status for call in history.calls}
    verdicts = {(c.reply["metered"], c.reply["allowed"]) for c in history.acknowledged(*CHECKS)}
    assert verdicts == {(True, True), (True, False), (False, True)}
    for fault in history.faults:
        assert history.during(fault, *FAULTS[fault.name].unaffected or CHECKS)
        assert any(fault.began < probe.sent < fault.recovered for probe in history.probes)
    (lock,) = (fault for fault in history.faults if fault.name == "workspace locked")
    changes = history.during(lock, "key.created", "key.rotated", "key.revoked")
    assert all(call.done > lock.ended for call in changes)


def test_the_new_kinds_of_limit_were_reached_and_a_late_replica_forgot(history):
    refusing = {c.reply["denied_by"] for c in history.acknowledged(*CHECKS)}
    assert {"bucket", "tokens", "slots", "reserved"} <= refusing
    assert {call.reply["applied"] for call in history.acknowledged("ending")} == {True, False}
    assert {call.status for call in history.acknowledged("grant")} == {200, 201}
    assert {c.reply["verdict"]["allowed"] for c in history.acknowledged("prepaid quota")} == {
        True,
        False,
    }
    assert history.accounts["prepaid"].statement["credits_used"] > 0
    assert forgotten_by(late_failover(history), history)


def late_failover(history):
    (fault,) = (fault for fault in history.faults if fault.name == "failover to a late replica")
    return next(loss for loss in history.losses if loss.began > fault.began)


def test_damage_to_the_running_system_is_caught(deployment, history):
    broken = broken_promises(asyncio.run(soak(deployment, 2, [], 0, PLANTS)))
    assert any(breach.startswith("lasting admitted") for breach in broken["Never over"])
    assert any("has no record" in breach for breach in broken["Nothing acknowledged is lost"])


def denial(history):
    return next(
        c.reply for c in history.of("lone check") if c.is_metered and not c.reply["allowed"]
    )


def admit_past_a_limit(history):
    for call in history.of("shared check"):
        if call.is_metered and call.request["limits"][0]["id"] == "lasting":
            call.reply["allowed"] = True


def admit_past_a_bucket(history):
    for call in history.of("shared check"):
        if call.is_metered and call.reply["denied_by"] == "bucket":
            call.reply["allowed"], call.request["amounts"]["tokens"] = True, 0


def hold_a_third_slot(history):
    history.calls = [call for call in history.calls if call.kind != "ending"]
    for call in history.of("reserve"):
        call.request["amounts"]["tokens"] = 0


def settle_above_the_estimate(history):
    for call in history.of("ending"):
        call.request["amounts"] = {"tokens": 5_000}


def end_a_reservation_twice(history):
    for call in history.acknowledged("ending"):
        call.reply["applied"] = True


def forget_what_was_replicated(history):
    loss = late_failover(history)
    history.losses[history.losses.index(loss)] = loss._replace(safe_until=loss.began)


def leak_a_slot(history):
    history.slots_in_use = 1


def scale_the_books(history, factor):
    status, statement, _ = history.accounts["large"]
    status["used"] = statement["used"] = statement["included"] = math.ceil(status["used"] * factor)


def lose_half_of_the_books(history):
    scale_the_books(history, 0.5)


def count_a_tenth_of_the_books_twice(history):
    scale_the_books(history, 1.1)


def never_restore_a_quota(history):
    verdict = history.acknowledged("large quota")[-1].reply["verdict"]
    verdict["limits"][-1]["remaining"] = verdict["limits"][-1]["limit"]


def forget_spent_credits(history):
    history.accounts["prepaid"].status["credits"] += 1


def admit_without_credits(history):
    for call in history.acknowledged("prepaid quota"):
        call.reply["verdict"]["allowed"] = True


def charge_a_denial(history):
    denial(history)["limits"][1]["remaining"] -= 1


def wait_a_millisecond_more(history):
    denial(history)["retry_after_ms"] += 1


def answer_after_the_thaw(history):
    (fault,) = (fault for fault in history.faults if fault.name == "PostgreSQL frozen")
    history.during(fault, *CHECKS)[0].done = fault.ended + 0.001


def hide_uncounted_calls(history):
    history.samples = [sample._replace(uncounted_calls=0) for sample in history.samples]


def hide_a_skipped_limit(history):
    next(c.reply for c in history.calls if c.is_metered and c.reply["skipped"])["skipped"] = []


def lose_a_delivery(history):
    history.deliveries = [each for each in history.deliveries if each[0] != 2]


def alter_an_event(history):
    history.acknowledged("event")[0].request["data"] = "other"


def count_usage_twice(history):
    history.usage += 1


def pass_the_bystander_beside_a_noisy_tenant(history):
    (fault,) = (fault for fault in history.faults if fault.name == "noisy tenant")
    history.probes.append(Probe(fault.began, fault.ended, allowed=True))


def undo_revocations(history):
    history.key_codes = dict.fromkeys(history.key_codes)


@pytest.mark.parametrize(
    ("forge", "promise"),
    [
        (admit_past_a_limit, "Never over"),
        (admit_past_a_bucket, "Never over"),
        (hold_a_third_slot, "Never over"),
        (settle_above_the_estimate, "Never over"),
        (end_a_reservation_twice, "Never over"),
        (forget_what_was_replicated, "Never over"),
        (leak_a_slot, "A denial costs nothing"),
        (charge_a_denial, "A denial costs nothing"),
        (wait_a_millisecond_more, "Waits are exact"),
        (answer_after_the_thaw, "Traffic never waits for the control plane"),
        (hide_uncounted_calls, "Nothing is silent"),
        (hide_a_skipped_limit, "Nothing is silent"),
        (lose_a_delivery, "Nothing acknowledged is lost"),
        (alter_an_event, "Nothing acknowledged is lost"),
        (count_usage_twice, "Nothing acknowledged is lost"),
        (undo_revocations, "Nothing acknowledged is lost"),
        (pass_the_bystander_beside_a_noisy_tenant, "Nobody can switch off somebody else's limits"),
        (lose_half_of_the_books, "What was sold is not forgotten"),
        (count_a_tenth_of_the_books_twice, "What was sold is not forgotten"),
        (never_restore_a_quota, "What was sold is not forgotten"),
        (forget_spent_credits, "What was sold is not forgotten"),
        (admit_without_credits, "What was sold is not forgotten"),
    ],
)
def test_a_forged_history_breaks_its_promise_and_no_other(pickled, forge, promise):
    forged = pickle.loads(pickled)
    forge(forged)
    assert list(broken_promises(forged)) == [promise]

"""The soak's short form, and proof that its checker can fail."""

import asyncio
import pickle

import pytest

from benchmarks.soak.checker import broken_promises
from benchmarks.soak.deployment import deployed
from benchmarks.soak.faults import FAULTS, PLANTS, UNAFFECTED
from benchmarks.soak.history import CHECKS, Probe
from benchmarks.soak.run import schedule, soak

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def deployment():
    with deployed(timeout=5) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def history(deployment):
    planned = schedule(1, rounds=1, longest=0.8, long_freeze=6)
    faults = [fault for fault in planned if fault[0] != "node 1 killed"]
    return asyncio.run(soak(deployment, 1, faults, calm_seconds=0))


def test_every_promise_holds_under_faults(history):
    assert broken_promises(history) == {}


def test_the_faults_were_felt(history):
    assert {fault.name for fault in history.faults} == FAULTS.keys() - {"node 1 killed"}
    assert {None, 200, 201, 202, 503} <= {call.status for call in history.calls}
    verdicts = {(c.reply["metered"], c.reply["allowed"]) for c in history.acknowledged(*CHECKS)}
    assert verdicts == {(True, True), (True, False), (False, True)}
    for fault in history.faults:
        assert history.during(fault, *UNAFFECTED.get(fault.name, CHECKS))
        assert any(fault.began < probe.sent < fault.recovered for probe in history.probes)
    (lock,) = (fault for fault in history.faults if fault.name == "workspace locked")
    changes = history.during(lock, "key.created", "key.rotated", "key.revoked")
    assert all(call.done > lock.ended for call in changes)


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
    ],
)
def test_a_forged_history_breaks_its_promise_and_no_other(history, forge, promise):
    forged = pickle.loads(pickle.dumps(history))
    forge(forged)
    assert list(broken_promises(forged)) == [promise]

"""The TypeScript SDK's `onFailure: "local"` counts as Python's memory store does."""

import json
import random
from datetime import UTC, datetime

import msgspec
import pytest

from tests.support.typescript import build, run
from tidegate import Gate, Limit
from tidegate._core.limits import decode_limit
from tidegate.testing import isolated

LIMITS = [
    {"rate": "5/minute"},
    {"rate": "70/10s", "cost": 9},
    {"rate": "7/minute", "algorithm": "fixed", "scope": "tenant"},
    {"rate": "3/7s burst 5"},
    {"rate": "300 tokens/minute"},
    {"rate": "100 tokens/9s burst 250", "scope": "tenant"},
    {"rate": "200 tokens/minute", "algorithm": "fixed"},
    {"rate": "150 tokens/minute", "shadow": True},
    {"rate": "2/minute", "shadow": True},
    {"rate": "2 concurrent"},
    *({"rate": f"9/{period}", "algorithm": "calendar"} for period in ("day", "week", "year")),
    {"id": "billed", "limit": 9, "algorithm": "calendar", "period": "month", "scope": "key"}
    | {"anchor": "2030-01-31T12:30:45Z"},
]
PAUSES = [0, 0, 0.001, 0.1, 0.1, 1, 1, 3, 7]


def fields_of(verdict):
    states = [msgspec.structs.astuple(state) for state in verdict.limits]
    denial = verdict.denied_by, verdict.retry_after_ms, verdict.shadow_denied_by
    return [verdict.allowed, *denial, verdict.skipped, verdict.headers, states]


def scenario(choose, gate, clock, tenant):
    """Yields steps, each with Python's answer."""
    given = choose.sample(LIMITS, choose.randint(1, 3))
    limits = [Limit.parse(**each) if "rate" in each else decode_limit(each) for each in given]
    can_check, held = all(each.algorithm != "concurrent" for each in limits), {}
    for number in range(50):
        if not held and choose.random() < 0.1:
            clock.advance(choose.choice([60, 86_400, 20 * 86_400]))
        clock.advance(choose.choice(PAUSES))
        kinds = ["reserve"] * 3 + ["check"] * 4 * can_check + ["peek", "peek", "reset"]
        kind = choose.choice(kinds + ["amend", "amend", "settle", "settle", "cancel"] * bool(held))
        whose = {"key": choose.choice("aab"), "tenant": tenant}
        amounts = {"tokens": choose.choice([0, 1, 40, 90, 260])}
        options = whose | {
            "amounts": amounts,
            "cost": 0 if kind == "peek" else choose.randint(1, 2),
        }
        verdict, which = None, number
        if kind in ("check", "peek"):
            kind, verdict = "check", gate.check(limits, **options)
        elif kind == "reset":
            gate.reset(limits, **whose)
        elif kind == "reserve":
            reservation = gate.reserve(limits, lease=3_600, **options)
            verdict = reservation.verdict
            held |= {number: reservation} if reservation else {}
        elif kind == "amend":
            verdict = held[which := choose.choice(list(held))].amend(amounts)
        else:
            reservation = held.pop(which := choose.choice(list(held)))
            reservation.settle(amounts) if kind == "settle" else reservation.cancel()
        step = {"kind": kind, "limits": given, "options": options, "which": which}
        now_ms = gate.check("1/day", key="clock", cost=0).now_ms
        yield step | {"now": now_ms, "expected": None if verdict is None else fields_of(verdict)}
    for reservation in held.values():
        reservation.cancel()


@pytest.mark.parametrize("count", [25, pytest.param(300, marks=pytest.mark.slow)])
def test_generated_steps_get_pythons_verdicts(count, tmp_path):
    build()
    choose = random.Random(count)
    with isolated() as clock, Gate() as gate:
        clock.advance(datetime(2096, 1, 30, tzinfo=UTC) - clock.now)
        steps = [step for n in range(count) for step in scenario(choose, gate, clock, f"t{n}")]
    assert 0.3 < sum(step["expected"][0] for step in steps if step["expected"]) / len(steps) < 0.7
    (file := tmp_path / "steps.json").write_text(json.dumps(steps))
    assert run("node", "test/replay-locally.js", file) == f"{len(steps)}\n"

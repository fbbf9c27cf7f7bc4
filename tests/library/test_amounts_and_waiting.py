"""Amounts, `wait` and `reset`, through both gates."""

import asyncio
import enum
import inspect
import pickle
import subprocess
import sys
from copy import deepcopy
from types import MappingProxyType, SimpleNamespace

import pytest

from tests.support.checks import left
from tests.support.processes import free_port
from tidegate import AsyncGate, Gate, Limit, TidegateError
from tidegate._core.verdict import verdict_fields
from tidegate._counters.opening import open_store
from tidegate._sdk import gates

TOKENS = ["10/minute", "1,000 tokens/minute"]


class Caller:
    """Calls either kind of gate, on a clock that moves only while the gate sleeps."""

    def __init__(self, gate, clock):
        self.gate, self.clock, self.sleeps = gate, clock, []
        gate._backend.store = open_store("memory://", "open", 1, clock.time)

    def sleep(self, seconds):
        self.sleeps.append(seconds)
        self.clock.advance(round(seconds * 1000))

    async def sleep_async(self, seconds):
        self.sleep(seconds)

    def __call__(self, method, limits, **options):
        answer = getattr(self.gate, method)(limits, **{"key": "u"} | options)
        return asyncio.run(answer) if inspect.isawaitable(answer) else answer


@pytest.fixture(params=[Gate, AsyncGate])
def call(request, clock, monkeypatch):
    call = Caller(request.param(), clock)
    monkeypatch.setattr(gates, "time", SimpleNamespace(monotonic=clock.seconds, sleep=call.sleep))
    without_sleep = SimpleNamespace(**vars(asyncio) | {"sleep": call.sleep_async})
    monkeypatch.setattr(gates, "asyncio", without_sleep)
    return call


def test_amounts_are_charged_beside_the_cost(call):
    unit = enum.Enum("Unit", {"TOKENS": "tokens"}, type=str).TOKENS
    given = [{"tokens": 400}, MappingProxyType({unit: 100}), {unit: 100.0}, {"tokens": 401}]
    verdicts = [call("check", TOKENS, amounts=amounts) for amounts in given]
    assert [left(each) for each in verdicts] == [[9, 600], [8, 500], [7, 400], [7, 400]]
    assert verdicts[-1].denied_by == "key-1000-tokens.1m"
    assert verdicts[0].headers["X-RateLimit-Limit"] == "10"
    assert verdicts[-1].headers["X-RateLimit-Limit"] == "1000"
    assert verdicts[0].headers["RateLimit-Policy"].endswith(';w=60;tidegate-unit="tokens"')


@pytest.mark.parametrize(
    ("amounts", "place"),
    [
        *(({"tokens": bad}, "amounts.tokens") for bad in (-1, 1.5, True, 10**15, "1", None, [1])),
        ({"tokens": float("nan")}, "amounts.tokens"),
        *(({name: 1}, f"amounts.{name}") for name in ("Tokens", "requests", "bucket", 5, "a" * 25)),
        ({f"u{n}": 1 for n in range(33)}, "amounts"),
        (500, "amounts"),
        ([("tokens", 1)], "amounts"),
    ],
)
def test_a_bad_amount_is_named_and_charges_nothing(call, amounts, place):
    with pytest.raises(TidegateError) as raised:
        call("check", TOKENS, amounts=amounts)
    assert list(raised.value.details["fieldErrors"]) == [place]
    assert left(call("check", TOKENS, cost=0, amounts={"tokens": 0})) == [10, 1_000]


def test_a_unit_with_no_amount_is_skipped_and_warned_of_once(call, caplog):
    for limits in (TOKENS, TOKENS, TOKENS[1]):
        verdict = call("check", limits, amounts={"token": 5_000})
        assert verdict and verdict.skipped == ["key-1000-tokens.1m"]
    assert caplog.text.count("no amount of tokens") == 1


def test_a_verdict_can_be_pickled_and_copied(call):
    for amounts in (None, {"tokens": 900}, {"tokens": 900}):
        verdict = call("check", TOKENS, amounts=amounts)
        expected = verdict_fields(verdict)
        for copy in (pickle.loads(pickle.dumps(verdict)), deepcopy(verdict)):
            assert verdict_fields(copy) == expected


def test_wait_sleeps_once_for_exactly_the_wait(call):
    verdicts = [call("wait", "4/second burst 2", timeout=0.25) for _ in range(4)]
    assert all(verdicts) and call.sleeps == [0.25, 0.25]
    assert call("wait", TOKENS, amounts={"tokens": 900})
    assert call("wait", TOKENS, amounts={"tokens": 900}) and call.sleeps[2:] == [60]


def test_wait_returns_a_denial_at_once_if_waiting_cannot_help(call):
    call("check", "1/minute")
    assert call("wait", "1/minute", timeout=59.9).retry_after_ms == 60_000
    assert call("wait", "1/minute", cost=2).denied_by == "key-1.1m"
    assert not call.sleeps
    for timeout in (-1, True, "5", float("nan")):
        with pytest.raises(TidegateError, match="timeout"):
            call("wait", "1/minute", timeout=timeout)


def test_wait_keeps_its_deadline_when_another_caller_takes_the_room(call, monkeypatch):
    def sleep_while_a_rival_checks(seconds):
        Caller.sleep(call, seconds)
        assert gates.Gate.check(call.gate, "1/second", key="u")

    call.sleep = gates.time.sleep = sleep_while_a_rival_checks
    call("check", "1/second")
    assert not call("wait", "1/second", timeout=2.5)
    assert call.sleeps == [1, 1]


def test_reset_forgets_every_limit_listed_whatever_its_unit(call, caplog):
    limits = [*TOKENS, Limit.parse("5/hour", scope="tenant")]
    call("check", [*limits, "7/day"], tenant="t", amounts={"tokens": 1_000})
    assert call("reset", limits, tenant="t") is True
    peek = call("check", [*limits, "7/day"], tenant="t", cost=0, amounts={"tokens": 0})
    assert left(peek) == [10, 1_000, 5, 6]
    assert not caplog.text
    with pytest.raises(TidegateError, match="pass key="):
        call("reset", TOKENS, key=None)


def test_a_failed_store_resets_nothing_and_a_shadow_still_refuses_nobody():
    with Gate(f"redis://127.0.0.1:{free_port()}", on_failure="closed") as gate:
        assert gate.reset("1/hour", key="u") is False
        assert gate.health().uncounted_calls == 0
        assert not gate.wait("1/hour", key="u")
        verdict = gate.check(Limit.parse("1/hour", shadow=True), key="u")
        assert (verdict.allowed, verdict.metered) == (True, False)


RACING = """
import sys
from concurrent.futures import ThreadPoolExecutor
from tidegate import Gate, Limit

gate = Gate(sys.argv[1], timeout=30, on_failure="closed")
limits = ["1/month burst 1000", "2,100 tokens/month", Limit.parse("50/month", shadow=True)]
check = lambda _: gate.check(limits, key="u", amounts={"tokens": 7})
with ThreadPoolExecutor(4) as threads:
    verdicts = list(threads.map(check, range(150)))
print(sum(v.allowed for v in verdicts), sum(v.allowed and not v.shadow_denied_by for v in verdicts))
"""


def test_racing_processes_admit_exactly_the_limit_and_denials_cost_nothing(redis):
    command = [sys.executable, "-c", RACING, redis.url]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    counts = [map(int, racer.communicate(timeout=120)[0].split()) for racer in racers]
    assert [sum(column) for column in zip(*counts, strict=True)] == [300, 50]
    with Gate(redis.url, timeout=30) as gate:
        peek = gate.check("1/month burst 1000", key="u", cost=701)
    assert left(peek) == [700] and 0 < 30 * 86_400_000 - peek.retry_after_ms < 300_000

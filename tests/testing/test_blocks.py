"""`isolated()` and `disabled()`, around gates and middleware."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta
from functools import partial
from uuid import uuid4

import fastapi
import flask
import pytest

from tests.middleware.clients import asgi_echo, call_asgi, call_wsgi, statuses, wsgi_echo
from tests.support.processes import free_port
from tests.support.project import Project, Server, bearer
from tidegate import AsyncGate, Caller, Gate, Policy, TidegateError, asgi, wsgi
from tidegate.fastapi import throttle as fastapi_throttle
from tidegate.flask import throttle as flask_throttle
from tidegate.testing import disabled, isolated

ACME = Caller(key="k1", tenant="acme", plan="small")
PLANS = {"plans": {"small": {"limits": "2/hour"}}}
POLICY = Policy.from_dict(PLANS)
THRICE = ["GET /"] * 3


@pytest.fixture(params=["asgi", "wsgi"])
def serve(request):
    if request.param == "asgi":
        return lambda **options: partial(call_asgi, asgi.RateLimitMiddleware(asgi_echo, **options))
    return lambda **options: partial(call_wsgi, wsgi.RateLimitMiddleware(wsgi_echo, **options))


@pytest.fixture
def gate_with_no_server():
    url = f"http://127.0.0.1:{free_port()}"
    with Gate(url, secret_key="krsk_made-up", project_id=str(uuid4())) as gate:
        yield gate


def passes(gate, times, rate="2/minute"):
    return [gate.check(rate, key="u").allowed for _ in range(times)]


def test_every_gate_shares_one_fresh_store_and_then_gets_its_own_back(redis, gate_with_no_server):
    with Gate(redis.url, timeout=30) as on_redis:
        in_memory = Gate()
        assert passes(on_redis, 1) == passes(in_memory, 1) == [True]
        with isolated():
            made_inside = Gate()
            gates = on_redis, gate_with_no_server, in_memory, made_inside
            assert [passes(gate, 1)[0] for gate in gates] == [True, True, False, False]
            assert passes(Gate(namespace="other"), 1) == [True]
            assert gate_with_no_server.health().metering == "metered"
        assert passes(on_redis, 2) == passes(in_memory, 2) == [True, False]
        assert passes(made_inside, 3) == [True, True, False]


def test_the_innermost_block_wins_and_an_exception_ends_it():
    gate, block = Gate(), isolated()
    with block:
        assert passes(gate, 3) == [True, True, False]
        with pytest.raises(KeyError), disabled():
            assert passes(gate, 3) == [True] * 3
            with block:
                assert passes(gate, 3) == [True, True, False]
            raise KeyError
        assert passes(gate, 1) == [False]
    assert passes(gate, 1) == [True]


def test_the_clock_moves_only_when_told_and_for_every_thread():
    gate, seen = Gate(), []
    with isolated() as clock:
        start = clock.now
        assert abs(start - datetime.now(UTC)) < timedelta(minutes=1)
        passes(gate, 2)
        clock.advance(59.999)
        thread = threading.Thread(target=lambda: seen.append(gate.check("2/minute", key="u")))
        thread.start(), thread.join()
        assert seen[0].retry_after_ms == 1
        clock.advance(timedelta(milliseconds=1))
        assert passes(gate, 1) == [True] and clock.now - start == timedelta(minutes=1)
        for wrong in (-1, "60", None, True, float("nan"), float("inf")):
            with pytest.raises(TidegateError, match="seconds: must be a number"):
                clock.advance(wrong)


def test_waiting_moves_the_clock():
    with isolated() as clock:
        start = clock.now
        assert Gate().wait("1/hour", key="u") and Gate().wait("1/hour", key="u")
        assert asyncio.run(AsyncGate().wait("1/hour", key="u"))
        assert not Gate().wait("1/hour", key="u", timeout=3_599)
        assert clock.now - start == timedelta(hours=2)


def test_an_open_reservation_keeps_its_slot_and_a_dropped_one_loses_it():
    reserve = partial(Gate().reserve, ["1 concurrent", "100 tokens/month"], key="u")
    with isolated() as clock:
        held = reserve(amounts={"tokens": 90})
        clock.advance(timedelta(days=3))
        assert reserve(amounts={"tokens": 1}).verdict.denied_by == "key-1.concurrent"
        assert held.settle({"tokens": 10})
        assert reserve(amounts={"tokens": 80})
        assert not reserve(amounts={"tokens": 1})
        clock.advance(30)
        assert reserve(amounts={"tokens": 10})


def test_disabled_gates_pass_everything_but_still_refuse_bad_input():
    gate = Gate(on_failure="closed")
    with disabled():
        assert gate.check("1/minute", key="u", cost=5)
        with gate.reserve("5 tokens/day", key="u", amounts={"tokens": 9}) as reservation:
            assert reservation and reservation.amend({"tokens": 99})
        with pytest.raises(TidegateError, match="is not a rate"):
            gate.check("often", key="u")


def test_middleware_counts_afresh_and_a_caller_stands_in_for_identify(serve):
    call = serve(policy=POLICY, identify=lambda _: Caller(key="own", plan="small"))
    assert statuses(call, *THRICE) == [200, 200, 429]
    with isolated() as clock:
        assert statuses(call, *THRICE) == [200, 200, 429]
        clock.advance(3_600)
        assert call("GET /").quota == (2, 1)
    with isolated(caller=Caller(key="k")):
        assert call("GET /").quota == (1000, 999)
    with isolated(caller=lambda request: Caller(key=request.path, plan="small")):
        assert statuses(call, *THRICE, "GET /other") == [200, 200, 429, 200]
    assert call("GET /").status == 429


def test_api_keys_need_no_server_when_a_caller_stands_in(serve, gate_with_no_server):
    call = serve(gate=gate_with_no_server, api_keys=True)
    with isolated(caller=ACME, policy=POLICY):
        assert statuses(call, *THRICE) == [200, 200, 429]
    with isolated(caller=Caller(key="k", plan="trial")):
        assert call("GET /").quota == (100, 99)
    with isolated():
        refused = call("GET /")
        assert refused.status == 503 and "caller=" in refused.json()["message"]
    with disabled():
        assert statuses(call, *THRICE) == [200] * 3


def test_a_handler_may_name_any_unit_while_the_servers_policy_is_unknown(gate_with_no_server):
    def app(environ, start_response):
        environ["tidegate"].reserve({"tokens": 5})
        return wsgi_echo(environ, start_response)

    call = partial(call_wsgi, wsgi.RateLimitMiddleware(app, gate=gate_with_no_server))
    with isolated(caller=ACME):
        assert call("GET /").status == 200
    with isolated(caller=ACME, policy=POLICY), pytest.raises(TidegateError, match="not declared"):
        call("GET /")


@pytest.mark.slow
def test_a_server_gives_its_policy_and_keys_but_is_charged_nothing(serve, tmp_path):
    with Server(tmp_path) as server:
        project = Project(server, PLANS)
        key = project.new_key(project.new_tenant(plan="small"))
        with Gate(server.url, **project.options) as gate:
            call = serve(gate=gate, api_keys=True)
            with isolated():
                assert statuses(call, *THRICE, headers=bearer(key)) == [200, 200, 429]
                assert call("GET /").status == 401
            with isolated(caller=ACME):
                assert statuses(call, *THRICE) == [200, 200, 429]
            assert call("GET /", bearer(key)).quota == (2, 1)
        assert project.usage() == (1, 0)


def test_disabled_middleware_refuses_nothing_and_still_names_the_caller():
    def identify(request):
        if request.path == "/bad":
            raise TidegateError("API_KEY_INVALID")
        return ACME

    def app(environ, start_response):
        environ["tidegate"].reserve({"tokens": 10**9})
        start_response("200 OK", [])
        return [str(getattr(environ["tidegate"].caller, "key", None)).encode()]

    limited = wsgi.RateLimitMiddleware(app, policy=POLICY, identify=identify, max_json_bytes=1)
    call = partial(call_wsgi, limited, headers={"Content-Type": "application/json"}, chunks=[b"{}"])
    with disabled():
        assert [call(line).body for line in [*THRICE, "GET /bad"]] == [b"k1"] * 3 + [b"None"]
        assert "X-RateLimit-Limit" not in call("GET /").headers
    with disabled(caller=Caller(key="other")):
        assert call("GET /bad").body == b"other"


def test_a_throttled_view_can_be_called_directly_only_while_disabled():
    @flask_throttle("1/minute")
    def view():
        return flask.request.environ["tidegate"].caller

    @fastapi_throttle("1/minute")
    async def endpoint(request):
        await request.state.tidegate.reserve({"tokens": 1})
        return request.state.tidegate.caller

    with flask.Flask(__name__).test_request_context():
        with disabled(caller=ACME):
            assert view() == view() == ACME
            assert asyncio.run(endpoint(request=fastapi.Request({"type": "http"}))) == ACME
        with isolated(), pytest.raises(TidegateError, match=r"testing\.disabled"):
            view()


def test_wrong_arguments_are_named():
    with pytest.raises(TidegateError, match="caller: must be a Caller"):
        isolated(caller="acme")
    with pytest.raises(TidegateError, match="policy: can't read"):
        isolated(policy="missing.toml")
    with pytest.raises(TidegateError, match=r"Plain: is not a unittest\.TestCase"):
        disabled()(type("Plain", (), {}))


def test_a_quota_renews_on_the_tests_clock(serve):
    call = serve(policy=Policy.from_dict({"default": {"quotas": ["2/month"]}}))
    anchor = datetime.now(UTC) - timedelta(days=10)
    with isolated(caller=Caller(tenant="acme", billing_anchor=anchor)) as clock:
        assert statuses(call, *THRICE) == [200, 200, 429]
        clock.advance(timedelta(days=17))
        assert call("GET /").json()["code"] == "QUOTA_EXCEEDED"
        clock.advance(timedelta(days=5))
        assert statuses(call, *THRICE) == [200, 200, 429]

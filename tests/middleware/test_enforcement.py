"""Each rule, through both the ASGI and the WSGI middleware."""

from functools import partial

import pytest

from tests.middleware.clients import asgi_echo, call_asgi, call_wsgi, identify, statuses, wsgi_echo
from tests.support.processes import free_port
from tidegate import Caller, Gate, Policy, TidegateError, asgi, wsgi
from tidegate._core.policy import key_overrides, resolve
from tidegate._counters.opening import open_store
from tidegate._sdk.enforcement.enforcer import Enforcer
from tidegate._sdk.enforcement.identity import Identity
from tidegate._sdk.enforcement.request import Request, WsgiHeaders
from tidegate._sdk.enforcement.steps import run_blocking

ACME = {"X-Key": "k1", "X-Tenant": "acme"}
JSON = {"Content-Type": "Application/JSON; charset=utf-8"}
PREFLIGHT = {"Origin": "https://a.example", "Access-Control-Request-Method": "GET"}


@pytest.fixture(params=["asgi", "wsgi"])
def serve(request, clock):
    def build(default=None, routes=None, plans=None, units=None, **options):
        gate = Gate()
        gate._backend.store = open_store("memory://", "open", 1, clock.time)
        policy = Policy.from_dict(
            {"default": default, "routes": routes, "plans": plans, "units": units}
        )
        options = {"gate": gate, "policy": policy, "identify": identify} | options
        if request.param == "asgi":
            return partial(call_asgi, asgi.RateLimitMiddleware(asgi_echo, **options))
        return partial(call_wsgi, wsgi.RateLimitMiddleware(wsgi_echo, **options))

    return build


def test_every_route_has_the_default_address_limit(serve):
    assert serve(policy=None, identify=None)("GET /anything").quota == (120, 119)


def test_a_429_says_what_was_hit_and_when_to_come_back(serve, clock):
    call = serve({"limits": "1/minute"})
    call("GET /", ACME)
    clock.advance(500)
    reply = call("GET /", ACME)
    assert (reply.status, reply.json()["code"], reply.quota) == (429, "RATE_LIMITED", (1, 0))
    assert reply.json()["details"] == {"scope": "key", "retryAfterSeconds": 60}
    assert reply.headers["Retry-After"] == "60"
    assert int(reply.headers["X-RateLimit-Reset"]) * 1000 == clock() + 59_500
    clock.advance(59_500)
    assert call("GET /", ACME).status == 200


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("::ffff:192.0.2.1", "192.0.2.1", 429),
        ("2001:db8:0:1::1", "2001:db8:0:1:ffff::2", 429),
        ("2001:db8:0:1::1", "2001:db8:0:2::1", 200),
    ],
)
def test_which_addresses_share_a_counter(serve, first, second, status):
    call = serve({"ip": "1/minute"})
    assert [call("GET /", peer=peer).status for peer in (first, second)] == [200, status]


@pytest.mark.parametrize(
    ("peer", "trusted"),
    [("10.0.0.1", ["10.0.0.0/8"]), ("10.0.0.1", "::ffff:10.0.0.0/120"), (None, "unix, 10.0.0.2")],
)
def test_only_a_trusted_proxy_can_name_the_client(serve, peer, trusted):
    call = serve({"ip": "1/minute"}, trusted_proxies=trusted)

    def status(peer, *hops):
        return call("GET /", [("X-Forwarded-For", hop) for hop in hops], peer=peer).status

    assert [status(peer, "192.0.2.1"), status(peer, "192.0.2.2:80, 10.0.0.2")] == [200, 200]
    assert status(peer, "192.0.2.3", "192.0.2.1") == 429
    assert [status("198.51.100.1", f"192.0.2.{n}") for n in (4, 5)] == [200, 429]


def test_likely_mistakes_are_each_warned_of_once(serve, caplog, monkeypatch):
    monkeypatch.setenv("WEB_CONCURRENCY", "3")
    call = serve()
    for _ in range(2):
        reply = call("GET /", ACME | {"X-Forwarded-For": "192.0.2.9", "X-Plan": "gold"})
    assert reply.quota == (1000, 998)
    statuses(serve(routes={"/": {"limits": "1/s"}}, identify=None), "GET /", "GET /")
    for text in ("trusted_proxies", "'gold'", "no identify"):
        assert caplog.text.count(text) == 1
    assert "several worker" in caplog.text


def test_an_empty_tenant_stays_the_reason(serve):
    call = serve({"limits": "3/minute", "tenant_multiplier": 1})
    assert statuses(call, *["GET /"] * 3, headers=ACME | {"X-Key": "k2"}) == [200] * 3
    for _ in range(5):
        reply = call("GET /", ACME)
        assert (reply.quota, reply.json()["details"]["scope"]) == ((3, 0), "tenant")


def test_the_address_is_spent_first_and_its_refusal_spends_no_key(serve):
    call = serve({"ip": "2/minute", "limits": "1/minute"})
    replies = [call("GET /", ACME) for _ in range(2)] + [call("GET /", {"X-Key": "k2"})]
    assert [reply.json()["details"]["scope"] for reply in replies[1:]] == ["key", "ip"]
    assert call("GET /", {"X-Key": "k2"}, peer="192.0.2.2").status == 200


def test_a_route_has_one_counter_whatever_the_spelling(serve):
    call = serve(routes={"GET /é/{id}": {"ip": "1/minute"}})
    assert call("GET /é/1", ACME).quota == (1, 0)
    assert statuses(call, "GET /é/2", "HEAD /é/3", "get //é/4/", "PUT /é/5") == [429] * 3 + [200]
    assert call("GET /é/6", root="/api").status == 429


def test_costs(serve):
    routes = {"/export": {"cost": 4, "limits": "1/hour"}, "/huge": {"cost": 11}, "/me": {"cost": 0}}
    call = serve({"limits": "10/hour"}, routes | {"/rest": {"cost": 6}})
    assert statuses(call, "GET /export", "GET /export", headers=ACME) == [200, 429]
    huge = call("GET /huge", ACME)
    assert (huge.status, huge.json()["code"], huge.quota) == (400, "COST_EXCEEDS_LIMIT", (10, 6))
    assert "Retry-After" not in huge.headers
    assert call("GET /rest", ACME).quota == (10, 0)
    free = call("GET /me", ACME)
    assert (free.status, free.quota) == (200, (10, 0))


@pytest.mark.parametrize("limits", ["5/minute; 9/hour", "9/minute; 5/hour", "5/second; 5/day"])
def test_a_pass_has_the_headers_of_its_verdict(serve, clock, limits):
    call, gate = serve({"limits": limits}), Gate()
    gate._backend.store = open_store("memory://", "open", 1, clock.time)
    resolved = list(resolve(Policy.from_dict({"default": {"limits": limits}})).limits)
    for step_ms in (0, 1, 1_499):
        clock.advance(step_ms)
        expected = gate.check(resolved, key="k1", tenant="acme").headers
        reply = call("GET /", ACME)
        assert {name: reply.headers[name] for name in expected} == expected


def test_a_plan_change_keeps_usage(serve):
    call = serve({"limits": "1/hour"}, plans={"pro": {"limits": "3/hour"}})
    call("GET /", ACME)
    assert call("GET /", ACME | {"X-Plan": "Pro"}).quota == (3, 1)


def test_partner_keys_count_by_client_under_the_practice(serve):
    call = serve({"limits": "1/hour", "tenant_multiplier": 2})
    pairs = [("k1", "a"), ("k2", "a"), ("k1", "b"), ("k1", "c")]
    replies = [call("GET /", ACME | {"X-Key": key, "X-Client": client}) for key, client in pairs]
    assert [reply.status for reply in replies] == [200, 429, 200, 429]
    assert replies[3].json()["details"]["scope"] == "tenant"


def test_only_real_preflights_are_free(serve):
    call = serve({"ip": "1/minute"}, cors_origins=["https://A.example/"])
    assert [call("OPTIONS /").status, call("OPTIONS /", PREFLIGHT).status] == [200, 200]
    refused = call("OPTIONS /", PREFLIGHT | {"Content-Length": "2"})
    assert refused.status == 429
    assert refused.headers["Access-Control-Allow-Origin"] == "https://a.example"
    assert "Access-Control-Allow-Origin" not in call("GET /", {"Origin": "null"}).headers


@pytest.mark.parametrize("framing", [{"Content-Length": "11"}, {"Transfer-Encoding": "chunked"}])
def test_a_json_body_over_the_cap_is_refused_and_spends_no_key(serve, framing):
    call = serve(max_json_bytes=10)
    reply = call("POST /", ACME | JSON | framing, chunks=[b"123456", b"78901"])
    assert (reply.status, reply.json()["code"]) == (413, "REQUEST_BODY_TOO_LARGE")
    assert reply.quota == (1000, 1000)
    assert call("POST /", JSON, chunks=[b"12345", b"67890"]).body == b"1234567890"
    assert call("POST /", {"Content-Type": "application/x-ndjson"} | framing).status == 200


def test_the_cap_is_5_mb_unless_set(serve):
    for options, extra, status in (({}, 0, 200), ({}, 1, 413), ({"max_json_bytes": None}, 1, 200)):
        assert serve(**options)("POST /", JSON, chunks=[bytes(5 * 2**20 + extra)]).status == status


def test_identify_may_be_async_and_may_refuse(serve):
    async def by_key(request):
        if "x-key" not in request.headers:
            raise TidegateError("API_KEY_MISSING")
        assert (request.client_ip, dict(request.headers)["x-key"]) == ("192.0.2.1", "k1")
        return Caller(key=request.headers["X-KEY"])

    call = serve(identify=by_key)
    assert call("GET /", ACME).quota == (1000, 999)
    refused = call("GET /")
    assert (refused.status, refused.quota) == (401, (120, 118))
    with pytest.raises(TypeError, match="Caller or None"):
        serve(identify=lambda request: "k1")("GET /")


def test_each_route_chooses_what_a_lost_store_means(serve):
    routes = {f"/{mode}": {"on_failure": mode, "ip": "1/minute"} for mode in ("closed", "local")}
    call = serve(routes=routes, gate=Gate(f"redis://127.0.0.1:{free_port()}"))
    passed = call("GET /", ACME)
    assert (passed.status, passed.headers.get("X-RateLimit-Limit")) == (200, None)
    assert call("GET /closed").json()["code"] == "LIMITER_UNAVAILABLE"
    assert statuses(call, "GET /closed/", "GET /local", "GET /local") == [503, 200, 429]


def test_a_request_takes_two_round_trips(serve, redis):
    with Gate(redis.url, timeout=30) as gate:
        call = serve(routes={"/": {"ip": "9/minute", "limits": "9/minute"}}, gate=gate)
        call("GET /", ACME)
        before = redis.script_calls()
        assert call("GET /", ACME).quota == (9, 7)
        assert redis.script_calls() - before == 2


@pytest.mark.parametrize(
    "options",
    [{"gate": "redis://"}, {"trusted_proxy": []}, {"trusted_proxies": ["*"]}, {"policy": "absent"}],
)
def test_a_bad_option_is_refused_by_name(serve, options):
    with pytest.raises(TidegateError) as caught:
        serve(**options)
    assert list(caught.value.details["fieldErrors"]) == list(options)


def test_the_policy_and_the_identity_may_change_and_each_outcome_is_heard():
    store, caller, heard = Gate()._backend.store, Caller(key="k"), []
    policies = iter(Policy.from_dict({"default": {"limits": f"{n}/hour"}}) for n in (2, 3, 4))
    revoked = Identity(caller, refusal=TidegateError("API_KEY_REVOKED"))
    found = iter([caller, revoked, Identity(caller, key=key_overrides({"limits": "9/hour"}))])
    enforcer = Enforcer(
        namespace="s",
        policy=lambda: next(policies),
        identify=lambda request: next(found),
        on_outcome=heard.append,
    )
    for _ in range(3):
        run_blocking(enforcer.steps(Request("GET", "/", WsgiHeaders({}), None)), store, bool)
    states = [outcome.verdict.limits[0] for outcome in heard]
    assert [(state.limit, state.remaining) for state in states] == [(2, 1), (3, 2), (9, 7)]
    assert [outcome.refusal for outcome in heard] == [None, revoked.refusal, None]


def test_a_routes_amounts_are_charged_to_the_plans_limits_on_that_unit(serve):
    routes = {
        "POST /chat": {"amounts": {"tokens": 40}},
        "POST /free": {"amounts": {"tokens": 20}, "cost": 0},
        "POST /huge": {"amounts": {"tokens": 101}},
    }
    call = serve({"limits": "9/minute; 100 tokens/minute"}, routes, units=["tokens"])
    lines = "POST /chat", "POST /chat", "POST /chat", "POST /free", "POST /free", "GET /"
    assert [(reply.status, reply.quota) for reply in (call(line, ACME) for line in lines)] == [
        (200, (9, 8)),
        (200, (9, 7)),
        (429, (100, 20)),
        (200, (100, 0)),
        (429, (100, 0)),
        (200, (9, 6)),
    ]
    refusal = call("POST /huge", ACME).json()
    assert refusal["code"] == "COST_EXCEEDS_LIMIT" and "100 tokens" in refusal["message"]


def test_shadows_and_unlimited_plans_refuse_nobody_and_show_no_header(serve):
    trial = [{"rate": "1/minute", "shadow": True}]
    plans = {"internal": {"limits": "unlimited"}}
    call = serve({"limits": trial, "ip": trial}, plans=plans)
    for headers in (ACME, ACME, ACME | {"X-Plan": "internal"}):
        reply = call("GET /", headers)
        assert reply.status == 200 and "ratelimit" not in str(reply.headers).lower()
    call = serve({"limits": trial, "ip": "1/second burst 7"})
    assert [call("GET /", ACME).quota for _ in range(2)] == [(7, 6), (7, 5)]


def test_a_429_is_the_same_with_and_without_its_template(serve):
    call = serve({"limits": "1/minute"})
    call("GET /", ACME)
    plain, for_browser = call("GET /", ACME), call("GET /", ACME | {"Origin": "https://a.example"})
    for name in ("Vary", "Access-Control-Expose-Headers"):
        del for_browser.headers[name]
    assert (sorted(plain.headers), plain.body) == (sorted(for_browser.headers), for_browser.body)


def test_a_shadow_on_a_free_route_leaves_its_headers_alone(serve):
    routes = {"GET /a": {"cost": 0, "limits": [{"rate": "1/minute", "shadow": True}]}}
    call = serve({"limits": "9/minute"}, routes)
    assert [call("GET /a", ACME).quota for _ in range(2)] == [(9, 9)] * 2


def test_a_routes_limit_on_a_unit_that_it_gives_no_amount_of_is_warned_of_once(serve, caplog):
    call = serve(routes={"GET /a": {"limits": "5 tokens/minute"}}, units=["tokens"])
    assert [call("GET /a", ACME).status for _ in range(2)] == [200, 200]
    assert caplog.text.count("A limit on tokens is idle on GET /a") == 1


def test_a_path_that_may_reach_two_routes_earns_neithers_refund(serve):
    call = serve({"limits": "9/minute"}, {"GET /login": {"refund_on": [200]}})
    lines = "GET /login", "GET /login", "GET /report/../login", "GET /report/../login"
    assert [call(line, ACME).quota[1] for line in lines] == [8, 8, 8, 7]

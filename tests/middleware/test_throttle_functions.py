"""Functions in `@throttle`, in every framework, and throttles on blueprints and routers."""

import re
from functools import partial

import pytest
from fastapi import APIRouter, FastAPI
from flask import Blueprint, Flask

import tidegate.fastapi
import tidegate.flask
from tests.middleware.clients import call_asgi, call_wsgi, statuses
from tests.middleware.frameworks import Builder, header, later
from tidegate import Gate, TidegateError
from tidegate.testing import isolated

TOKENS = {"units": ["tokens"]}


def each(send, name, values, **others):
    return [send(**{name: value}, **others).status for value in values]


def test_per_counts_any_string_apart_and_none_skips(build, given):
    send = build(build.throttle("1/minute", per=given(header("User"))))
    users = ["ada", "Ada", "", "a:{b}" * 99, "é"]
    assert each(send, "user", users * 2) == [200] * 5 + [429] * 5
    assert send(user="ada", peer="192.0.2.9", key="k").status == 429
    assert [send().status, send().status] == [200, 200]
    assert send(user="new", key="k").quota == (1, 0)


def test_the_rate_can_follow_the_caller_and_a_new_size_keeps_the_usage(build, given):
    rates = {"free": "2/minute", "pro": ["4/minute", "9/hour"], "staff": "Unlimited"}
    rate = given(lambda request: rates[request.caller.plan])
    send = build(build.throttle(rate, per="Key"), policy={"plans": {plan: {} for plan in rates}})
    assert each(send, "plan", ["free"] * 3 + ["pro"] * 3, key="k") == [200, 200, 429] * 2
    assert send(key="k", plan="staff").quota == (1000, 995)
    assert send().status == 200  # With no caller, the function is not asked.


def test_a_cost_is_charged_to_the_plan_as_a_fixed_one_is(build, given):
    cost = given(header("Rows", int))
    send = build(
        build.throttle("3/minute", per="key", cost=cost), policy={"default": {"limits": "50/hour"}}
    )
    assert each(send, "rows", [48, 3, 51, 0], key="k") == [200, 429, 400, 200]
    assert each(send, "rows", [2, 0], key="k") == [200, 429]


def test_a_condition_switches_its_whole_throttle_and_no_other(build, given):
    when = given(header("Bulk", lambda text: text == "yes"))
    bulk = build.throttle("1/minute", cost=100, when=when, refund_on=404)
    send = build(bulk, build.throttle("9/minute"), policy={"default": {"limits": "104/hour"}})
    assert each(send, "status", [404, 200, 200], bulk="yes", key="k") == [404, 200, 429]
    assert each(send, "status", [404] * 5, bulk="no", key="k") == [404] * 4 + [429]


@pytest.mark.parametrize(
    "function",
    [
        lambda request: request.headers.get("x-bulk"),
        lambda request: re.match("y", request.headers.get("x-bulk", "")),
        lambda request: request.headers.get("x-bulk", "").split(),
        lambda request: "x-bulk" in request.headers and request.caller,
    ],
)
def test_a_condition_is_read_as_if_reads_it_and_that_is_logged_once(build, given, caplog, function):
    send = build(build.throttle("1/minute", when=given(function)))
    assert [send(key="k").status, send(key="k").status] == [200, 200]
    assert each(send, "bulk", ["yes"] * 2, key="k") == [200, 429]
    assert caplog.text.count("The when function") == 1 and "yes" not in caplog.text


def test_a_refusal_spends_no_other_subject_and_no_plan(build):
    per_org, per_user = (
        build.throttle(f"{n}/hour", per=header(name)) for n, name in [(3, "Org"), (1, "User")]
    )
    for throttles in ((per_org, per_user), (per_user, per_org)):
        send = build(*throttles, policy={"default": {"limits": "2/hour"}})
        assert each(send, "user", "aaaabc", org="o", key="k") == [200, 429, 429, 429, 200, 429]
        assert each(send, "user", "cd", org="o", key="other") == [200, 429]
        assert send(user="d", org="other").status == 200


def test_a_subject_can_have_refunds_amounts_and_slots(build):
    rate = "2/hour; 100 tokens/hour; 1 concurrent"
    send = build(build.throttle(rate, per=header("User"), refund_on="5xx"), policy=TOKENS)
    assert each(send, "status", [503] * 3, user="a", tokens=90) == [503] * 3
    assert each(send, "tokens", [60, 60, 40, 0], user="a") == [200, 429, 200, 429]
    send = build(build.throttle("100 tokens/hour", per=header("User")), policy=TOKENS)
    assert each(send, "tokens", [60, 60, 40], user="a") == [200, 429, 200]


def test_a_refused_key_still_counts_for_its_address_unless_that_is_exempt(build):
    def identify(_):
        raise TidegateError("API_KEY_INVALID")

    anonymous = build.throttle("1/minute", when=lambda request: request.caller is None)
    unasked = build.throttle("1/minute", per=lambda request: request.caller.key)
    policy = {"default": {"ip_exempt": ["203.0.113.0/24"]}}
    send = build(anonymous, unasked, identify=identify, policy=policy)
    assert each(send, "peer", ["192.0.2.1"] * 2 + ["203.0.113.1"] * 2) == [401, 429, 401, 401]
    assert send().json()["details"]["scope"] == "ip"


def broken(_):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("argument", "function", "logged"),
    [
        ("when", broken, "The when function broken ("),
        ("per", later(broken), "KeyError: 'oops'"),
        ("when", lambda request: request.path.isdigit, "must return True or False, not a value"),
        ("when", lambda _: object(), "must return True or False, not a value of type object"),
        ("per", lambda request: request.args["user"], "or HttpRequest is in request.raw"),
        ("when", later(lambda _: "no"), "must return True or False"),
        ("per", lambda _: b"secret", "must return a string or None, not a value of type bytes"),
        ("rate", lambda _: None, "must return a rate"),
        ("rate", lambda _: [], "must return a rate"),
        ("rate", lambda _: "", "the rate is empty"),
        ("rate", lambda _: "5/fortnight", "unknown unit 'fortnight'"),
        ("rate", lambda _: "5 tokens/minute", "the unit 'tokens' is not declared"),
        ("cost", lambda _: -1, "must return an integer from 0 to 1,000"),
        ("cost", lambda _: True, "must return an integer from 0 to 1,000"),
    ],
)
def test_a_function_that_fails_is_named_and_the_request_does_not_pass(
    build, caplog, argument, function, logged
):
    reply = build(build.throttle(**{"rate": "5/minute", "per": "key", argument: function}))(key="k")
    assert (reply.status, reply.json()["code"]) == (500, "INTERNAL")
    assert f"The {argument} function" in caplog.text and logged in caplog.text
    assert (
        ".py, line" in caplog.text and "b'secret" not in caplog.text and b"oops" not in reply.body
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rate": lambda: "5/minute"}, r"rate: is missing.*takes \(request\)"),
        ({"rate": "5/minute", "per": lambda: "a"}, r"per: must be a function that takes \(request"),
        ({"rate": "5/minute", "when": True}, "when: must be a function"),
        ({"rate": "often", "when": bool}, "rate: 'often' is not a rate"),
        ({"rate": "5 tokens/hour", "when": bool}, "can't have a unit"),
        ({"rate": str, "per": "user"}, "per: "),
        ({"per": str, "cost": 5}, "rate: is missing"),
        ({"when": bool}, "rate: is missing"),
    ],
)
def test_wrong_arguments_fail_at_import(arguments, message):
    with pytest.raises(TidegateError, match=message):
        tidegate.flask.throttle(**arguments)


def test_a_bare_throttle_is_not_taken_for_a_rate_function():
    with Builder("django") as build, pytest.raises(TidegateError, match="rate: on /, is missing"):
        build(build.throttle)


def test_a_bare_throttle_fails_where_it_is_written():
    def rate(request):
        return "1/minute"

    tidegate.flask.throttle(rate)
    with pytest.raises(TidegateError, match="rate: is missing"):

        @tidegate.flask.throttle
        @Flask(__name__).get("/<name>")
        def above_its_route(name): ...


def test_workers_share_a_subject_on_redis_whose_name_does_not_hold_it(build, redis):
    with Gate(redis.url, timeout=30) as gate:
        first, second = (
            build(build.throttle("1/hour", per=header("Token")), gate=gate) for _ in "ab"
        )
        assert [first(token="hunter2").status, second(token="hunter2").status] == [200, 429]
    assert "hunter2" not in str(redis.call("KEYS", "*"))


def test_functions_work_under_a_tests_clock(build):
    send = build(build.throttle(lambda _: "1/minute", per=header("User")))
    with isolated() as clock:
        assert each(send, "user", "aa") == [200, 429]
        clock.advance(60)
        assert send(user="a").status == 200


def view():
    return {}


def flask_groups(limit, is_last):
    app, outer, inner = Flask(__name__), Blueprint("outer", __name__), Blueprint("inner", __name__)
    tidegate.flask.Tidegate(app)
    outer.add_url_rule("/before", "before", view)
    inner.add_url_rule("/nested", "nested", view)
    outer.register_blueprint(inner)
    assert is_last or limit(outer) is outer
    outer.add_url_rule("/after", "after", view)
    outer.add_url_rule("/own", "own", tidegate.flask.throttle("1/hour")(lambda: {"own": True}))
    app.add_url_rule("/outside", "outside", view)
    app.register_blueprint(outer, name="renamed")
    assert not is_last or limit(outer) is outer
    return partial(call_wsgi, app)


def fastapi_groups(limit, is_last):
    app, outer, inner = FastAPI(), APIRouter(), APIRouter()
    tidegate.fastapi.install(app)
    outer.get("/before")(view)
    inner.get("/nested")(view)
    outer.include_router(inner)
    assert is_last or limit(outer) is outer
    outer.get("/after")(view)
    outer.get("/own")(tidegate.fastapi.throttle("1/hour")(lambda: {"own": True}))
    app.get("/outside")(view)
    app.include_router(outer)
    assert not is_last or limit(outer) is outer
    return partial(call_asgi, app)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("per", ["ip", header("User")], ids=["address", "function"])
@pytest.mark.parametrize("framework", ["flask", "fastapi"])
def test_a_throttle_on_a_group_limits_each_of_its_routes(framework, per, is_last):
    limit = getattr(tidegate, framework).throttle("2/minute", per=per)
    call = {"flask": flask_groups, "fastapi": fastapi_groups}[framework](limit, is_last)
    paths = ["before", "after", "nested", "own", "outside"]
    passed = [statuses(call, *[f"GET /{p}"] * 3, headers={"X-User": "a"}).count(200) for p in paths]
    assert passed == [2, 2, 2, 1, 3]


def test_a_routers_throttle_leaves_another_router_with_the_same_endpoint_alone():
    app, old, new = FastAPI(), APIRouter(), APIRouter()
    tidegate.fastapi.install(app)
    for router in (old, new):
        router.get("/items")(view)
    app.include_router(tidegate.fastapi.throttle("1/minute")(old), prefix="/v1")
    app.include_router(new, prefix="/v2")
    asked = ["GET /v1/items", "GET /v2/items"] * 2
    assert statuses(partial(call_asgi, app), *asked) == [200, 200, 429, 200]


def test_a_throttled_blueprint_does_not_run_without_the_middleware(caplog):
    app, shop = Flask(__name__), tidegate.flask.throttle("1/minute")(Blueprint("shop", __name__))
    shop.get("/")(view)
    app.register_blueprint(shop)
    assert call_wsgi(app, "GET /").status == 500 and "was not enforced" in caplog.text

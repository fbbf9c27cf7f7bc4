"""`exempt_when` and `on_refusal`, in every framework."""

import pytest

from tests.middleware.clients import identify
from tests.middleware.frameworks import Builder, header
from tidegate import Caller, TidegateError, wsgi

ONE_OF_EACH = {"units": ["tokens"], "default": {"ip": "1/hour", "limits": "1/hour; 5 tokens/hour"}}
INTERNAL = "10.0.0.1"


def is_internal(request):
    return request.client_ip == INTERNAL


def in_our_shape(request, error):
    who = request.caller and request.caller.key
    return (420, {"X-Ours": 1}, {"error": error.code, "who": who}) if error.status == 429 else None


def test_an_exempt_request_is_counted_by_nothing(build, given):
    throttles = build.throttle("1/hour"), build.throttle("1/hour", per=header("Key"))
    send = build(*throttles, policy=ONE_OF_EACH, exempt_when=given(is_internal))
    replies = [send(peer=INTERNAL, key="k", tokens=99) for _ in range(3)]
    assert [reply.status for reply in replies] == [200] * 3
    assert "X-RateLimit-Limit" not in replies[0].headers
    assert [send(key="k", tokens=5).status for _ in range(2)] == [200, 429]


def test_an_exempt_request_still_needs_its_key_its_permissions_and_a_small_body(build):
    def verify(request):
        if (key := request.headers.get("X-Key")) == "bad":
            raise TidegateError("API_KEY_REVOKED")
        return key and Caller(key=key, permissions=[key])

    policy = {"routes": {"POST /": {"requires": ["write"]}}}
    send = build(policy=policy, identify=verify, exempt_when=lambda _: True, max_json_bytes=9)
    replies = [send("POST /"), *(send("POST /", key=key) for key in ("bad", "read", "write"))]
    assert [reply.status for reply in replies] == [401, 401, 403, 200]
    assert send(key="bad").status == 401
    large = {"Content-Type": "application/json", "Content-Length": "10"}
    assert send("POST /", key="write", headers=large).status == 413


def test_an_exemption_may_return_a_headers_value(build, given):
    exempt_when = given(lambda request: request.headers.get("x-internal"))
    send = build(exempt_when=exempt_when, policy={"default": {"ip": "1/hour"}})
    assert [send().status, send().status, send(internal="1").status] == [200, 429, 200]


@pytest.mark.parametrize("function", [lambda _: "false", lambda _: 1 / 0])
def test_a_failing_exemption_lets_nothing_through(build, given, caplog, function):
    assert build(exempt_when=given(function))().status == 500
    assert "The exempt_when function" in caplog.text


def test_on_refusal_reshapes_a_refusal_and_keeps_its_other_headers(build, given):
    def verify(request):
        if "X-Key" not in request.headers:
            raise TidegateError("API_KEY_MISSING")
        return identify(request)

    policy = {"default": {"limits": "1/hour"}}
    send = build(policy=policy, identify=verify, on_refusal=given(in_our_shape))
    assert send(key="k").status == 200
    reply = send(key="k")
    assert (reply.status, reply.json()) == (420, {"error": "RATE_LIMITED", "who": "k"})
    assert (reply.quota, reply.headers["X-Ours"]) == ((1, 0), "1") and reply.headers["Retry-After"]
    assert reply.headers.getlist("Content-Length") == [str(len(reply.body))]
    assert send().json()["code"] == "API_KEY_MISSING"


def test_a_handlers_refused_reserve_goes_to_on_refusal_and_costs_nothing(build, given):
    policy = {"units": ["tokens"], "default": {"limits": "2/hour; 5 tokens/hour"}}
    send = build(policy=policy, on_refusal=given(in_our_shape))
    assert [send(key="k", tokens=n).status for n in (4, 4, 4, 1, 0)] == [200, 420, 420, 200, 420]


def test_its_own_headers_replace_the_usual_ones(build):
    headers = [("content-type", "text/html"), ("retry-after", "1"), ("Content-Length", "99")]
    send = build(policy=ONE_OF_EACH, on_refusal=lambda *_: (503, headers, "<p>é"))
    reply = send() and send()
    assert (reply.status, reply.body) == (503, "<p>é".encode())
    names = ("Content-Type", "Retry-After", "Content-Length")
    assert [reply.headers.getlist(name) for name in names] == [["text/html"], ["1"], ["5"]]


@pytest.mark.parametrize(
    "answer",
    [
        *(429, (429, b""), ("429", {}, b""), (99, {}, b""), (204, {}, b"x"), (429, 5, b"")),
        *((429, {"A": "b\r\nSet-Cookie: c"}, b""), (429, {"A b": ""}, b""), (429, {"A": "☃"}, b"")),
        *((429, {}, 5), (429, {}, [object()]), KeyError),
    ],
)
def test_a_failing_on_refusal_is_named_and_the_usual_refusal_is_sent(build, caplog, answer):
    def ours(request, error):
        return {}[0] if answer is KeyError else answer

    send = build(policy=ONE_OF_EACH, on_refusal=ours)
    reply = send() and send()
    assert (reply.status, reply.json()["code"]) == (429, "RATE_LIMITED")
    assert "The on_refusal function" in caplog.text and ".ours (" in caplog.text


def test_django_takes_dotted_paths():
    with Builder("django") as build:
        options = {"exempt_when": "is_internal", "on_refusal": "in_our_shape"}
        send = build(policy=ONE_OF_EACH, **{k: f"{__name__}.{v}" for k, v in options.items()})
        assert [send().status, send().status, send(peer=INTERNAL).status] == [200, 420, 200]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exempt_when": True}, r"exempt_when: must be a function that takes \(request\)"),
        ({"on_refusal": is_internal}, r"on_refusal: must be a function that takes \(request, err"),
        ({"read_key": is_internal}, "read_key: needs api_keys=True"),
    ],
)
def test_wrong_options_fail_at_start_up(options, message):
    with pytest.raises(TidegateError, match=message):
        wsgi.RateLimitMiddleware(print, **options)

"""A request's reservation, from the handler to the end of its response, in every framework."""

import asyncio
import contextlib
import gc
from functools import partial
from types import ModuleType

import django
import flask
import pytest
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse, StreamingHttpResponse
from django.test import override_settings
from django.urls import re_path
from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import StreamingResponse
from werkzeug.test import create_environ

from tests.middleware.clients import call_asgi, call_wsgi, identify
from tests.support.checks import left
from tests.support.processes import eventually
from tidegate import Gate, Policy, TidegateError, asgi, wsgi
from tidegate import fastapi as tidegate_fastapi
from tidegate import flask as tidegate_flask
from tidegate._core.policy import resolve
from tidegate._counters.opening import open_store
from tidegate._sdk.enforcement import asgi_settling

KEY, ORIGIN = {"X-Key": "k"}, "https://app.example"
ROUTES = {
    "/chat": {"amounts": {"tokens": 40}},
    "/free": {"cost": 0},
    "/login": {"ip": "2/hour", "refund_on": ["2xx"]},
    "/single": {"ip": "1 concurrent"},
}


class Vendor:
    """An application whose one handler runs `work`. That gives a status, or a stream's chunks."""

    def __init__(self, clock, slots):
        limits = ["10/hour", "100 tokens/hour", *["2 concurrent"] * slots]
        default = {"limits": limits, "tenant_multiplier": 0, "refund_on": ["5xx"], "ip": "50/hour"}
        self.policy = Policy.from_dict({"units": ["tokens"], "default": default, "routes": ROUTES})
        self.gate, self.slots, self.kinds = Gate(), slots, []
        store = self.gate._backend.store = open_store("memory://", "open", 1, clock.time)
        run = store.run
        store.run = lambda operation: self.kinds.append(operation.kind) or run(operation)
        self.options = {"gate": self.gate, "policy": self.policy, "identify": identify}
        self.options["cors_origins"] = [ORIGIN]

    def __call__(self, path, work=lambda call: 200, headers=KEY):
        self.work = work
        return self.call(f"GET {path}", headers)

    def left(self):
        """Returns the requests and tokens that are left. Every slot must be free."""
        assert self.in_use() == 0
        return self._peek()[:2]

    def in_use(self):
        return 2 - self._peek()[2] if self.slots else 0

    def _peek(self):
        limits = list(resolve(self.policy).limits)
        return left(self.gate.check(limits, key="k", cost=0, amounts={"tokens": 0}))

    def in_fastapi(self, wraps):
        app = FastAPI()

        @app.get("/{name}")
        def handler(request: Request):
            done = self.work(request.state.tidegate)
            return Response("ok", done) if isinstance(done, int) else StreamingResponse(done)

        if wraps:
            return partial(call_asgi, asgi.RateLimitMiddleware(app, **self.options))
        tidegate_fastapi.install(app, **self.options)
        return partial(call_asgi, app)

    def in_flask(self, wraps):
        app = flask.Flask(__name__)

        @app.get("/<name>")
        def view(name):
            done = self.work(flask.request.environ["tidegate"])
            return ("ok", done) if isinstance(done, int) else flask.Response(done)

        if wraps:
            return partial(call_wsgi, wsgi.RateLimitMiddleware(app, **self.options))
        tidegate_flask.Tidegate(app, **self.options)
        return partial(call_wsgi, app)

    def in_plain_wsgi(self):
        def app(environ, start_response):
            done = self.work(environ["tidegate"])
            start_response(f"{done if isinstance(done, int) else 200} Any", [])
            return [b"ok"] if isinstance(done, int) else done

        return partial(call_wsgi, wsgi.RateLimitMiddleware(app, **self.options))

    def django_settings(self, is_async):
        async def chunks_of(generator):
            for chunk in generator:
                yield chunk

        def view(request):
            done = self.work(request.tidegate)
            if isinstance(done, int):
                return HttpResponse("ok", status=done)
            return StreamingHttpResponse(chunks_of(done) if is_async else done)

        if not settings.configured:
            settings.configure()
            django.setup()
        urls = ModuleType("urls")
        urls.urlpatterns = [re_path("", view)]
        middleware = ["tidegate.django.RateLimitMiddleware"]
        return override_settings(
            ROOT_URLCONF=urls, MIDDLEWARE=middleware, TIDEGATE=self.options, ALLOWED_HOSTS=["*"]
        )


@pytest.fixture(params=[0, 1], ids=["no slots", "slots"])
def slots(request):
    return request.param


@pytest.fixture(
    params=["fastapi", "fastapi wrapped", "flask", "flask wrapped", "wsgi", "django", "django asgi"]
)
def vendor(request, clock, slots):
    vendor, (name, _, how) = Vendor(clock, slots), request.param.partition(" ")
    if name == "django":
        with vendor.django_settings(bool(how)):
            vendor.call = (
                partial(call_asgi, ASGIHandler()) if how else partial(call_wsgi, WSGIHandler())
            )
            yield vendor
    else:
        vendor.call = (
            vendor.in_plain_wsgi() if name == "wsgi" else getattr(vendor, f"in_{name}")(bool(how))
        )
        yield vendor


def using(estimate=None, used=None, status=200):
    def work(call):
        if estimate is not None:
            call.reserve({"tokens": estimate})
        if used is not None:
            call.settle({"tokens": used})
        return status

    return work


def test_a_handler_reserves_and_settles(vendor):
    for path, work, after in [
        ("/chat", using(), [9, 60]),
        ("/chat", using(used=5), [8, 55]),
        ("/other", using(50, 10), [7, 45]),
        ("/free", using(45, 1), [7, 44]),
        ("/chat", using(10), [6, 34]),
        ("/other", using(1, 50), [5, 0]),
    ]:
        assert vendor(path, work).status == 200
        assert vendor.left() == after


def test_a_reserve_that_does_not_fit_is_the_callers_429_and_costs_nothing(vendor):
    vendor("/other", using(30))
    reply = vendor("/chat", using(71, 1))
    assert (reply.status, reply.json()["code"], reply.quota) == (429, "RATE_LIMITED", (100, 30))
    assert reply.headers["Retry-After"] == "3600"
    assert vendor("/chat", using(101)).json()["code"] == "COST_EXCEEDS_LIMIT"
    assert vendor.left() == [9, 70]


def test_a_handler_may_catch_the_refusal_and_ask_for_less(vendor):
    def work(call):
        with pytest.raises(TidegateError, match="COST_EXCEEDS_LIMIT"):
            call.reserve({"tokens": 101})
        with pytest.raises(TidegateError, match="did you mean 'tokens'"):
            call.settle({"token": 1})
        return using(20)(call)

    assert vendor("/other", work).status == 200
    assert vendor.left() == [9, 80]


def test_a_browser_may_read_the_refusal_of_a_reserve(vendor):
    vendor("/other", using(30))
    headers = vendor("/chat", using(71), KEY | {"Origin": ORIGIN}).headers
    assert headers["Access-Control-Allow-Origin"] == ORIGIN
    assert "Retry-After" in headers["Access-Control-Expose-Headers"]


def test_a_handler_that_catches_the_refusal_keeps_its_own_error(vendor):
    def work(call):
        with pytest.raises(TidegateError):
            call.reserve({"tokens": 101})
        return 502

    assert vendor("/other", work).status == 502


def test_settled_work_stays_charged_when_a_later_reserve_is_refused(vendor):
    vendor("/other", using(10))

    def steps(call):
        for used in (40, 80, 100):
            using(used, used - 5)(call)

    assert vendor("/other", steps).status == 429
    assert vendor.left() == [8, 15]


def test_a_new_estimate_replaces_an_earlier_settle(vendor):
    vendor("/other", lambda call: using(20, 5)(call) and using(60)(call))
    assert vendor.left() == [9, 40]


def test_a_refund_that_redis_missed_makes_no_room_in_the_local_counters(clock, redis):
    vendor = Vendor(clock, slots=0)
    vendor.gate._backend.store = open_store(redis.url, "local", 30, clock.time)
    vendor.call = vendor.in_plain_wsgi()

    def guess():
        return vendor("/login", using(status=401), headers={}).status

    def right_login(call):
        redis.kill()
        assert [guess() for _ in range(3)] == [401, 401, 429]
        return 200

    assert vendor("/login", right_login, headers={}).status == 200
    assert guess() == 429
    vendor.gate.close()


def not_modified(get_response):
    return lambda request: get_response(request) and HttpResponse(status=304)


def test_a_django_stream_that_outer_middleware_drops_gives_its_slot_back(clock):
    vendor = Vendor(clock, slots=1)
    with vendor.django_settings(is_async=False):
        outer = [f"{__name__}.not_modified", *settings.MIDDLEWARE]
        with override_settings(MIDDLEWARE=outer):
            vendor.call = partial(call_wsgi, WSGIHandler())
            assert vendor("/chat", lambda call: iter([b"a"])).status == 304
    assert vendor.left() == [9, 60]


def test_a_5xx_and_an_exception_cost_nothing(vendor):
    def failing(call):
        call.settle({"tokens": 90})
        raise ZeroDivisionError

    assert vendor("/chat", using(60, 90, status=503)).status == 503
    with contextlib.suppress(ZeroDivisionError):
        assert vendor("/chat", failing).status == 500
    assert vendor.left() == [10, 100]
    assert vendor("/chat", using(status=404)).status == 404
    assert vendor.left() == [9, 60]


def test_only_failed_logins_count_and_the_default_address_limit_is_never_refunded(vendor):
    statuses = [200, 200, 200, 401, 500, 200]
    replies = [vendor("/login", using(status=each), headers={}) for each in statuses]
    assert [reply.status for reply in replies] == [200, 200, 200, 401, 500, 429]
    assert vendor("/other", headers={}).quota == (50, 44)


def test_a_stream_holds_its_slot_and_settles_from_its_generator(vendor):
    def stream(call):
        yield b"a"
        assert vendor.in_use() == vendor.slots
        yield b"b"
        call.settle({"tokens": 2})

    assert vendor("/chat", stream).body == b"ab"
    assert vendor.left() == [9, 98]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_stream_that_fails_after_it_has_started_earns_no_refund(vendor):
    def stream(call):
        yield b"a"
        raise ZeroDivisionError

    with pytest.raises((ZeroDivisionError, ExceptionGroup)):  # An older Starlette wraps it.
        vendor("/chat", stream)
    gc.collect()  # Django's ASGI handler has left the request's body file open.
    assert vendor.left() == [9, 60]


@pytest.mark.parametrize("slots", [0])
def test_a_request_with_nothing_to_correct_makes_only_its_two_checks(vendor, caplog):
    for path, work in [("/other", using()), ("/chat", using()), ("/chat", using(used=40))]:
        vendor.kinds.clear()
        vendor(path, work)
        assert vendor.kinds == ["check", "check"]
    for _ in range(2):
        vendor("/other", using(used=1))
    assert caplog.text.count("can never be refused for it") == 1
    assert vendor.left() == [5, 18]


def test_an_addresss_slot_is_given_back_when_its_caller_is_refused(vendor):
    for _ in range(10):
        assert vendor("/single").status == 200
    assert [vendor("/single").json()["details"]["scope"] for _ in range(2)] == ["key", "key"]
    assert vendor("/single", headers={}).status == 200


def test_a_wsgi_client_that_hangs_up_frees_its_slot_and_earns_no_refund(clock):
    def stream(call):
        try:
            yield from (b"a", b"b")
        finally:
            call.settle({"tokens": 1})

    vendor = Vendor(clock, slots=1)
    vendor.work, app = stream, vendor.in_flask(wraps=False).args[0]
    peer = {"REMOTE_ADDR": "192.0.2.1"}
    bodies = [app(create_environ("/login", headers=KEY) | peer, lambda *_: None) for _ in range(2)]
    assert [next(iter(body)) for body in bodies] == [b"a", b"a"] and vendor.in_use() == 2
    for body in bodies:
        body.close()
    assert vendor.left() == [8, 98]
    assert call_wsgi(app, "GET /login").status == 429


def test_a_slot_is_free_before_the_last_byte_of_a_wsgi_response_with_a_length(clock):
    vendor = Vendor(clock, slots=1)
    vendor.work, app = using(), vendor.in_flask(wraps=False).args[0]
    body = app(create_environ("/chat", headers=KEY), lambda *_: None)
    assert next(iter(body)) == b"ok" and vendor.left() == [9, 60]


class Connection:
    """One ASGI connection, whose client the test plays."""

    def __init__(self, app, path, kind="http"):
        scope = {"type": kind, "method": "GET", "path": path, "query_string": b""}
        scope |= {"headers": [(b"x-key", b"k")], "client": ("192.0.2.1", 1)}
        self.kind, self.inbox, self.sent = kind, asyncio.Queue(), asyncio.Queue()
        self.inbox.put_nowait({"type": "http.request" if kind == "http" else "websocket.connect"})
        self.task = asyncio.create_task(app(scope, self.inbox.get, self.sent.put))

    def hang_up(self):
        self.inbox.put_nowait({"type": f"{self.kind}.disconnect", "code": 1000})


@pytest.fixture
def streaming(clock, monkeypatch):
    monkeypatch.setattr(asgi_settling, "DISCONNECT_GRACE_SECONDS", 0)
    vendor, app = Vendor(clock, slots=1), FastAPI()
    vendor.app, vendor.may_finish = app, asyncio.Event()
    tidegate_fastapi.install(app, **vendor.options)

    @app.get("/chat")
    async def events(request: Request):
        await request.state.tidegate.reserve({"tokens": 30})

        async def stream():
            try:
                yield "data: a\n\n"
                await asyncio.Future()
            finally:
                request.state.tidegate.settle({"tokens": 3})

        return StreamingResponse(stream(), media_type="text/event-stream")

    @app.get("/deaf")
    async def deaf(request: Request):
        await request.state.tidegate.reserve({"tokens": 30})
        await vendor.may_finish.wait()
        request.state.tidegate.settle({"tokens": 7})
        return Response(status_code=500)

    @app.websocket("/socket")
    async def socket(websocket: WebSocket):
        await websocket.accept()
        async for text in websocket.iter_text():
            await websocket.send_text(text)

    return vendor


async def test_streams_that_are_dropped_or_cancelled_give_their_slots_back(streaming):
    dropped, cancelled = (Connection(streaming.app, "/chat") for _ in range(2))
    await eventually(lambda: dropped.sent.qsize() == cancelled.sent.qsize() == 2)
    assert (await Connection(streaming.app, "/other").sent.get())["status"] == 429
    dropped.hang_up()
    cancelled.task.cancel()
    await asyncio.wait([dropped.task, cancelled.task])
    assert streaming.left() == [8, 94]


async def test_a_handler_that_misses_the_disconnect_loses_its_slot_but_still_settles(streaming):
    connection = Connection(streaming.app, "/deaf")
    await eventually(lambda: streaming.in_use() == 1)
    for _ in range(3):  # The handler reads none of its body.
        connection.inbox.put_nowait({"type": "http.request", "body": b"x", "more_body": True})
    connection.hang_up()
    await eventually(lambda: streaming.in_use() == 0)
    assert streaming.left() == [9, 70]
    streaming.may_finish.set()
    await connection.task
    assert streaming.left() == [9, 93]


async def test_a_websocket_holds_its_slot_until_it_closes(streaming):
    connection = Connection(streaming.app, "/socket", "websocket")
    connection.inbox.put_nowait({"type": "websocket.receive", "text": "hello"})
    assert [(await connection.sent.get()).get("text") for _ in range(2)] == [None, "hello"]
    assert streaming.in_use() == 1
    connection.hang_up()
    await connection.task
    assert streaming.left() == [9, 100]

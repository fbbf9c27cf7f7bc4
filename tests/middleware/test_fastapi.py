from functools import partial

import pytest
from fastapi import APIRouter, FastAPI
from pydantic import BaseModel
from starlette.endpoints import HTTPEndpoint
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse

from tests.middleware.clients import call_asgi, identify, statuses
from tidegate import Policy, TidegateError
from tidegate.asgi import RateLimitMiddleware
from tidegate.fastapi import install, install_error_handlers, throttle

ACME = {"X-Key": "k1", "X-Tenant": "acme"}


class Order(BaseModel):
    counts: list[int]


def build():
    app, outer, inner, mounted = FastAPI(), APIRouter(), APIRouter(), FastAPI()

    @app.get("/items/free")
    def free(): ...

    @app.get("/items/{id}")
    @throttle("1/minute")
    def item(id: int): ...

    @throttle("2/hour")
    @throttle("1/minute")
    @app.get("/above")
    async def above(): ...

    @inner.get("/{id}")
    @mounted.get("/{id}")
    @throttle("1/minute")
    async def nested(id: int): ...

    @app.get("/stream")
    @throttle("1/minute")
    async def stream():
        yield 1

    @throttle("1/minute")
    class Whole(HTTPEndpoint):
        async def get(self, request):
            return JSONResponse({})

    class Part(HTTPEndpoint):
        @throttle("1/minute")
        def get(self, request):
            return JSONResponse({})

    @app.post("/exports/{id}")
    @throttle("2/minute", per="key", cost=25)
    @throttle("3/minute", per="tenant")
    async def export(id: int): ...

    @app.post("/orders")
    async def order(order: Order, page: int = 1): ...

    outer.include_router(inner, prefix="/inner")
    app.include_router(outer, prefix="/outer")
    app.mount("/mounted", GZipMiddleware(mounted))
    app.host("{name}.example", mounted)
    app.add_route("/whole", Whole)
    app.add_route("/part", Part)
    return app


@pytest.fixture(params=["installed", "wrapped"])
def call(request):
    app = build()
    app.root_path = "/api"
    install_error_handlers(app)
    if request.param == "wrapped":
        return partial(call_asgi, RateLimitMiddleware(app, identify=identify))
    install(app, identify=identify)
    return partial(call_asgi, app)


@pytest.mark.parametrize(
    "path", ["/items/1", "/above", "/outer/inner/1", "/mounted/1", "/whole", "/part", "/stream"]
)
def test_a_throttle_holds_wherever_the_endpoint_is(call, path):
    first = call(f"GET {path}", root="/api")
    assert (first.status, first.quota) == (200, (1, 0))
    assert statuses(call, f"GET {path.replace('1', '2')}", f"GET /api{path}") == [429, 429]
    assert call("GET /items/free").quota == (120, 118)


def test_a_throttle_holds_under_a_host(call):
    assert statuses(call, "GET /1", "GET /2", headers={"Host": "a.example:80"}) == [200, 429]


def test_throttles_join_the_plan_in_one_check(call):
    keys = ["k1", "k1", "k1", "k2", "k2"]
    replies = [call("POST /exports/1", ACME | {"X-Key": key}) for key in keys]
    assert [reply.status for reply in replies] == [200, 200, 429, 200, 429]
    assert [replies[n].json()["details"]["scope"] for n in (2, 4)] == ["key", "tenant"]
    assert call("GET /items/free", ACME).quota == (1000, 949)


def test_a_throttle_is_the_same_as_a_routes_entry(call):
    policy = Policy.from_dict({"routes": {"GET /items/{id}": {"ip": "1/minute"}}})
    expected = call("GET /items/1").headers["RateLimit-Policy"]
    for app in (FastAPI(), build()):
        reply = call_asgi(RateLimitMiddleware(app, policy=policy), "GET /items/1")
        assert reply.headers["RateLimit-Policy"] == expected


def test_a_policy_limits_included_and_mounted_routes_and_exempts_no_throttle():
    routes = {"/outer/inner/{n}": {"ip": "1/day"}, "/mounted/{n}": {"exempt": True}}
    app = RateLimitMiddleware(build(), policy=Policy.from_dict({"routes": routes}))
    assert "w=86400" in call_asgi(app, "GET /outer/inner/1").headers["RateLimit-Policy"]
    assert statuses(partial(call_asgi, app), "GET /mounted/1", "GET /mounted/2") == [200, 429]


def test_a_throttle_with_no_middleware_is_loud():
    with pytest.raises(TidegateError, match="Install Tidegate's middleware"):
        call_asgi(build(), "GET /items/1")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: throttle("5/minuet"),
        lambda: throttle("5/minute", per="user"),
        lambda: throttle("5/minute", cost=-1),
        lambda: throttle(print),
        lambda: install(FastAPI(), policy="absent.toml"),
        lambda: install(FastAPI(), trusted_proxies=map(str.strip, ["10.0.0.1"])),
    ],
)
def test_a_mistake_is_refused_at_import(mistake):
    with pytest.raises(TidegateError, match="VALIDATION_FAILED"):
        mistake()


@pytest.mark.parametrize(("body", "place"), [(b'{"counts": [1, "x"]}', "counts.1"), (b"{", "body")])
def test_validation_errors_get_the_envelope(call, body, place):
    reply = call("POST /orders", {"Content-Type": "application/json"}, chunks=[body])
    assert (reply.status, reply.json()["code"]) == (400, "VALIDATION_FAILED")
    assert (list(reply.json()["details"]["fieldErrors"]), reply.quota) == ([place], (120, 119))

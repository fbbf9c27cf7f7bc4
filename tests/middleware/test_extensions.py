"""`@throttle` in each way that users of the frameworks, and of their extensions, attach one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import django
import flask_restful
import flask_restx
import flask_smorest
import marshmallow
import pytest
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import Client, override_settings
from django.urls import include, path
from django.views import View
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi_utils.cbv import cbv
from flask import Blueprint, Flask
from flask.views import MethodView
from pydantic import BaseModel

import tidegate.django
import tidegate.fastapi
import tidegate.flask
from tests.middleware.clients import call_asgi, call_wsgi, statuses
from tidegate import Policy, TidegateError, asgi

if not settings.configured:
    settings.configure(SECRET_KEY="unused")
    django.setup()

JSON = {"Content-Type": "application/json"}


class Order(BaseModel):
    count: int


def without_wraps(handler):
    def wrapper(*args, **kwargs):
        return handler(*args, **kwargs)

    return wrapper


def assert_only_the_second_is_refused(call, line, **options):
    assert statuses(call, line, line, **options) == [200, 429]


def fastapi_app(limited):
    app, views, router = FastAPI(), APIRouter(), APIRouter(dependencies=[Depends(limited)])

    @app.post("/model")
    @limited
    async def model(order: Order, page: Annotated[int, "a page"] = 1) -> Order:
        return order

    @limited
    async def session():
        yield "open"

    def user(state: Annotated[str, "unused"] = "", opened=Depends(session)):  # noqa: B008
        assert opened == "open"

    class Handlers:
        @limited
        def method(self): ...

        @limited
        @staticmethod
        def static(): ...

        async def __call__(self):
            return "called"

    @cbv(views)
    class Views:
        @views.post("/cbv")
        @limited
        def post(self): ...

    async def raw(request: Request):
        return len(await request.body())

    app.post("/dependency", dependencies=[Depends(limited)])(lambda: None)
    app.post("/nested", dependencies=[Depends(user)])(lambda: None)
    router.post("/router")(lambda: None)
    app.post("/method")(Handlers().method)
    app.post("/static")(Handlers().static)
    app.post("/partial", name="partial")(partial(Handlers.method, None))
    app.post("/instance")(limited(Handlers()))
    app.post("/raw")(raw)
    app.include_router(router)
    app.include_router(views)
    return app


@pytest.mark.parametrize(
    "name",
    ["model", "dependency", "nested", "router", "method", "static", "partial", "instance", "cbv"],
)
def test_fastapi(name):
    app = fastapi_app(tidegate.fastapi.throttle("1/minute"))
    tidegate.fastapi.install(app)
    call = partial(call_asgi, app)
    assert_only_the_second_is_refused(call, f"POST /{name}", headers=JSON, chunks=[b'{"count":1}'])
    assert statuses(call, "POST /raw", "POST /raw") == [200, 200]


def test_fastapi_describes_a_handler_as_it_would_without_the_decorator():
    def described(decorate):
        app = FastAPI()

        @app.post("/orders")
        @decorate
        def order(order: Order, page: Annotated[int, "a page"] = 1) -> Order:
            """Takes an order."""

        return call_asgi(app, "GET /openapi.json").json()

    assert described(tidegate.fastapi.throttle("1/minute")) == described(lambda handler: handler)


@pytest.mark.parametrize("headers", [{}, {"Content-Length": "12"}, {"Content-Type": ""}])
def test_a_body_with_no_type_is_capped_unless_its_handler_reads_it_raw(headers):
    async def opaque(*arguments):
        await app(*arguments)

    app = fastapi_app(lambda handler=None: handler)
    seen, unseen = (asgi.RateLimitMiddleware(each, max_json_bytes=11) for each in (app, opaque))
    options = {"headers": headers, "chunks": [b'{"count": 1}']}
    assert call_asgi(seen, "POST /model", **options).status == 413
    assert call_asgi(unseen, "POST /model", **options).status == 413
    assert call_asgi(seen, "POST /raw", **options).json() == 12


def flask_app():
    app, limited = Flask(__name__), tidegate.flask.throttle("1/minute")
    app.config.update(API_TITLE="Shop", API_VERSION="1", OPENAPI_VERSION="3.0.2")
    tidegate.flask.Tidegate(app)

    def answer(*_, **__):
        return {}

    def fresh():
        return lambda *_, **__: {}

    def stream():
        yield "a"

    app.post("/hidden", endpoint="hidden")(without_wraps(limited(fresh())))
    app.post("/stream")(limited(stream))

    @dataclass
    class Unhashable:
        __call__ = limited(fresh())

    app.post("/instance", endpoint="instance")(Unhashable())

    for extension in (flask_restful, flask_restx):
        name, bodies = extension.__name__, {"method": {"post": limited(fresh())}}
        bodies["method_decorators"] = {"method_decorators": [limited]}
        bodies["decorators"] = {"decorators": [limited]}
        if extension is flask_restful:
            bodies["by_method"] = {"method_decorators": {"post": [limited]}}
        blueprint = Blueprint(name, __name__, url_prefix=f"/{name}")
        api = extension.Api(blueprint)
        for way, body in bodies.items():
            resource = type(way, (extension.Resource,), {"post": answer} | body)
            api.add_resource(resource, f"/{way}")
        api.add_resource(whole := type("whole", (extension.Resource,), {"post": answer}), "/class")
        limited(whole)
        app.register_blueprint(blueprint)

    smorest = flask_smorest.Blueprint("smorest", __name__, url_prefix="/smorest")

    @smorest.route("/method")
    class Orders(MethodView):
        @smorest.arguments(marshmallow.Schema, location="query")
        @limited
        @smorest.response(200)
        def post(self, _):
            return {}

    @limited
    @smorest.route("/above", methods=["POST"])
    @smorest.response(200)
    def above():
        return {}

    flask_smorest.Api(app).register_blueprint(smorest)
    return app


@pytest.mark.parametrize(
    "name",
    [
        *(
            "hidden",
            "stream",
            "instance",
            "smorest/method",
            "smorest/above",
            "flask_restful/by_method",
        ),
        *[
            f"flask_{extension}/{way}"
            for extension in ("restful", "restx")
            for way in ("method", "method_decorators", "decorators", "class")
        ],
    ],
)
def test_flask(name):
    assert_only_the_second_is_refused(partial(call_wsgi, flask_app()), f"POST /{name}")


def django_urls():
    # These read Django's settings as they are imported.
    from ninja import NinjaAPI, Router
    from ninja.decorators import decorate_view

    api, router, limited = NinjaAPI(), Router(), tidegate.django.throttle("1/minute")

    def plain(request):
        return HttpResponse()

    @api.post("/below")
    @limited
    def below(request, order: Order):
        return order.count

    @api.get("/below")
    def free(request): ...

    @limited
    @router.post("/above")
    async def above(request): ...

    @api.post("/view")
    @decorate_view(limited)
    def view(request): ...

    @api.post("/raw")
    def raw(request): ...

    class Delegating(View):
        def get(self, request):
            return HttpResponse(request.GET.get("create", ""))

        def post(self, request):
            return self.create(request)

        @limited
        def create(self, request):
            return HttpResponse()

    def for_staff(view):
        return lambda request: view(request)

    views = {"plain": limited(plain)}
    api.add_router("/router", router)
    return (
        path("ninja/", api.urls),
        path("hidden", without_wraps(limited(plain))),
        path("delegating", Delegating.as_view()),
        path("explicit", for_staff(limited(plain))),
        path("calls", lambda request: views["plain"](request)),
    )


@pytest.fixture(scope="module")
def urls():
    return django_urls()


@pytest.fixture
def project(urls):
    middleware = ["tidegate.django.RateLimitMiddleware"]
    with override_settings(ROOT_URLCONF=urls, ALLOWED_HOSTS=["*"], MIDDLEWARE=middleware):
        yield


@pytest.mark.parametrize(
    "name", ["ninja/below", "ninja/router/above", "ninja/view", "hidden", "explicit", "delegating"]
)
def test_django(project, name):
    call, headers = partial(call_wsgi, WSGIHandler()), JSON | {"Content-Length": "11"}
    assert_only_the_second_is_refused(
        call, f"POST /{name}", headers=headers, chunks=[b'{"count":1}']
    )
    assert statuses(call, *["GET /ninja/below", "GET /delegating"] * 2) == [200] * 4


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "text/plain"}])
def test_a_body_that_ninja_parses_is_capped_whatever_its_type(project, headers):
    with override_settings(TIDEGATE={"max_json_bytes": 11}):
        call = partial(call_wsgi, WSGIHandler())
    options = {"headers": headers | {"Content-Length": "12"}, "chunks": [b'{"count": 1}']}
    assert statuses(call, "POST /ninja/below", "POST /ninja/raw", **options) == [413, 200]


def test_a_throttle_that_installed_middleware_cannot_see_says_so(project):
    message = call_wsgi(WSGIHandler(), "GET /calls").json()["message"]
    assert "middleware ran" in message and "Install" not in message


@pytest.mark.parametrize("options", [{"gate": "memory://"}, {}])
def test_django_has_one_gate_for_the_process_until_the_setting_changes(project, options):
    options |= {"policy": Policy.from_dict({"default": {"ip": "2/minute"}})}
    for _ in range(2):
        with override_settings(TIDEGATE=options):
            assert [Client().get("/delegating").status_code for _ in range(3)] == [200, 200, 429]


@pytest.mark.parametrize("group", [APIRouter(), FastAPI(), Flask("shop"), include([])])
def test_a_throttle_on_an_application_or_another_frameworks_group_is_refused_at_import(group):
    with pytest.raises(TidegateError, match="goes on a handler"):
        tidegate.flask.throttle("1/minute")(group)

from functools import partial

import pytest
from flask import Blueprint, Flask, request
from flask.views import MethodView
from pydantic import BaseModel
from werkzeug.middleware.proxy_fix import ProxyFix

from tests.middleware.clients import call_wsgi, statuses
from tidegate import TidegateError
from tidegate.flask import Tidegate, install_error_handlers, throttle


class Order(BaseModel):
    count: int


def build():
    app, shop = Flask(__name__), Blueprint("shop", __name__)

    @app.get("/items/<int:id>", strict_slashes=False)
    @shop.get("/<path:id>")
    @throttle("1/minute")
    def item(id):
        return {}

    @throttle("1/minute")
    @app.get("/above")
    async def above():
        return {}

    class Plain(MethodView):
        def get(self):
            return {}

    @throttle("1/minute")
    class Whole(Plain): ...

    class Listed(Plain):
        decorators = (throttle("1/minute"),)

    class Part(MethodView):
        @throttle("1/minute")
        def get(self):
            return {}

    @app.post("/orders")
    def order():
        return Order(count=request.json["count"]).model_dump() | {"page": request.args["page"]}

    for view in (Plain, Whole, Listed, Part):
        app.add_url_rule(f"/{view.__name__}", view_func=view.as_view(view.__name__))
    app.register_blueprint(shop, url_prefix="/shop")
    install_error_handlers(app)
    return app


@pytest.fixture
def call():
    app = build()
    app.wsgi_app = ProxyFix(app.wsgi_app)
    Tidegate().init_app(app)
    return partial(call_wsgi, app)


@pytest.mark.parametrize("path", ["/items/1", "/shop/a/1", "/above", "/Whole", "/Listed", "/Part"])
def test_a_throttle_holds_wherever_the_view_is(call, path):
    first = call(f"GET {path}")
    assert (first.status, first.quota) == (200, (1, 0))
    assert statuses(call, f"GET /{path.replace('1', '02')}", f"HEAD {path}") == [429, 429]
    assert call("GET /Plain").quota == (120, 118)
    assert call("GET /absent").status == 404


def test_a_throttle_with_no_middleware_is_loud(caplog):
    assert call_wsgi(build(), "GET /items/1").status == 500
    assert "was not enforced" in caplog.text


@pytest.mark.parametrize(
    ("body", "place"), [(b'{"count": "x"}', "count"), (b"{", "body"), (b'{"count": 1}', "page")]
)
def test_validation_errors_get_the_envelope(call, body, place):
    reply = call("POST /orders", {"Content-Type": "application/json"}, chunks=[body])
    assert (reply.status, list(reply.json()["details"]["fieldErrors"])) == (400, [place])


def test_a_view_that_may_call_a_throttled_one_is_not_throttled():
    app = Flask(__name__)

    @app.get("/export")
    @throttle("1/minute")
    def export():
        return {}

    @app.get("/page")
    def page():
        return export() if request.args else {}

    Tidegate(app)
    paths = ["/page", "/page", "/export", "/export"]
    assert [call_wsgi(app, f"GET {path}").status for path in paths] == [200, 200, 200, 429]


def test_a_throttle_on_a_hook_fails_at_start_up():
    app, shop, hook = (
        Flask(__name__),
        Blueprint("shop", __name__),
        throttle("1/minute")(lambda: None),
    )
    shop.before_request(hook)
    shop.get("/")(dict)
    Tidegate(app)
    for add in (partial(app.before_request, hook), partial(app.register_blueprint, shop)):
        with pytest.raises(TidegateError, match="before_request"):
            add()
